"""The layers that a model is built from. These are whole and in floating point.

Training hands in tensor-parallel ones, and a quantised export int8 ones.
"""

from typing import Any

from torch import Tensor, nn

from sksa_train.model.feed_forward.experts import Experts
from sksa_train.ops.matmul import linear
from sksa_train.ops.rows import add_and_norm, swiglu, top_experts

# Rows as `column`, `row` and `experts` layers read them, which can be sliced. Here a plain tensor.
Operand = Any


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Weights are always filled in afterwards, by name."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """Weights are always filled in afterwards, by name."""


class Parts:
    """Heads, MLP columns and the vocabulary are split over `size` ranks, here one."""

    size = 1
    rank = 0

    def column(self, n_in: int, n_out: int, bias: bool = False) -> nn.Module:
        """Outputs are split. The input must have passed through `enter`."""
        return Linear(n_in, n_out, bias)

    def row(self, n_in: int, n_out: int, bias: bool = False) -> nn.Module:
        """Inputs are split, and every rank gets the whole output."""
        return Linear(n_in, n_out, bias)

    def scorer(self, n_in: int, n_out: int) -> nn.Module:
        """A `column` that is never quantised, and so reads a tensor."""
        return self.column(n_in, n_out)

    def embedding(self, vocab_size: int, width: int) -> nn.Module:
        """Its `weight` holds this rank's rows, the last ranks' padded to the same number."""
        return Embedding(vocab_size, width)

    def experts(self, count: int, hidden_size: int, intermediate_size: int) -> nn.Module:
        """Each expert's columns are split. Inputs must have passed through `enter`, and the output needs `sum`."""
        return Experts(count, hidden_size, intermediate_size)

    def operand(self, x: Tensor, backend: str) -> Operand:
        return x

    def norm(
        self, x: Tensor, update: Tensor | None, weight: Tensor, eps: float, backend: str
    ) -> tuple[Tensor, Operand]:
        """x + update, and its RMSNorm."""
        return add_and_norm(x, update, weight, eps)

    def unrounded(self, x: Operand) -> Tensor:
        """A result of `norm`, for the readers that are never quantised."""
        return x

    def swiglu(self, gate: Tensor, up: Tensor, backend: str) -> Operand:
        return swiglu(gate, up)

    def top_experts(self, probabilities: Tensor, top_k: int, backend: str) -> Tensor:
        return top_experts(probabilities, top_k)

    def split(self, parameter: nn.Parameter, dim: int) -> nn.Parameter:
        """Declare that a parameter is this rank's slice along `dim`."""
        return parameter

    def enter(self, x: Tensor) -> Tensor:
        """A value that all ranks share goes into split work: its gradient is summed over them."""
        return x

    def sum(self, x: Tensor) -> Tensor:
        """Split work's partial results become one shared value."""
        return x

    def gather(self, x: Tensor, dim: int) -> Tensor:
        """All ranks' slices, joined along `dim` and detached."""
        return x.detach()
