"""The row-wise steps between a model's products. An int8 model rounds their results as it makes them."""

from typing import Any

from torch import Tensor

from sksa_train.ops.rows import add_and_norm, geglu, swiglu, top_experts

# Rows in the form that a factory's quantised layers read, which can be sliced. In floating point it is a tensor.
Operand = Any


class Arithmetic:
    """This one computes in floating point."""

    def operand(self, x: Tensor, backend: str) -> Operand:
        return x

    def norm(self, x: Tensor, update: Tensor | None, gain: Tensor, eps: float, backend: str) -> tuple[Tensor, Operand]:
        """Returns x + update, and its RMSNorm."""
        return add_and_norm(x, update, gain, eps)

    def unrounded(self, x: Operand) -> Tensor:
        """A result of `norm` as a tensor, for the readers that are never quantised."""
        return x

    def swiglu(self, gate: Tensor, up: Tensor, backend: str) -> Operand:
        return swiglu(gate, up)

    def geglu(self, gate: Tensor, up: Tensor, backend: str) -> Operand:
        return self.operand(geglu(gate, up), backend)

    def top_experts(self, probabilities: Tensor, top_k: int, backend: str) -> Tensor:
        return top_experts(probabilities, top_k)
