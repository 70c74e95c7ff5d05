"""One stage's model and optimiser under DeepSpeed ZeRO, and one update of them."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
import torch.distributed as dist

from sksa_train.model.feed_forward.router import Router
from sksa_train.model.roles import tensors_with_roles
from sksa_train.ops.runtime.fusion import expect_rows
from sksa_train.parallel.mesh import Mesh, compute_dtype
from sksa_train.recipe.schema import LossWeights, Recipe
from sksa_train.train.batches import Batch
from sksa_train.train.deepspeed.setup import averages_gradients, partitioning, start_deepspeed, whole_size
from sksa_train.train.deepspeed.zero_state import ZeroState, forgetting_recomputed_modules
from sksa_train.train.losses.objective import Measures, Objective, Request
from sksa_train.train.planning.job import StagePlan
from sksa_train.train.stage_model import context_for, stage_model


class Update(NamedTuple):
    applied: bool  # false if any rank had a non-finite gradient
    measures: Measures


class Engine:
    """It starts with empty weights, which are filled through `state`."""

    def __init__(self, recipe: Recipe, stage: StagePlan, mesh: Mesh) -> None:
        self.recipe, self.stage, self.mesh = recipe, stage, mesh
        self.dtype = compute_dtype(recipe.dtype, mesh.device)
        expect_rows(stage.seq_len * recipe.micro_batch_size // mesh.cp.size())
        with partitioning(recipe, mesh, self.dtype):
            self.lm = stage_model(stage, mesh, self.dtype)
        accumulation = stage.batch_size // mesh.dp.size() // recipe.micro_batch_size
        self.deepspeed, zero = start_deepspeed(Objective(self.lm), self._adam(), recipe, mesh, self.dtype, accumulation)
        self.state = ZeroState(zero, self.lm, mesh)

    def _adam(self) -> torch.optim.Optimizer:
        spec, settings, groups = self.stage.spec, self.recipe.optimizer, defaultdict(list)
        # ZeRO lays a group's weights end to end, and kernels want them at multiples of 16 bytes. Odd sizes go last.
        for _, tensor, role in sorted(tensors_with_roles(self.lm), key=lambda item: -math.gcd(whole_size(item[1]), 8)):
            if tensor.requires_grad:
                peak = spec.indexer_lr if spec.indexer_lr and role.group == "indexer" else spec.lr
                groups[peak / spec.lr, settings.weight_decay * role.decays, role.per_expert].append(tensor)
        return torch.optim.AdamW(
            [
                {"params": group, "lr_scale": scale, "weight_decay": decay, "experts": experts}
                for (scale, decay, experts), group in groups.items()
            ],
            betas=settings.betas,
            eps=settings.eps,
            fused=True,
        )

    def update(self, step: int, batch: Batch, measure: bool) -> Update:
        """Forward and backward on each micro-batch; after the last, DeepSpeed reduces, clips and steps."""
        for group in self.deepspeed.optimizer.param_groups:
            group["lr"] = self.stage.lr(step) * group["lr_scale"]
        watch_routes = measure and (self.stage.spec.losses.kl > 0 or self.stage.spec.attention == "sparse")
        measures: Measures = {}
        for pack in batch.packs:
            context = context_for(self.recipe, self.stage, step, pack, self.mesh, diagnose=watch_routes)
            loss = self.deepspeed(pack, Request(context, self.stage.spec.losses, batch.counts, measure), measures)
            # Losses are already shares of the step's mean, so their gradients must add up.
            # Multiply even by 1: handed its own output, DeepSpeed can ignore `scale_wrt_gas`.
            loss = loss * (self.mesh.replicas.size() if averages_gradients(self.recipe) else 1)
            with forgetting_recomputed_modules():
                self.deepspeed.backward(loss, scale_wrt_gas=False)
            self.deepspeed.step()
        if applied := self.deepspeed.was_step_applied():
            self._rebalance_experts(measures)
        return Update(applied, measures)

    def _rebalance_experts(self, measures: Measures) -> None:
        """By the whole step's load, which is in whole numbers, and so the same in every layout."""
        config, rate = self.stage.config, self.recipe.optimizer.selection_bias_rate
        if config.expert_layers and config.moe.scoring == "sigmoid" and "backbone" in self.stage.trained and rate:
            loads = torch.stack([measures[f"experts/{layer}"] for layer in config.expert_layers])
            dist.all_reduce(loads, group=self.mesh.replicas)
            routers = (module for module in self.lm.modules() if isinstance(module, Router))
            for router, load in zip(routers, loads, strict=True):
                router.rebalance(load, rate)

    @property
    def lr(self) -> float:
        group = self.deepspeed.optimizer.param_groups[0]
        return group["lr"] / group["lr_scale"]

    @property
    def grad_norm(self) -> float:
        """The norm of the last update's whole gradient, before clipping."""
        return float(self.deepspeed.get_global_grad_norm()) if self.deepspeed.was_step_applied() else math.inf

    @torch.no_grad()
    def lm_loss(self, step: int, batch: Batch, sparse: bool) -> float:
        measures: Measures = {}
        self.deepspeed.eval()
        for pack in batch.packs:
            context = context_for(self.recipe, self.stage, step + 1, pack, self.mesh, sparse=sparse)
            self.deepspeed(pack, Request(context, LossWeights(lm=1), batch.counts, True), measures)
        self.deepspeed.train()
        return self.totals(measures)["lm_loss"][0]

    def totals(self, measures: Measures) -> dict[str, list[float]]:
        """The measures summed over the ranks. This waits for the device."""
        flat = torch.cat([value.reshape(-1) for value in measures.values()])
        dist.all_reduce(flat, group=self.mesh.replicas)
        parts = flat.cpu().split([value.numel() for value in measures.values()])
        return {name: part.tolist() for name, part in zip(measures, parts, strict=True)}

    def close(self) -> None:
        self.deepspeed.destroy()
