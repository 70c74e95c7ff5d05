"""A layer's experts: SwiGLU blocks with stacked weights, run as grouped products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sksa_train.model.context import LayerState
from sksa_train.ops.experts.grouped import Dispatch, grouped_linear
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


class Experts(nn.Module):
    def __init__(self, count: int, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.count = count
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2, intermediate_size, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(count, hidden_size, intermediate_size))

    def forward(self, x: Tensor, weights: Tensor, state: LayerState) -> Tensor:
        """Each row's sum over its `state.experts` of their outputs, times the fp32 `weights` [rows, top_k]."""
        assert state.experts is not None
        state.dispatch = state.dispatch or Dispatch(state.experts, self.count)
        return self.mix(x, weights, state.dispatch)

    def mix(self, x: Tensor, weights: Tensor, dispatch: Dispatch) -> Tensor:
        gate_and_up = grouped_linear(dispatch.expand(x), self.gate_up_proj, dispatch.ends)
        swiglu = _weighted_swiglu if is_fusing() else _WeightedSwigluInPlace.apply
        # Weighing before the last product leaves backward no use for its result, so that is not kept.
        hidden = swiglu(gate_and_up, weights.flatten().index_select(0, dispatch.slots)[:, None])
        return dispatch.add_up(grouped_linear(hidden, self.down_proj, dispatch.ends))
