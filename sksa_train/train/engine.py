"""One stage's model and optimiser under DeepSpeed ZeRO, and one update of them."""

import logging
import math
from collections import defaultdict
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime import bf16_optimizer

from sksa_train.model.context import Pass, RowSample
from sksa_train.model.decoder import CausalLM
from sksa_train.model.tensors import is_expert, is_norm_or_bias, parameter_group
from sksa_train.ops.runtime.fusion import expect_rows
from sksa_train.parallel.layers import TensorParallelParts
from sksa_train.parallel.mesh import Mesh, compute_dtype
from sksa_train.parallel.sharded_view import view_of
from sksa_train.recipe.schema import LossWeights, Recipe
from sksa_train.train.batches import Batch, Pack
from sksa_train.train.deepspeed.zero_experts import ExpertGroups, mark_as_sharded_experts
from sksa_train.train.deepspeed.zero_state import ZeroState, forgetting_recomputed_modules
from sksa_train.train.losses.objective import Measures, Objective, Request
from sksa_train.train.planning.job import StagePlan

deepspeed.utils.logger.setLevel(logging.ERROR)
# Otherwise a CPU job starts by compiling a shared-memory all-reduce for most of a minute.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# ZeRO-1 in bf16 would print its memory, and collect garbage, twice for each group.
bf16_optimizer.see_memory_usage = lambda *_, **__: None
BUCKET_ELEMENTS = 10**8


class Update(NamedTuple):
    applied: bool  # false if any rank had a non-finite gradient
    measures: Measures


def pass_for(recipe: Recipe, stage: StagePlan, step: int, pack: Pack, mesh: Mesh, **options: Any) -> Pass:
    """The stage's training pass over this rank's rows of a pack; `options` change it."""
    losses = stage.spec.losses
    settings: dict[str, Any] = {
        "backend": recipe.backend,
        "sparse": stage.spec.attention == "sparse",
        "mix_coeff": stage.mix_coeff(step),
        "recompute": recipe.recompute,
        "deterministic": recipe.deterministic,
        "kl": losses.kl > 0,
        "kl_sample": RowSample(stage.kl_stride, (recipe.seed, step)),
        "compress_loss": losses.compress > 0,
    }
    return Pass(view_of(pack.lengths, stage.config.chunk_size, mesh.device, mesh.cp), **settings | options)


class Engine:
    """Starts with empty weights: fill them through `state`."""

    def __init__(self, recipe: Recipe, stage: StagePlan, mesh: Mesh) -> None:
        self.recipe, self.stage, self.mesh = recipe, stage, mesh
        self.dtype = compute_dtype(recipe.dtype, mesh.device)
        # ZeRO-2 would average a gradient larger than its bucket in bf16. ZeRO-3 cannot sum, but averages in fp32.
        self._averages = recipe.parallel.zero == 3
        expect_rows(stage.seq_len * recipe.micro_batch_size // mesh.cp.size())
        deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
        partition_at_once = deepspeed.zero.Init(
            data_parallel_group=mesh.replicas,
            dtype=self.dtype,
            mem_efficient_linear=False,
            enabled=recipe.parallel.zero == 3,
        )
        with partition_at_once, mesh.device:
            self.lm = CausalLM(stage.config, TensorParallelParts(mesh, self.dtype), self.dtype)
        for name, parameter in self.lm.named_parameters():
            parameter.requires_grad_(parameter_group(name) in stage.trained)
        objective, adam = Objective(self.lm), self._adam()
        for group in adam.param_groups:
            if group["experts"] and mesh.ep.size() > 1:
                mark_as_sharded_experts(group)
                objective.expert_groups = ExpertGroups(mesh)
        self.deepspeed, zero, _, _ = deepspeed.initialize(
            model=objective,
            optimizer=adam,
            mpu=_as_deepspeed_mpu(mesh),
            config=self._deepspeed_config(),
            dist_init_required=False,
        )
        # Only ZeRO-1 in bf16 uses this size. It would join its flat buffers in a copy; each alone is summed in place.
        self.deepspeed.allreduce_gradients = partial(self.deepspeed.allreduce_gradients, bucket_size=0)
        self.state = ZeroState(zero, self.lm, mesh)

    def _adam(self) -> torch.optim.Optimizer:
        spec, settings, groups = self.stage.spec, self.recipe.optimizer, defaultdict(list)
        # ZeRO lays a group's weights end to end, and kernels want them at multiples of 16 bytes. Odd sizes go last.
        for name, parameter in sorted(self.lm.named_parameters(), key=lambda item: -math.gcd(_size(item[1]), 8)):
            if parameter.requires_grad:
                peak = spec.indexer_lr if spec.indexer_lr and parameter_group(name) == "indexer" else spec.lr
                decay = 0.0 if is_norm_or_bias(name) else settings.weight_decay
                groups[peak / spec.lr, decay, is_expert(name)].append(parameter)
        return torch.optim.AdamW(
            [
                {"params": group, "lr_scale": scale, "weight_decay": decay, "experts": experts}
                for (scale, decay, experts), group in groups.items()
            ],
            betas=settings.betas,
            eps=settings.eps,
            fused=True,
        )

    def _deepspeed_config(self) -> dict[str, Any]:
        trained = sum(_size(p) for p in self.lm.parameters() if p.requires_grad)
        bucket = min(BUCKET_ELEMENTS, trained + 1024)
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": self.stage.batch_size // self.mesh.dp.size() // self.recipe.micro_batch_size,
            "gradient_clipping": self.recipe.optimizer.clip,
            "bf16": {"enabled": self.dtype == torch.bfloat16, "check_grad_overflow": True},
            # DeepSpeed would otherwise add bf16 gradients up in bf16.
            "data_types": {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "gradient_allreduce_op": "mean" if self._averages else "sum",
            "zero_optimization": {
                "stage": self.recipe.parallel.zero,
                "reduce_bucket_size": bucket,
                "overlap_comm": self.mesh.device.type == "cuda",
                "memory_efficient_linear": False,
            },
            "timers": {"throughput": {"enabled": False}},  # it waits for the device twice per step
        }

    def update(self, step: int, batch: Batch, measure: bool) -> Update:
        """Forward and backward on each micro-batch; after the last, DeepSpeed reduces, clips and steps."""
        for group in self.deepspeed.optimizer.param_groups:
            group["lr"] = self.stage.lr(step) * group["lr_scale"]
        watch_routes = measure and (self.stage.spec.losses.kl > 0 or self.stage.spec.attention == "sparse")
        measures: Measures = {}
        for pack in batch.packs:
            run = pass_for(self.recipe, self.stage, step, pack, self.mesh, diagnose=watch_routes)
            loss = self.deepspeed(pack, Request(run, self.stage.spec.losses, batch.counts, measure), measures)
            # Losses are already shares of the step's mean, so their gradients must add up.
            # Multiply even by 1: handed its own output, DeepSpeed can ignore `scale_wrt_gas`.
            loss = loss * (self.mesh.replicas.size() if self._averages else 1)
            with forgetting_recomputed_modules():
                self.deepspeed.backward(loss, scale_wrt_gas=False)
            self.deepspeed.step()
        return Update(self.deepspeed.was_step_applied(), measures)

    @property
    def lr(self) -> float:
        group = self.deepspeed.optimizer.param_groups[0]
        return group["lr"] / group["lr_scale"]

    @property
    def grad_norm(self) -> float:
        """Of the last update, before clipping."""
        return float(self.deepspeed.get_global_grad_norm()) if self.deepspeed.was_step_applied() else math.inf

    @torch.no_grad()
    def lm_loss(self, step: int, batch: Batch, sparse: bool) -> float:
        measures: Measures = {}
        self.deepspeed.eval()
        for pack in batch.packs:
            run = pass_for(
                self.recipe, self.stage, step + 1, pack, self.mesh, sparse=sparse, kl=False, compress_loss=False
            )
            self.deepspeed(pack, Request(run, LossWeights(lm=1), batch.counts, True), measures)
        self.deepspeed.train()
        return self.totals(measures)["lm_loss"][0]

    def totals(self, measures: Measures) -> dict[str, list[float]]:
        """Summed over the ranks. This waits for the device."""
        flat = torch.cat([value.reshape(-1) for value in measures.values()])
        dist.all_reduce(flat, group=self.mesh.replicas)
        parts = flat.cpu().split([value.numel() for value in measures.values()])
        return {name: part.tolist() for name, part in zip(measures, parts, strict=True)}

    def close(self) -> None:
        self.deepspeed.destroy()


def _size(parameter: torch.Tensor) -> int:
    """Also of a weight that ZeRO-3 has emptied."""
    return getattr(parameter, "ds_numel", parameter.numel())


def _as_deepspeed_mpu(mesh: Mesh) -> SimpleNamespace:
    """Context-parallel ranks hold the same weights, so to DeepSpeed they are data-parallel ones."""
    mpu = SimpleNamespace()
    for kind, group in (("data", mesh.replicas), ("model", mesh.tp), ("tensor_model", mesh.tp)):
        setattr(mpu, f"get_{kind}_parallel_group", lambda group=group: group)
        setattr(mpu, f"get_{kind}_parallel_rank", group.rank)
        setattr(mpu, f"get_{kind}_parallel_world_size", group.size)
    return mpu
