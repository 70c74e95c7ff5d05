"""A stage's model and the context of its pass, on one rank. `plan` runs them too, without DeepSpeed."""

from typing import Any

import torch

from sksa_train.model.context import ForwardContext, RowSample
from sksa_train.model.decoder import CausalLM
from sksa_train.model.roles import tensors_with_roles
from sksa_train.parallel.layers import MegatronFactory
from sksa_train.parallel.mesh import Mesh
from sksa_train.parallel.sharded_view import view_of
from sksa_train.recipe.schema import Recipe
from sksa_train.train.batches import Pack
from sksa_train.train.planning.job import StagePlan


def context_for(recipe: Recipe, stage: StagePlan, step: int, pack: Pack, mesh: Mesh, **options: Any) -> ForwardContext:
    """The stage's training pass over this rank's rows of a pack. `options` change it, and so do its losses."""
    settings: dict[str, Any] = {
        "backend": recipe.backend,
        "sparse": stage.spec.attention == "sparse",
        "mix_coeff": stage.mix_coeff(step),
        "recompute": recipe.recompute,
        "deterministic": recipe.deterministic,
        "kl_sample": RowSample(stage.kl_stride, (recipe.seed, step)),
    }
    return ForwardContext(view_of(pack.lengths, stage.config.chunk_size, mesh.device, mesh.cp), **settings | options)


def stage_model(stage: StagePlan, mesh: Mesh, dtype: torch.dtype) -> CausalLM:
    """This rank's slice of it, with empty weights, of which only those that the stage trains take gradients."""
    with mesh.device:
        lm = CausalLM(stage.config, MegatronFactory(mesh, dtype), dtype)
    for _, tensor, role in tensors_with_roles(lm):
        tensor.requires_grad_(stage.trains(role))
    return lm
