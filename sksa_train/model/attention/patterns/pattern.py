"""What every key pattern has. The base class is the plainest pattern: a row at position t reads text [0, t]."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from sksa_train.model.attention.rope import Rotary
from sksa_train.model.attention.summaries import Heads, SummaryRows
from sksa_train.model.context import ForwardContext, LayerState
from sksa_train.model.layers.factory import Factory
from sksa_train.model.sequence.streams import ALL_TEXT, TEXT, ItemShapes, KeyArray
from sksa_train.model.sequence.view import OperatorOptions, PerRow, View
from sksa_train.ops.visibility import Visibility

if TYPE_CHECKING:
    from sksa_train.model.config import ModelConfig


class AttentionInputs(NamedTuple):
    """A layer's rows after its projection, and all else that a pattern, an indexer or a loss may use."""

    block: Any  # the `Attention` module, which holds the weights
    x: Tensor  # [text + summary rows, E], after the input norm
    text: Heads
    summaries: SummaryRows | None
    rotary: Rotary
    context: ForwardContext
    state: LayerState
    latents: Any = None  # of an MLA layer
    gate: Tensor | None = None  # [rows, H, d]: its sigmoid multiplies the result

    @property
    def options(self) -> OperatorOptions:
        context, plan = self.context, self.state.shared and self.state.shared.plan
        sinks = self.block.sinks if self.block.config.sink_logits else None
        return OperatorOptions(self.block.projection.scale, context.backend, context.deterministic, plan or None, sinks)


class Milestones(NamedTuple):
    """The first position whose row does each of these. A shorter document teaches and tests nothing about it."""

    skips_text: float = math.inf
    reads_summary: float = math.inf
    reads_meta_entry: float = math.inf


class KernelCall(NamedTuple):
    """How a pattern calls the attention kernels, so that a launch can tune and check that variant."""

    n_spans: int = 1
    has_bias: bool = False
    exchanges_keys: bool = True  # Under context parallelism, keys arrive in groups of heads while it runs.


@dataclass(frozen=True)
class KeyPattern:
    """A pattern is a value with no tensors in it, and layers whose patterns are equal share their bookkeeping."""

    @property
    def key_arrays(self) -> tuple[KeyArray, ...]:
        """What it fetches, and so what a decode cache holds for it."""
        return (TEXT,)

    def stored(self, key_and_value: ItemShapes) -> dict[KeyArray, ItemShapes]:
        """Those arrays, each with the shapes of an item."""
        return dict.fromkeys(self.key_arrays, key_and_value)

    @property
    def in_dense_model(self) -> "KeyPattern":
        """The layer's pattern before it was converted, which distillation's teacher has."""
        return DENSE

    @property
    def kernel_call(self) -> KernelCall:
        return KernelCall()

    def milestones(self, sparse: bool) -> Milestones:
        return Milestones()

    def keys_read(self, position: np.ndarray, sparse: bool) -> np.ndarray:
        """How many keys the text row at each position reads. Attention's FLOPs are in proportion."""
        return position + 1

    def add_weights(self, block: nn.Module, config: "ModelConfig", factory: Factory) -> None:
        """Give the block the tensors that this pattern learns."""

    def attend(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor | None]:
        """The text rows' result [rows, H, d], and its log-sum-exp [rows, H] if that came for free."""
        return inputs.block.projection.attend(inputs)


DENSE = KeyPattern()


def span_table(view: View, *bounds: tuple[PerRow, PerRow]) -> Tensor:
    """From each span's starts and stops, per row, to the [rows, spans, 2] of a `Visibility`."""
    return view.tensor(view.stack([view.stack(pair, 1) for pair in bounds], 1))


def dense_visibility(view: View) -> Visibility:
    def make() -> Visibility:
        origin = view.origin(ALL_TEXT)
        return Visibility(span_table(view, (origin, origin + view.position + 1)))

    return view.cached("dense", make)
