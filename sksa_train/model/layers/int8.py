"""The layers of a W8A8 model: projections and experts multiply in int8, and all else stays in floating point."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sksa_train.model.context import LayerState
from sksa_train.model.feed_forward.experts import gated
from sksa_train.model.layers.arithmetic import Arithmetic, Operand
from sksa_train.model.layers.factory import Factory, Linear
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.model.roles import KeepsDtypes, Role, declare
from sksa_train.model.sections import MoeConfig
from sksa_train.ops.int8.function import Int8Kernels, Rounded, int8_kernels_for

_SCALE = Role("scale", "ones")


@dataclass
class Int8Rows:
    """Activations, rounded once for all the projections that read them."""

    rounded: Rounded
    dtype: torch.dtype  # of what is computed from them
    kernels: Int8Kernels
    unrounded: Tensor | None = None

    def __getitem__(self, rows: slice) -> "Int8Rows":
        return Int8Rows((self.rounded[0][rows], self.rounded[1][rows]), self.dtype, self.kernels)


def _weight_and_scale(*shape: int) -> tuple[nn.Parameter, nn.Parameter]:
    weight, scale = torch.empty(shape, dtype=torch.int8), torch.empty(*shape[:-1], 1, dtype=torch.float32)
    return nn.Parameter(weight, requires_grad=False), nn.Parameter(scale, requires_grad=False)


class Int8Linear(KeepsDtypes):
    def __init__(self, n_in: int, n_out: int, bias: bool) -> None:
        super().__init__()
        self.weight, self.weight_scale = _weight_and_scale(n_out, n_in)
        self.bias = nn.Parameter(torch.empty(n_out), requires_grad=False) if bias else None
        declare(self, weight_scale=_SCALE)

    @torch.no_grad()
    def forward(self, x: Int8Rows) -> Tensor:
        return x.kernels.product(x.rounded, (self.weight, self.weight_scale), self.bias, x.dtype)


class Int8Experts(KeepsDtypes):
    def __init__(self, moe: MoeConfig, hidden_size: int, tp: TensorParallel) -> None:
        super().__init__()
        self.moe, self.tp, count, intermediate_size = moe, tp, moe.experts, moe.intermediate_size // tp.size
        if moe.bias:
            self.gate_up_proj_bias = nn.Parameter(torch.empty(count, 2, intermediate_size), requires_grad=False)
            self.down_proj_bias = nn.Parameter(torch.empty(count, hidden_size), requires_grad=False)
        self.gate_up_proj, self.gate_up_proj_scale = _weight_and_scale(count, 2, intermediate_size, hidden_size)
        self.down_proj, self.down_proj_scale = _weight_and_scale(count, hidden_size, intermediate_size)
        declare(self, gate_up_proj_scale=replace(_SCALE, split_dim=2), down_proj_scale=_SCALE)

    def stacked(self) -> tuple[Rounded, Rounded]:
        """The gate and up projections as [E, 2 I, H], and the down projection as [E, H, I]."""
        gate_up = self.gate_up_proj.flatten(1, 2), self.gate_up_proj_scale.flatten(1, 2)
        return gate_up, (self.down_proj, self.down_proj_scale)

    @torch.no_grad()
    def forward(self, x: Int8Rows, weights: Tensor, state: LayerState) -> Tensor:
        assert state.experts is not None
        out = x.kernels.mix_experts(
            x.rounded, state.experts, weights, *self.stacked(), x.dtype, None if self.moe.is_plain else self._gate
        )
        if not self.moe.bias:
            return out
        by_expert = weights.new_zeros(len(out), self.moe.experts).scatter_(1, state.experts, weights / self.tp.size)
        return out.addmm_(by_expert.to(out.dtype), self.down_proj_bias)

    def _gate(self, gate_and_up: Tensor, experts: Tensor | int) -> Tensor:
        return gated(
            gate_and_up + self.gate_up_proj_bias.flatten(1)[experts] if self.moe.bias else gate_and_up, self.moe
        )


class _RefuseBackward(torch.autograd.Function):
    """Rounding passes no gradient, so one that came through the residual stream alone would be wrong."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *sources: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError("an int8 model has no gradients; train the floating-point model, then export it again")


class Int8Arithmetic(Arithmetic):
    def operand(self, x: Tensor, backend: str) -> Operand:
        kernels = int8_kernels_for(backend, x)
        return Int8Rows(kernels.quantize_rows(x), x.dtype, kernels)

    def norm(self, x: Tensor, update: Tensor | None, gain: Tensor, eps: float, backend: str) -> tuple[Tensor, Operand]:
        kernels = int8_kernels_for(backend, x)
        total, normed, rounded = kernels.norm_and_quantize(x.detach(), update, gain.detach(), eps)
        if torch.is_grad_enabled():
            total = _RefuseBackward.apply(total, x, gain)
        return total, Int8Rows(rounded, x.dtype, kernels, normed)

    def swiglu(self, gate: Tensor, up: Tensor, backend: str) -> Operand:
        kernels = int8_kernels_for(backend, gate)
        return Int8Rows(kernels.swiglu_and_quantize(gate, up), gate.dtype, kernels)

    def unrounded(self, x: Operand) -> Tensor:
        return x.unrounded

    def top_experts(self, probabilities: Tensor, top_k: int, backend: str) -> Tensor:
        return int8_kernels_for(backend, probabilities).top_experts(probabilities, top_k)


class Int8Factory(Factory):
    arithmetic = Int8Arithmetic()

    def new_column(self, n_in: int, n_out: int, bias: bool, quantized: bool) -> nn.Module:
        return (Int8Linear if quantized else Linear)(n_in, n_out, bias)

    def new_row(self, n_in: int, n_out: int, bias: bool) -> nn.Module:
        return Int8Linear(n_in, n_out, bias)

    def new_whole(self, n_in: int, n_out: int, bias: bool) -> nn.Module:
        return Int8Linear(n_in, n_out, bias)

    def new_experts(self, moe: MoeConfig, hidden_size: int) -> nn.Module:
        return Int8Experts(moe, hidden_size, self.tp)
