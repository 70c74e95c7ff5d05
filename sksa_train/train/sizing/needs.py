"""Memory and traffic per rank: a dry run's activations, and ZeRO's share by arithmetic."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from sksa_train.parallel.mesh import compute_dtype
from sksa_train.train.deepspeed import BUCKET_ELEMENTS
from sksa_train.train.planning.job import Job, StagePlan
from sksa_train.train.sizing.dry_run import Footprint, count_weights, dry_run

_GATHERED_ELEMENTS = 10**9  # the most that ZeRO-3 keeps whole: DeepSpeed's `stage3_max_live_parameters`


class Layout(NamedTuple):
    dp: int
    cp: int
    tp: int
    zero: int
    ep: int = 1

    def __str__(self) -> str:
        experts = f"ep {self.ep}, " if self.ep > 1 else ""
        return f"dp {self.dp}, cp {self.cp}, tp {self.tp}, {experts}ZeRO-{self.zero}"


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
    ep: float
    zero: float


class _Held(NamedTuple):
    """Elements of the weights that a rank computes with, and of its share of those among their replicas."""

    parameters: float
    trained: float
    own_parameters: float
    own_trained: float


class Needs:
    """Of a job's stages, in any layout. Dry runs are made when first needed."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.dtype, self.on_gpu = job, compute_dtype(job.recipe.dtype, device), device.type == "cuda"
        stages = {stage.name: stage for stage in job.stages}
        self._dry_run = cache(lambda name, tp, cp, ep: dry_run(job.recipe, stages[name], tp, cp, self.dtype, ep))
        self._weights = cache(lambda name, tp: count_weights(stages[name], tp))

    def _footprint(self, stage: StagePlan, layout: Layout) -> Footprint:
        return self._dry_run(stage.name, layout.tp, layout.cp, layout.ep)

    def _held(self, stage: StagePlan, layout: Layout) -> _Held:
        """With ep a rank has fewer experts, and as many times fewer replicas of them, so its share stays."""
        pairs = list(zip(*self._weights(stage.name, layout.tp), strict=True))
        whole = [shared + experts / layout.ep for shared, experts in pairs]
        return _Held(*whole, *(sum(pair) / (layout.dp * layout.cp) for pair in pairs))

    def accumulation(self, stage: StagePlan, layout: Layout) -> int:
        return stage.batch_size // layout.dp // self.job.recipe.micro_batch_size

    def state_memory(self, stage: StagePlan, layout: Layout) -> tuple[float, float, float]:
        """All but the activations, which needs no dry run."""
        (parameters, trained, own_parameters, own_trained), width = self._held(stage, layout), self.dtype.itemsize
        bucket = min(BUCKET_ELEMENTS, trained)
        config, moe, splits = stage.config, stage.config.moe, layout.tp * layout.ep
        projection = moe.experts * moe.intermediate_size * config.hidden_size / splits  # of all a layer's experts
        # Gradients wait in a bucket, two on a GPU, and are reduced in an fp32 copy of it, or of a larger tensor.
        reducing = bucket * width * (1 + self.on_gpu) + 4 * max(bucket, min(2 * projection, trained))
        if layout.zero == 1 and width < 4:  # no buckets: each whole gradient joins its sum through an fp32 copy
            matrix = max(config.vocab_size, config.intermediate_size) * config.hidden_size / layout.tp
            gradients = trained * (4 + width) + 4 * min(max(matrix, 2 * projection), trained)
        elif layout.zero == 1:  # whole sums; what is in the bucket has left those
            gradients = 4 * trained + reducing - bucket * width
        else:
            gradients = 4 * own_trained + reducing
        gathered = min(parameters, max(_GATHERED_ELEMENTS, 3 * projection))
        whole = own_parameters + gathered if layout.zero == 3 else parameters
        return width * whole, gradients, 12 * own_trained  # an fp32 master and two moments

    def memory(self, stage: StagePlan, layout: Layout) -> Memory:
        return Memory(*self.state_memory(stage, layout), self._footprint(stage, layout).activations)

    def zero_traffic(self, stage: StagePlan, layout: Layout) -> float:
        """This too needs no dry run."""
        held, width, passes = self._held(stage, layout), self.dtype.itemsize, self.accumulation(stage, layout)
        parameters, trained = held.parameters - held.own_parameters, held.trained - held.own_trained
        if layout.zero == 3:  # each micro-batch gathers the weights twice, and scatters fp32 gradients
            return passes * (2 * width * parameters + 4 * trained)
        # DeepSpeed all-reduces fp32 gradients, on ZeRO-2 after each micro-batch, then gathers the weights.
        return (8 * (passes if layout.zero == 2 else 1) + width) * trained

    def traffic(self, stage: StagePlan, layout: Layout) -> Traffic:
        sent, passes = self._footprint(stage, layout).sent, self.accumulation(stage, layout)
        return Traffic(**{group: passes * size for group, size in sent.items()}, zero=self.zero_traffic(stage, layout))

    def peak_memory(self, layout: Layout) -> float:
        return max(sum(self.memory(stage, layout)) for stage in self.job.stages)

    def per_update(self, figure: Callable[[StagePlan], float]) -> float:
        """The mean over the whole run."""
        return sum(figure(stage) * stage.spec.steps for stage in self.job.stages) / self.job.last_step

    def mean_traffic(self, layout: Layout) -> float:
        return self.per_update(lambda stage: sum(self.traffic(stage, layout)))
