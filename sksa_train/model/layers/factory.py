"""The factory that makes a model's layers. This one makes whole layers in floating point.

Training hands the model a factory of tensor-parallel layers, and a quantised export one of int8 layers.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from sksa_train.model.attention.rope import ScaledFrequencies
from sksa_train.model.feed_forward.experts import Experts
from sksa_train.model.layers.arithmetic import Arithmetic
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.model.roles import BIAS, Role, declare
from sksa_train.model.sections import MoeConfig
from sksa_train.ops.matmul import linear

TABLE = Role("embedding", split_dim=0)
DeltaRule = Callable[..., tuple[Tensor, Tensor]]  # as `families/recurrence.py` has it


class Linear(nn.Module):
    """It is whole on every rank and never quantised, as indexers, routers and pooling need.

    It is no `nn.Linear`, so that other libraries' adapters and quantisers pass it over.
    """

    def __init__(self, n_in: int, n_out: int, bias: bool = True, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(n_out, n_in, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(n_out, dtype=dtype)) if bias else None
        declare(self, weight=Role("matrix"), bias=BIAS)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Projection(nn.Linear):
    """A matrix of the backbone, which an adapter may wrap or replace."""

    def reset_parameters(self) -> None:
        """Values are filled in later, from a source or as these roles say."""
        declare(self, weight=Role("matrix"), bias=BIAS)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Matrix(nn.Module):
    """It is never called or quantised: the module that holds it multiplies by parts of its weight."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """Values are filled in later, from a source or as this role says."""
        declare(self, weight=TABLE)


class Factory:
    """The public methods declare how a layer is split. A subclass overrides the `new_` methods, which build it."""

    tp = TensorParallel()
    arithmetic = Arithmetic()
    delta_net: Callable[..., nn.Module] | None = None  # A server has a recurrent block of its own.

    def __init__(
        self, scaled_frequencies: ScaledFrequencies | None = None, delta_rule: DeltaRule | None = None
    ) -> None:
        """Only a model with scaled RoPE or with recurrent layers needs these, and only once it runs."""
        self.scaled_frequencies, self.delta_rule = scaled_frequencies, delta_rule

    def column(self, n_in: int, n_out: int, bias: bool = False, quantized: bool = True) -> nn.Module:
        """Its outputs are split, and its input must have passed `tp.enter`. If `quantized`, that is an `Operand`."""
        weight = Role("matrix", split_dim=0, quantized=quantized)
        return declare(self.new_column(n_in, n_out, bias, quantized), weight=weight, bias=replace(BIAS, split_dim=0))

    def row(self, n_in: int, n_out: int, bias: bool = False) -> nn.Module:
        """Its input, an `Operand`, is split, and every rank gets the whole output."""
        return declare(self.new_row(n_in, n_out, bias), weight=Role("matrix", split_dim=1, quantized=True), bias=BIAS)

    def whole(self, n_in: int, n_out: int, bias: bool = False) -> nn.Module:
        """Every rank has all of it. Its input is an `Operand`."""
        return declare(self.new_whole(n_in, n_out, bias), weight=Role("matrix", quantized=True), bias=BIAS)

    def matrix(self, n_out: int, *others: int) -> Matrix:
        """Its outputs are split."""
        return declare(Matrix(n_out // self.tp.size, *others), weight=Role("matrix", split_dim=0))

    def embedding(self, vocab_size: int, width: int) -> nn.Module:
        """Its `weight` holds this rank's rows. The last ranks' are padded to the same number."""
        return declare(self.new_embedding(vocab_size, width), weight=TABLE)

    def experts(self, moe: MoeConfig, hidden_size: int) -> nn.Module:
        """Each expert's columns are split. Inputs must have passed `tp.enter`, and the output needs `tp.sum`."""
        down, bias = Role("matrix", split_dim=2, per_expert=True, quantized=True), replace(BIAS, per_expert=True)
        experts = declare(
            self.new_experts(moe, hidden_size), gate_up_proj=replace(down, reads_input=True), down_proj=down
        )
        return declare(experts, gate_up_proj_bias=replace(bias, split_dim=2), down_proj_bias=bias)

    def new_column(self, n_in: int, n_out: int, bias: bool, quantized: bool) -> nn.Module:
        return (Projection if quantized else Linear)(n_in, n_out, bias)

    def new_row(self, n_in: int, n_out: int, bias: bool) -> nn.Module:
        return Projection(n_in, n_out, bias)

    def new_whole(self, n_in: int, n_out: int, bias: bool) -> nn.Module:
        return Projection(n_in, n_out, bias)

    def new_embedding(self, vocab_size: int, width: int) -> nn.Module:
        return Embedding(vocab_size, width)

    def new_experts(self, moe: MoeConfig, hidden_size: int) -> nn.Module:
        return Experts(moe, hidden_size, self.tp)
