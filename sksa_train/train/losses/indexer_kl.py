"""The KL from each layer's attention to its indexer's scores. The model computes it, so that exports have it too."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from sksa_train.model.attention.patterns.routed import candidate_counts
from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext
from sksa_train.model.sections import IndexerConfig
from sksa_train.train.losses.loss import Forward, Loss, Onset

if TYPE_CHECKING:
    from sksa_train.recipe.schema import Stage
    from sksa_train.train.batches import Counts
    from sksa_train.train.planning.job import StagePlan


class IndexerKl(Loss):
    name, shown_as, trains_indexers = "kl", "kl {:.4f}", True

    def lacks(self, config: ModelConfig) -> str | None:
        return None if config.indexers else "an sksa or dsa layer; add one to model.layers"

    def onset(self, spec: "Stage", config: ModelConfig) -> Onset:
        """By then every indexer has two blocks to rank."""
        return max(_onset_of(indexer, spec) for indexer in config.indexers.values())

    def flops(self, stage: "StagePlan", position: np.ndarray) -> np.ndarray | float:
        """A covered block costs its index score, that score's two gradients, and the teacher's logits for it."""
        config, total = stage.config, np.zeros(len(position))
        for indexer in config.routed_layers.values():
            candidates = candidate_counts(position, indexer)
            covered = np.minimum(candidates, indexer.top_k) if stage.spec.attention == "sparse" else candidates
            teacher = 2 * config.num_attention_heads * config.key_and_value()[0][1] * indexer.block_size
            total += (6.0 * indexer.heads * indexer.head_dim + teacher) * covered / stage.kl_stride
        return total

    def prepare(self, context: ForwardContext, forward: Forward) -> dict[str, Any]:
        return {"kl": True}

    def counted_rows(self, counts: "Counts", layer: int) -> int:
        return counts.kl_rows[layer]


def _onset_of(indexer: IndexerConfig, spec: "Stage") -> Onset:
    needed = 2 if indexer.kl_on_sinks else 2 + indexer.sink_blocks
    if spec.attention == "sparse" and indexer.top_k < needed:
        return Onset(math.inf, "no query selects two blocks for the KL to compare", "a larger budget")
    cause = "no query has two blocks outside its local window" + " and sinks" * (needed > 2)
    return Onset(indexer.first_position_with(needed), cause, "a smaller local_window")
