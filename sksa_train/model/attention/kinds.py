"""The layer kinds that `model.layers` can name. All that differs between two kinds follows from this table."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from sksa_train.model.attention.indexers import IndexerModule, SummaryIndexer, TokenIndexer
from sksa_train.model.attention.patterns.pattern import DENSE, KeyPattern
from sksa_train.model.attention.patterns.recurrent import Recurrent
from sksa_train.model.attention.patterns.routed import Routed
from sksa_train.model.attention.patterns.sliding import Sliding
from sksa_train.model.attention.patterns.summarised import Summarised
from sksa_train.model.sections import IndexerConfig, RopeConfig
from sksa_train.model.sequence.streams import OPEN_CHUNK, ItemShapes, KeyArray

if TYPE_CHECKING:
    from sksa_train.model.config import ModelConfig


class LayerKind(NamedTuple):
    title: str
    pattern: Callable[["ModelConfig", int], KeyPattern]  # from the config and a layer's index
    indexer: type[IndexerModule] | None = None
    needs_summaries: bool = False
    is_stock: bool = False  # Stock architectures have such layers, so no conversion made them.


def _sliding(config: "ModelConfig", index: int) -> Sliding:
    return Sliding(config.number_of_layer("sliding_window", index, 1), config.chunk_size)


def _recurrent(config: "ModelConfig", index: int) -> Recurrent:
    config.number_of_layer("recurrent_layers", index, 1, 1)
    return Recurrent()


def _ksa(config: "ModelConfig", index: int) -> Summarised:
    return Summarised(config.summary.chunk_size, config.number_of_layer("summary.window_chunks", index, 0))


def _cksa(config: "ModelConfig", index: int) -> Summarised:
    summary, window = config.summary, _ksa(config, index).window_chunks
    group_size = config.number_of_layer("summary.group_size", index, 2)
    return Summarised(summary.chunk_size, window, group_size, summary.pooling, summary.mass_correction)


KINDS = {
    "dense": LayerKind("dense", lambda *_: DENSE, is_stock=True),
    "sliding": LayerKind("sliding-window", _sliding, is_stock=True),
    "recurrent": LayerKind("Gated DeltaNet", _recurrent, is_stock=True),
    "full": LayerKind("Full", lambda *_: DENSE, needs_summaries=True),
    "ksa": LayerKind("KSA", _ksa, needs_summaries=True),
    "cksa": LayerKind("C-KSA", _cksa, needs_summaries=True),
    "sksa": LayerKind("S-KSA", lambda config, _: Routed(config.sksa), SummaryIndexer, needs_summaries=True),
    "dsa": LayerKind("DSA", lambda config, _: Routed(config.dsa), TokenIndexer),
}
UNCONVERTIBLE = frozenset({"sliding", "recurrent"})  # They read no distant key, so there is none to leave out.


class LayerSpec(NamedTuple):
    """One layer of a model. Layers with equal specs differ only in their weights."""

    kind: str
    pattern: KeyPattern
    routed: IndexerConfig | None  # of the indexer whose routes it attends to
    rope: RopeConfig | None  # None in a layer that rotates nothing
    has_experts: bool
    reuses_routes: bool  # those of the last layer of its kind
    lends_routes: bool  # to the next layer of its kind

    @property
    def indexer(self) -> IndexerConfig | None:
        """Of the indexer that this layer has."""
        return None if self.reuses_routes else self.routed

    def stored(self, config: "ModelConfig", tp: int = 1) -> dict[KeyArray, ItemShapes]:
        """All that a decode cache holds for this layer, on one of `tp` tensor-parallel ranks."""
        indexer, key_and_value = KINDS[self.kind].indexer, config.key_and_value(tp)
        of_indexer = indexer.stored(config) if indexer and self.indexer else {}
        open_chunk = {OPEN_CHUNK: key_and_value} if config.has_summaries else {}
        return self.pattern.stored(key_and_value) | of_indexer | open_chunk
