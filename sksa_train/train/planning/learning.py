"""Whether a stage can learn anything, and whether it has.

A short document can hide what a stage is there to train: no query in it reads a summary, drops a key or has blocks
to choose from. So each loss has, for each group of weights, a first position whose query gives it a gradient.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from sksa_train.errors import UserError
from sksa_train.model.config import IndexerConfig, ModelConfig
from sksa_train.recipe.schema import Stage


class Onset(NamedTuple):
    position: float  # infinite if no length would do
    cause: str = ""  # why earlier queries give no gradient
    fix: str = ""  # besides more length


def indexer_onset(spec: Stage, config: ModelConfig) -> Onset:
    """By then every indexer has two blocks to rank."""
    return max(_onset_of(indexer, spec) for indexer in config.indexers.values())


def _onset_of(indexer: IndexerConfig, spec: Stage) -> Onset:
    needed = 2 if indexer.kl_on_sinks else 2 + indexer.sink_blocks
    if spec.attention == "sparse" and indexer.top_k < needed:
        return Onset(math.inf, "no query selects two blocks for the KL to compare", "a larger budget")
    cause = "no query has two blocks outside its local window" + " and sinks" * (needed > 2)
    return Onset(indexer.first_position_with(needed), cause, "a smaller local_window")


def loss_onsets(spec: Stage, config: ModelConfig, trained: Collection[str]) -> dict[str, Onset]:
    """Of each of the stage's losses but `kl`, for the groups that it trains."""
    chunk, layers = config.chunk_size, config.layer_specs
    windows = [(layer.window_chunks, layer.group_size) for layer in layers if layer.window_chunks is not None]
    summaries = min((chunk * (window + 1) for window, _ in windows), default=math.inf)
    pools = min((chunk * (window + group) for window, group in windows if group > 1), default=math.inf)
    routed = config.indexers.values() if spec.attention == "sparse" else ()
    drops = min((indexer.first_position_with(indexer.top_k + 1) for indexer in routed), default=math.inf)
    pooled = Onset(pools, "no query reads a pooled group of summaries", "a smaller window_chunks or group_size")
    by_group = {
        "backbone": Onset(0),
        "summary": Onset(summaries, "no query reads a summary", "a ksa or cksa layer with a small window_chunks"),
        "pooling": pooled,
    }
    reached = min((by_group[group] for group in trained if group in by_group), default=Onset(0))
    as_teacher = Onset(
        min(summaries, drops),
        "every query reads all earlier text, so the student is its own teacher",
        "losses.lm, a ksa layer with a small window_chunks, or attention: sparse with a small budget",
    )
    even = Onset(math.inf, "every token goes to every expert", "a smaller moe.top_k")
    own = {"distill_logits": as_teacher, "distill_attention": as_teacher, "compress": pooled}
    own |= {"balance": even} if config.moe.top_k == config.moe.experts else {}
    asked = (loss for loss, weight in spec.losses.model_dump(exclude={"kl"}).items() if weight)
    return {loss: max(own.get(loss, reached), reached, key=lambda onset: onset.position) for loss in asked}


def check_can_learn(spec: Stage, config: ModelConfig, trained: Collection[str], longest: int, where: str) -> None:
    """`longest` is the most tokens that a document of a sample can have, and `where` says what limits it."""
    key, onsets = f"stages.{spec.name}", {}
    if spec.steps == spec.warmup == 1 and not spec.start_lr:
        raise UserError(f"{key}: its only update has the rate start_lr, which is 0; raise that, or remove warmup")
    if spec.losses.kl:
        onsets["the indexers"] = indexer_onset(spec, config)
    if by_loss := loss_onsets(spec, config, trained):
        onsets[f"the {' and '.join(sorted(set(trained) - {'indexer'}))} weights"] = min(by_loss.values())
    for learner, (position, cause, fix) in onsets.items():
        if math.isinf(position):
            raise UserError(f"{key}: {cause}, and {learner} would learn nothing; use {fix}")
        if longest <= position:
            raise UserError(
                f"{key}: {where} {cause}, and {learner} would learn nothing; use more than {position} tokens, or {fix}"
            )
