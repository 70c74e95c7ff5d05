"""A layer's experts: SwiGLU blocks with stacked weights, run as grouped products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sksa_train.model.context import LayerState
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.model.sections import MoeConfig
from sksa_train.ops.experts.grouped import Dispatch, grouped_linear
from sksa_train.ops.rows import swiglu
from sksa_train.ops.runtime.fusion import fused, is_fusing


@fused
def _weighted_swiglu(gate_and_up: Tensor, weights: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, 1)
    return (F.silu(gate) * up * weights).to(gate.dtype)


class _WeightedSwigluInPlace(torch.autograd.Function):
    """The fused function's twin. Run as it is written, its temporaries would take a fifth of the block's time."""

    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up, weights)
        gate, up = gate_and_up.chunk(2, 1)
        return F.silu(gate).mul_(up).mul_(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate_and_up, weights = ctx.saved_tensors
        d_both = torch.empty_like(gate_and_up)
        (gate, up), (d_gate, d_up) = gate_and_up.chunk(2, 1), d_both.chunk(2, 1)
        torch.ops.aten.silu.out(gate, out=d_up).mul_(grad)
        d_weights = torch.mul(d_up, up, out=d_gate).sum(1, keepdim=True, dtype=weights.dtype)
        d_up.mul_(weights)
        torch.ops.aten.silu_backward(torch.mul(grad, up, out=d_gate).mul_(weights), gate, grad_input=d_gate)
        return d_both, d_weights


@fused
def clamped_swiglu(gate_and_up: Tensor, limit: float, alpha: float) -> Tensor:
    gate, up = gate_and_up.chunk(2, 1)
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


def gated(gate_and_up: Tensor, moe: MoeConfig) -> Tensor:
    if moe.swiglu_limit is None:
        return swiglu(*gate_and_up.chunk(2, 1))
    return clamped_swiglu(gate_and_up, moe.swiglu_limit, moe.swiglu_alpha)


class Experts(nn.Module):
    """This rank's slice of one in `ep` of the layer's experts."""

    def __init__(self, moe: MoeConfig, hidden_size: int, tp: TensorParallel, ep: int = 1) -> None:
        super().__init__()
        self.moe, self.tp, self.count, width = moe, tp, moe.experts // ep, moe.intermediate_size // tp.size
        self.gate_up_proj = nn.Parameter(torch.empty(self.count, 2, width, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(self.count, hidden_size, width))
        if moe.bias:
            self.gate_up_proj_bias = nn.Parameter(torch.empty(self.count, 2, width))
            self.down_proj_bias = nn.Parameter(torch.empty(self.count, hidden_size))

    def forward(self, x: Tensor, weights: Tensor, state: LayerState) -> Tensor:
        """Each row's sum over its `state.experts` of their outputs, times the fp32 `weights` [rows, top_k]."""
        assert state.experts is not None
        state.dispatch = state.dispatch or Dispatch(state.experts, self.count)
        return self.mix(x, weights, state.dispatch)

    def mix(self, x: Tensor, weights: Tensor, dispatch: Dispatch) -> Tensor:
        gate_and_up = grouped_linear(dispatch.expand(x), self.gate_up_proj, dispatch.ends)
        weights = weights.flatten().index_select(0, dispatch.slots)[:, None]
        if self.moe.bias:
            # Unlike a lookup, a product adds up the biases' gradients in fp32 and in a fixed order.
            members = dispatch.members().to(x.dtype)
            gate_and_up = gate_and_up.addmm(members, self.gate_up_proj_bias.flatten(1))
        # Weighing before the last product leaves backward no use for its result, so that is not kept.
        if self.moe.swiglu_limit is None:
            hidden = (_weighted_swiglu if is_fusing() else _WeightedSwigluInPlace.apply)(gate_and_up, weights)
        else:
            hidden = (gated(gate_and_up, self.moe) * weights).to(x.dtype)
        out = grouped_linear(hidden, self.down_proj, dispatch.ends)
        if self.moe.bias:  # Every tensor-parallel rank has it whole, and their results are summed.
            out = out.addmm((members * weights).to(x.dtype), self.tp.enter(self.down_proj_bias) / self.tp.size)
        return dispatch.add_up(out)
