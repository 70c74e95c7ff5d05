"""The layers that a model is built from. These are whole; training hands in tensor-parallel ones."""

from torch import Tensor, nn

from sksa_train.model.experts import Experts
from sksa_train.ops.matmul import linear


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

    def embedding(self, vocab_size: int, width: int) -> nn.Module:
        """Its `weight` holds this rank's rows, the last ranks' padded to the same number."""
        return Embedding(vocab_size, width)

    def experts(self, count: int, hidden_size: int, intermediate_size: int) -> nn.Module:
        """Each expert's columns are split. Inputs must have passed through `enter`, and the output needs `sum`."""
        return Experts(count, hidden_size, intermediate_size)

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
