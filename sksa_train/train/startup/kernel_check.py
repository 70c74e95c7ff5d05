"""Before a run trusts the Triton kernels, tune them and check them at its model's shapes."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import torch

from sksa_train.errors import UserError
from sksa_train.families.recurrence import gated_delta_rule
from sksa_train.model.attention.patterns.pattern import DENSE
from sksa_train.model.config import ModelConfig
from sksa_train.model.sections import DeltaNetConfig
from sksa_train.ops.runtime.probes import Probes
from sksa_train.ops.runtime.self_check import HeadShape, IndexShape, KernelMismatch, SelfCheck
from sksa_train.ops.runtime.tuning_cache import cache_file

# In the order of their share of a sparse step, which is the order in which they are tuned.
_OPERATORS = ("attention", "selection", "kl", "log_sum_exp", "grouped_products")
_RECURRENCE_TOLERANCE = 0.05  # bf16's rounding gives under 0.01.
PROBE_ROWS = 16384  # several waves of programs on any GPU


class Variant(NamedTuple):
    """One way in which a model calls an operator: a method of `SelfCheck`, and its arguments."""

    operator: str
    arguments: tuple[Any, ...]

    def on(self, target: SelfCheck | Probes) -> Any:
        return getattr(target, self.operator)(*self.arguments)


def kernel_variants(configs: Iterable[ModelConfig], tp: int = 1, cp: int = 1) -> list[Variant]:
    found: list[tuple[Any, ...]] = []
    for config in configs:
        whole = HeadShape(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        per_rank = routed = HeadShape(whole.heads // tp, whole.kv_heads // tp, whole.dim)
        in_groups = cp > 1 and not config.mla  # A latent is fetched whole.
        if mla := config.mla:
            whole = HeadShape(whole.heads, 1, mla.kv_rank + mla.rope_dim, mla.kv_rank, value_in_key=True)
            per_rank, routed = per_rank._replace(value_dim=mla.value_dim), whole._replace(heads=per_rank.heads)
        for indexer in config.indexers.values():
            sizes = (indexer.heads, indexer.head_dim, indexer.block_size, indexer.top_k, indexer.sink_blocks)
            index = IndexShape(*sizes, indexer.teacher_pooling)
            found += [("attention", routed, 1, False, index, in_groups), ("selection", index), ("log_sum_exp", whole)]
            found += [("kl", whole, index, sparse) for sparse in (True, False)]
        # Any layer may run densely: in a warm-up, as a teacher, or in a document that fits its budget.
        calls = [layer.pattern.kernel_call for layer in config.layer_specs]
        for n_spans, has_bias, exchanges_keys in (*(x for x in calls if x != DENSE.kernel_call), DENSE.kernel_call):
            found.append(("attention", per_rank, n_spans, has_bias, None, exchanges_keys and in_groups))
        if config.expert_layers:
            # A Mixtral-sized check would take seconds on the CPU, so widths are capped, keeping their alignment.
            hidden, width = (min(n, 1024 + n % 8) for n in (config.hidden_size, config.moe.intermediate_size // tp))
            found += [("grouped_products", hidden, 2 * width), ("grouped_products", width, hidden)]
    distinct = [Variant(operator, tuple(arguments)) for operator, *arguments in dict.fromkeys(found)]
    return sorted(distinct, key=lambda variant: _OPERATORS.index(variant.operator))


def tune_kernels(
    variants: Iterable[Variant], device: torch.device, dtype: torch.dtype, n_rows: int = PROBE_ROWS, **options: Any
) -> dict[str, list[int]]:
    """`options` are those of `tune`."""
    from sksa_train.ops.runtime.tuner import Trial, tune  # a machine without GPUs may have no Triton

    def prepare(variant: Variant, where: torch.device) -> Callable[[], object]:
        return variant.on(Probes(where, dtype, n_rows))

    timed = (variant for variant in variants if hasattr(Probes, variant.operator))
    tuned = tune(
        [Trial(partial(prepare, x), partial(x.on, SelfCheck(device, dtype))) for x in timed], device, **options
    )
    torch.cuda.empty_cache()
    return tuned


def check_kernels(
    variants: Iterable[Variant], device: torch.device, dtype: torch.dtype, deterministic: bool = False
) -> None:
    """Compares them, at the settings that the run will use, with their twins. Raises `UserError` on a mismatch."""
    check = SelfCheck(device, dtype, deterministic)
    try:
        for variant in variants:
            variant.on(check)
    except KernelMismatch as error:
        raise UserError(
            f"{error}. Training would be silently wrong. This is torch {torch.__version__} with triton "
            f"{version('triton')}: install the versions in tested-versions.txt, delete {cache_file(device)} if it "
            "exists, and run `make gpu-check` on this GPU"
        ) from None


def check_recurrence(sizes: DeltaNetConfig, device: torch.device, dtype: torch.dtype) -> None:
    """flash-linear-attention's kernels against transformers' form in fp32, on a pack of documents, with gradients."""
    lengths, group = np.array([150, 1, 64, 41]), sizes.value_heads // sizes.key_heads
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, sizes.key_dim)] * 2 + [(2 * group, sizes.value_dim)] * 2 + [(2 * group,)] * 2
    query, key, value, grad, decay, beta = (torch.randn((int(lengths.sum()), *x), generator=generator) for x in shapes)
    inputs = [*(x.to(dtype) for x in (query, key, value)), -decay.abs() / 20, beta.sigmoid().to(dtype)]

    def run(backend: str, tensors: Iterable[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        query, key, value, decay, beta = leaves = [x.to(device, copy=True).requires_grad_() for x in tensors]
        out, _ = gated_delta_rule(query, key, value, decay, beta, lengths, None, backend)
        return out.detach(), *torch.autograd.grad(out, leaves, grad.to(out))

    names = ("output", *(f"gradient of the {x}" for x in ("queries", "keys", "values", "decays", "steps")))
    for name, found, expected in zip(
        names, run("auto", inputs), run("torch", (x.float() for x in inputs)), strict=True
    ):
        if not (error := float((found - expected).norm() / expected.norm())) < _RECURRENCE_TOLERANCE:
            raise UserError(
                f"flash-linear-attention's {name} is off by {error:.0%}. Training would be silently wrong; install "
                "another release of it, or none, which is slow"
            )
