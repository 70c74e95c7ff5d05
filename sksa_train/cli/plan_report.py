"""The sections that `sksa-train plan` prints."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from sksa_train.cli.tables import count, size, table
from sksa_train.data.builtin import BUILTIN, builtin_files
from sksa_train.data.dataset import Dataset, blend
from sksa_train.data.lengths import Lengths
from sksa_train.data.tokenizer import BYTES
from sksa_train.errors import UserError
from sksa_train.hf.export.runtimes import describe_runtimes
from sksa_train.model.config import ModelConfig
from sksa_train.model.tensors import tensor_specs
from sksa_train.train.planning.job import Job, StagePlan
from sksa_train.train.planning.remarks import passes_over, remarks
from sksa_train.train.sizing.flops import H100_PEAK, Work, active_size
from sksa_train.train.sizing.layouts import USABLE_SHARE, best_layouts, recipe_layout
from sksa_train.train.sizing.needs import Layout, Needs

_LAYOUTS_SHOWN = 5
_UTILISATION = 0.3  # assumed, and not measured


def plan_report(job: Job, world_size: int, card_bytes: float, gpus_per_node: int) -> Iterator[str]:
    yield _stages(job)
    if job.final_config.expert_layers:
        yield _experts(job.final_config)
    yield from _data_and_remarks(job)
    yield "\n  ".join(["Runtimes that load the result", *describe_runtimes(job.final_config)])
    needs = Needs(job, torch.device("cuda"))
    try:
        layout = recipe_layout(job, world_size)
    except UserError as error:
        yield f"The recipe's layout cannot run on {world_size} GPU(s): {error}"
    else:
        yield from _per_rank(needs, layout, card_bytes)
    yield _layouts(needs, best_layouts(needs, world_size, gpus_per_node, card_bytes, _LAYOUTS_SHOWN), card_bytes)


def _stages(job: Job) -> str:
    rows: list[list[object]] = []
    flops = {x.name: x.spec.steps * x.batch_size * Work(x)(np.array([x.seq_len])) for x in job.stages}
    for stage in job.stages:
        specs = tensor_specs(stage.config).values()
        parameters = sum(spec.shape.numel() for spec in specs)
        trained = sum(spec.shape.numel() for spec in specs if stage.trains(spec.role))
        counts = map(count, (_tokens(stage), parameters, trained))
        batch = f"{stage.batch_size} x {stage.seq_len}"
        rows.append([stage.name, stage.spec.steps, batch, *counts, size(12 * trained), f"{flops[stage.name]:.2g}"])
    total = sum(flops.values())
    rows.append(["total", job.last_step, "", count(sum(map(_tokens, job.stages))), "", "", "", f"{total:.2g}"])
    header = ["stage", "steps", "batch", "tokens", "parameters", "trained", "checkpoint", "FLOPs"]
    return (
        f"Stages\n{table(header, rows)}\n  frozen weights add one copy to each stage's checkpoints\n"
        f"  H100 hours, at {_UTILISATION:.0%} of its peak on whole-length documents: "
        f"{total / (_UTILISATION * H100_PEAK * 3600):,.2f}"
    )


def _experts(config: ModelConfig) -> str:
    specs, moe = tensor_specs(config).values(), config.moe
    total = sum(spec.shape.numel() for spec in specs)
    active = sum(active_size(spec, config) for spec in specs)
    return (
        f"Experts\n  {moe.top_k} of {moe.experts} per token, in {len(config.expert_layers)} layer(s): "
        f"{count(active)} of {count(total)} parameters are active\n"
        "  memory and traffic assume an even load; with ep, a rank whose experts are popular needs more"
    )


def _data_and_remarks(job: Job) -> Iterator[str]:
    data, datasets, problems, passes = job.recipe.data, {}, {}, {}
    for name in dict.fromkeys((*data.train, *(data.held_out or ()))):
        try:
            if name in BUILTIN:
                raise UserError("built-in text is tokenised when the run starts")
            datasets[name] = Dataset(name)
        except UserError as error:
            problems[name] = str(error)
    if len(data.train) == 1 and (name := next(iter(data.train))) in BUILTIN and job.tokenizer == BYTES:
        sizes = [path.stat().st_size + 1 for path in builtin_files(name)]
        passes = {name: sum(map(_tokens, job.stages)) / sum(sizes)}
        lines = list(_data(job, Lengths.from_counts(Counter(sizes)), passes))
    elif unread := [problems[name] for name in data.train if name in problems]:
        lines = [f"not read: {unread[0]}"]
    else:
        passes = passes_over(job, datasets)
        lines = list(_data(job, Lengths.of(blend((datasets[name], x) for name, x in data.train.items())), passes))
    yield "\n  ".join(["Data", *lines])
    if notes := list(remarks(job, datasets, passes)):
        yield "\n  ".join(["Notes", *notes])


def _data(job: Job, lengths: Lengths, passes: Mapping[str, float]) -> Iterator[str]:
    yield f"passes over the most repeated corpus: {max(passes.values()):.3g}"
    yield lengths.describe()
    indexed = (stage for stage in job.stages if stage.spec.losses.kl or stage.spec.attention == "sparse")
    cases = {(x.budget + x.local_window, s.seq_len) for s in indexed for x in s.config.indexers.values()}
    for keys, seq_len in sorted(cases):
        share = lengths.share_over(keys, seq_len, job.recipe.data.mask_documents)
        yield f"queries with more keys than budget + local window ({keys:,}) at seq_len {seq_len:,}: {share:.1%}"


def _tokens(stage: StagePlan) -> int:
    return stage.spec.steps * stage.batch_size * stage.seq_len


def _per_rank(needs: Needs, layout: Layout, card_bytes: float) -> Iterator[str]:
    stages, dtype = needs.job.stages, str(needs.dtype).removeprefix("torch.")
    memory = [(stage.name, needs.memory(stage, layout)) for stage in stages]
    verdict = "fits" if needs.peak_memory(layout) <= USABLE_SHARE * card_bytes else "does NOT fit"
    yield f"Memory per GPU with {layout}, in {dtype}: {verdict} {size(card_bytes)}\n" + table(
        ["stage", "weights", "gradients", "optimiser", "activations", "total"],
        ([name, *map(size, (*parts, sum(parts)))] for name, parts in memory),
    )
    yield "Sent per GPU and update\n" + table(
        ["stage", "micro-batches", "tp", "cp", "ep", "ZeRO"],
        ([stage.name, needs.accumulation(stage, layout), *map(size, needs.traffic(stage, layout))] for stage in stages),
    )


def _layouts(needs: Needs, layouts: list[Layout], card_bytes: float) -> str:
    if not layouts:
        return (
            f"No layout fits {size(card_bytes)}; use more GPUs, micro_batch_size=1, recompute=true or a shorter "
            "seq_len, with a batch_size that micro_batch_size divides"
        )
    rows = (
        [
            f"parallel.cp={layout.cp} parallel.tp={layout.tp} parallel.zero={layout.zero}"
            + (f" parallel.ep={layout.ep}" if needs.job.final_config.expert_layers else ""),
            layout.dp,
            size(needs.peak_memory(layout)),
            size(needs.mean_traffic(layout)),
        ]
        for layout in layouts
    )
    title = f"Layouts that fit {size(card_bytes)} with {1 - USABLE_SHARE:.0%} to spare, best first\n"
    return title + table(["overrides", "dp", "peak memory", "sent per update"], rows)
