"""A layer's experts: SwiGLU blocks with stacked weights, run as grouped products."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sksa_train.model.passes import Notes
from sksa_train.ops.fusion import fused
from sksa_train.ops.grouped import Dispatch, grouped_linear


@fused
def _weighted_swiglu(gate_and_up: Tensor, weights: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, 1)
    return (F.silu(gate) * up * weights).to(gate.dtype)


class Experts(nn.Module):
    def __init__(self, count: int, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.count = count
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2, intermediate_size, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(count, hidden_size, intermediate_size))

    def forward(self, x: Tensor, weights: Tensor, notes: Notes) -> Tensor:
        """Per row, the sum of its `notes.experts`' outputs with fp32 `weights` [rows, top_k]."""
        assert notes.experts is not None
        notes.dispatch = notes.dispatch or Dispatch(notes.experts, self.count)
        return self.mix(x, weights, notes.dispatch)

    def mix(self, x: Tensor, weights: Tensor, dispatch: Dispatch) -> Tensor:
        gate_and_up = grouped_linear(dispatch.expand(x), self.gate_up_proj, dispatch.ends)
        # Weighing before the last product leaves backward no use for its result, so that is not kept.
        hidden = _weighted_swiglu(gate_and_up, weights.flatten().index_select(0, dispatch.slots)[:, None])
        return dispatch.add_up(grouped_linear(hidden, self.down_proj, dispatch.ends))
