"""Memory and traffic per rank: a dry run's activations, and ZeRO's share by arithmetic."""

from functools import cache
from typing import NamedTuple

import torch

from sksa_train.train.engine import _BUCKET_ELEMENTS, compute_dtype
from sksa_train.train.job import Job, StagePlan
from sksa_train.train.sizing.dry_run import Footprint, dry_run

_GATHERED_ELEMENTS = 10**9  # the most that ZeRO-3 keeps whole: DeepSpeed's `stage3_max_live_parameters`


class Layout(NamedTuple):
    dp: int
    cp: int
    tp: int
    zero: int

    def __str__(self) -> str:
        return f"dp {self.dp}, cp {self.cp}, tp {self.tp}, ZeRO-{self.zero}"


class Memory(NamedTuple):
    """Bytes on the busiest rank."""

    weights: float
    gradients: float  # with the buffers that reduce them
    optimizer: float
    activations: float


class Traffic(NamedTuple):
    """Bytes that a rank sends in one update."""

    tp: float
    cp: float
    zero: float


class Needs:
    """Of a job's stages, in any layout. Dry runs are made when first needed."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.dtype, self.on_gpu = job, compute_dtype(job.recipe, device), device.type == "cuda"
        stages = {stage.name: stage for stage in job.stages}
        self._dry_run = cache(lambda name, tp, cp: dry_run(job.recipe, stages[name], tp, cp, self.dtype))

    def _footprint(self, stage: StagePlan, layout: Layout) -> Footprint:
        return self._dry_run(stage.name, layout.tp, layout.cp)

    def accumulation(self, stage: StagePlan, layout: Layout) -> int:
        return stage.batch_size // layout.dp // self.job.recipe.micro_batch_size

    def memory(self, stage: StagePlan, layout: Layout) -> Memory:
        activations, _, parameters, trained = self._footprint(stage, layout)
        width, replicas = self.dtype.itemsize, layout.dp * layout.cp
        bucket = min(_BUCKET_ELEMENTS, trained)
        # Gradients wait in a bucket, two on a GPU, and are reduced in an fp32 copy of it.
        reducing = bucket * (width * (1 + self.on_gpu) + 4)
        if layout.zero == 1:  # whole sums, with bf16 gradients beside them; what is in the bucket has left those
            gradients: float = trained * (4 + width * (width < 4)) + reducing - bucket * width
        else:
            gradients = 4 * trained / replicas + reducing
        whole = parameters / replicas + min(parameters, _GATHERED_ELEMENTS) if layout.zero == 3 else parameters
        # An fp32 master and two moments. A frozen weight's master stays on the host.
        optimizer = (12 * trained + 4 * (parameters - trained) * (not self.on_gpu)) / replicas
        return Memory(width * whole, gradients, optimizer, activations)

    def traffic(self, stage: StagePlan, layout: Layout) -> Traffic:
        _, sent, parameters, trained = self._footprint(stage, layout)
        width, passes = self.dtype.itemsize, self.accumulation(stage, layout)
        if layout.zero == 3:  # each micro-batch gathers the weights twice, and scatters fp32 gradients
            zero = passes * (2 * width * parameters + 4 * trained)
        else:  # DeepSpeed all-reduces fp32 gradients, on ZeRO-2 after each micro-batch, then gathers the weights
            zero = (8 * (passes if layout.zero == 2 else 1) + width) * trained
        return Traffic(passes * sent["tp"], passes * sent["cp"], zero * (1 - 1 / (layout.dp * layout.cp)))

    def peak_memory(self, layout: Layout) -> float:
        return max(sum(self.memory(stage, layout)) for stage in self.job.stages)

    def mean_traffic(self, layout: Layout) -> Traffic:
        """Per update, over the whole run."""
        by_stage = ([x * stage.spec.steps for x in self.traffic(stage, layout)] for stage in self.job.stages)
        return Traffic(*(sum(part) / self.job.last_step for part in zip(*by_stage, strict=True)))
