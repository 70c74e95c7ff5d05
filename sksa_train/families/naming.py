"""How a family's files name and cut a layer's tensors, where that differs from the model's own way."""

from collections.abc import Mapping
from typing import NamedTuple


class Naming(NamedTuple):
    renamed: Mapping[str, str] = {}  # For a module within a layer, the name that the files give it.
    fused: Mapping[str, tuple[str, ...]] = {}  # For a stored projection, those of the model whose rows it joins.
    per_expert: tuple[str, str, str] | None = None  # Gate, up and down, where each expert has tensors of its own.
    joined: bool = False  # If not, whether `gate_up_proj` is [E, 2 I, H], and not the model's [E, 2, I, H].
    interleaved: bool = False  # Or whether its rows and its biases alternate between gate and up.
    transposed: bool = False  # Whether stacked experts that are in floating point have their inputs first.


# transformers 5 can save any mixture of experts in this way, whatever form it was published in.
STACKED_EXPERTS = Naming(joined=True)
