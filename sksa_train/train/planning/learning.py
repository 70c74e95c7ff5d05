"""Whether a stage can learn anything, and whether it has.

A short document can hide what a stage is there to train: no query in it reads a summary, drops a key or has blocks
to choose from. So each loss has, for each group of weights, a first position whose query gives it a gradient.
"""

import math
from collections.abc import Collection

from sksa_train.errors import UserError
from sksa_train.model.config import ModelConfig
from sksa_train.recipe.schema import Stage
from sksa_train.train.losses.compression import pooling_onset
from sksa_train.train.losses.loss import Onset
from sksa_train.train.losses.registry import INDEXER_KL, weighted_losses


def loss_onsets(spec: Stage, config: ModelConfig, trained: Collection[str]) -> dict[str, Onset]:
    """Of each of the stage's losses that does not train the indexers, for the groups that the stage trains."""
    summaries = min(layer.pattern.milestones(sparse=False).reads_summary for layer in config.layer_specs)
    by_group = {
        "backbone": Onset(0),
        "summary": Onset(summaries, "no query reads a summary", "a ksa or cksa layer with a small window_chunks"),
        "pooling": pooling_onset(config),
    }
    reached = min((by_group[group] for group in trained if group in by_group), default=Onset(0))
    asked = (loss for loss in weighted_losses(spec.losses) if not loss.trains_indexers)
    return {loss.name: max(loss.onset(spec, config), reached, key=lambda onset: onset.position) for loss in asked}


def check_can_learn(spec: Stage, config: ModelConfig, trained: Collection[str], longest: int, where: str) -> None:
    """`longest` is the most tokens that a document of a sample can have, and `where` says what limits it."""
    key, onsets = f"stages.{spec.name}", {}
    if spec.steps == spec.warmup == 1 and not spec.start_lr:
        raise UserError(f"{key}: its only update has the rate start_lr, which is 0; raise that, or remove warmup")
    if spec.losses.kl:
        onsets["the indexers"] = INDEXER_KL.onset(spec, config)
    if by_loss := loss_onsets(spec, config, trained):
        onsets[f"the {' and '.join(sorted(set(trained) - {'indexer'}))} weights"] = min(by_loss.values())
    for learner, (position, cause, fix) in onsets.items():
        if math.isinf(position):
            raise UserError(f"{key}: {cause}, and {learner} would learn nothing; use {fix}")
        if longest <= position:
            raise UserError(
                f"{key}: {where} {cause}, and {learner} would learn nothing; use more than {position} tokens, or {fix}"
            )
