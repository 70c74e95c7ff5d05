"""The product's own tuning at the published shapes, and compiling its candidates beforehand."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from triton import TritonError

from benchmarks.gpu.int8 import Pair
from benchmarks.gpu.table import Result, Rows, indexed_workloads
from benchmarks.gpu.workload import Scale, Workload
from benchmarks.models import PUBLISHED_1_9B
from sksa_train.ops.runtime.probes import Probes
from sksa_train.ops.runtime.settings import noting_problems, trying
from sksa_train.ops.runtime.tuner import Trial, tune
from sksa_train.train.startup.kernel_check import PROBE_ROWS, Variant, check_kernels, kernel_variants, tune_kernels


def variants_of(work: Workload) -> list[Variant]:
    """Of a model with this workload's layers beside C-KSA layers."""
    scale, heads = work.scale, work.heads
    sizes = {"num_attention_heads": heads.query, "num_key_value_heads": heads.kv, "head_dim": scale.dim}
    layers = "dsa" if work.layer == "DSA" else PUBLISHED_1_9B.layers
    return kernel_variants([replace(PUBLISHED_1_9B, layers=layers, sksa=scale.sksa, dsa=scale.dsa, **sizes)])


def compile_candidates(scale: Scale, variant: Variant) -> Result:
    """On few rows, since no kernel is compiled for a length."""
    check_kernels([variant], scale.device, scale.dtype)
    if hasattr(Probes, variant.operator):
        run = variant.on(Probes(scale.device, scale.dtype, min(scale.tokens, 256)))
        with noting_problems() as problems:
            run()
        for problem, listed in problems.items():
            for settings in listed[1:]:
                with suppress(TritonError), trying({problem: settings}):
                    run()
        del run
    torch.cuda.empty_cache()  # many of these processes share the GPU
    return {}


def _tune_model(work: Workload) -> Result:
    """As the start of a run does it."""
    scale, variants, start = work.scale, variants_of(work), time.perf_counter()
    on_gpu = scale.device.type == "cuda"
    variants = variants if on_gpu else variants[:1]
    tuned = tune_kernels(variants, scale.device, scale.dtype, PROBE_ROWS if on_gpu else 16)
    seconds = time.perf_counter() - start
    check_kernels(variants, scale.device, scale.dtype)
    return {"ms": seconds * 1e3, "settings": tuned}


def _tune_int8(scale: Scale, experts: bool) -> Result:
    pair = Pair(scale, experts, layers=1)
    block = partial(pair.feed_forward, pair.int8)

    def prepare(device: torch.device) -> Callable[[], object]:
        return block

    return {"settings": tune([Trial(prepare, partial(pair.check, block))], scale.device)}


def tuning_rows(scale: Scale) -> Rows:
    return ((f"Tuning and the start-of-run check: {x}", partial(_tune_model, x)) for x in indexed_workloads(scale))


def int8_tuning_rows(scale: Scale) -> Rows:
    kinds = {"dense": False, "experts": True}
    return ((f"Tuning W8A8: {kind}", partial(_tune_int8, scale, experts)) for kind, experts in kinds.items())
