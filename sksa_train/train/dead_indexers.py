"""Finding the indexers that training has left dead, so that no checkpoint passes them off as working ones."""

from collections.abc import Sequence

import torch

from sksa_train.errors import UserError
from sksa_train.hf.sources import CheckpointSource, Source
from sksa_train.recipe.schema import LossWeights
from sksa_train.train.batches import Batch
from sksa_train.train.engine import Engine
from sksa_train.train.logging.metrics import ties_by_layer
from sksa_train.train.losses.objective import Measures, Request
from sksa_train.train.planning.job import StagePlan
from sksa_train.train.stage_model import context_for


def recorded_as_dead(source: Source | None) -> list[int]:
    return source.checkpoint.state.get("dead_indexers", []) if isinstance(source, CheckpointSource) else []


@torch.no_grad()
def find_dead(engine: Engine, step: int, batch: Batch, known: Sequence[int]) -> list[int]:
    """The layers whose indexers are dead after this step's update. Every rank calls this, and gets the same answer.

    It is one forward of each rank's first micro-batch, which holds its longest documents. Where those are too short
    to tell, a layer stays as it is `known`.
    """
    stage, pack = engine.stage, batch.packs[0]
    if not stage.config.indexers:
        return []
    context = context_for(engine.recipe, stage, step + 1, pack, engine.mesh, diagnose=True)
    measures: Measures = {}
    engine.deepspeed.eval()
    engine.deepspeed(pack, Request(context, LossWeights(), batch.counts, False), measures)
    engine.deepspeed.train()
    ties = ties_by_layer(engine.totals(measures))
    return [layer for layer in stage.config.indexers if (ties[layer].is_dead if layer in ties else layer in known)]


def check_routes_are_alive(stage: StagePlan, dead: Sequence[int]) -> None:
    """A stage that cannot revive them would fit the backbone to routes that no export will have."""
    used = [layer for layer in dead if layer in stage.config.indexers]
    if used and stage.spec.attention == "sparse" and not stage.spec.losses.kl:
        raise UserError(f"stages.{stage.name}.attention is sparse, but {_named(used)}; {_REMEDY}")


def why_dense(dead: Sequence[int]) -> str:
    return f"{_named(dead)}, so this model attends densely in every layer; {_REMEDY}"


_REMEDY = "add a stage with losses.kl and a lower lr, or one whose model.layers keeps those layers dense"


def _named(dead: Sequence[int]) -> str:
    return f"the indexers of layer {', '.join(map(str, dead))} are dead: they select the earliest blocks"
