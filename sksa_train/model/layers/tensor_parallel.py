"""The collectives of tensor parallelism, which splits heads, MLP columns and the vocabulary over some ranks."""

from torch import Tensor


class TensorParallel:
    """This is a group of one rank, so nothing moves."""

    size = 1
    rank = 0

    def enter(self, x: Tensor) -> Tensor:
        """A value that all ranks share goes into split work, so its gradient is summed over them."""
        return x

    def sum(self, x: Tensor) -> Tensor:
        """The partial results of split work become one shared value."""
        return x

    def gather(self, x: Tensor, dim: int) -> Tensor:
        """All ranks' slices, joined along `dim` and detached."""
        return x.detach()
