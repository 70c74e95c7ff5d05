"""An evaluation: every variant of a model on the same texts, gathered into one report."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import track

from sksa_train.errors import UserError
from sksa_train.evaluate.inputs import Settings, Texts
from sksa_train.evaluate.pictures import draw_report
from sksa_train.evaluate.scoring import Scorer, Scores
from sksa_train.evaluate.speed import measure_speed
from sksa_train.evaluate.variants import Variant, variants_of
from sksa_train.hf.load import build_model
from sksa_train.hf.sources import CheckpointSource, Source, open_source
from sksa_train.model.attention.route_quality import RouteQuality, Ties
from sksa_train.parallel.mesh import compute_dtype, from_all_ranks, host_group, join_job

REPORT, REPORT_VERSION = "report.json", 1
Report = dict[str, Any]


def evaluate(settings: Settings, show: Callable[[Report], None] | None = None) -> Report:
    """Every rank calls this and gets the report. The first shows it, and then writes it with its pictures."""
    device = join_job()
    _check_output(settings.output)
    source = open_source(settings.source, group=host_group())
    baseline = open_source(settings.baseline, group=host_group()) if settings.baseline else None
    variants = variants_of(source, baseline, settings.budgets)
    dtype = compute_dtype(settings.dtype, device)
    with tempfile.TemporaryDirectory() as scratch:
        texts = Texts(settings, source, baseline, Path(scratch))
    dist.barrier(host_group())

    report: Report = {"version": REPORT_VERSION, "source": settings.source, "baseline": settings.baseline}
    report |= {"dtype": str(dtype).removeprefix("torch."), "seq_len": texts.seq_len, "reference": variants[0].name}
    report["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
    report |= {"samples": {name: len(found) for name, found in texts.samples.items()}}
    report |= {"position_edges": texts.edges.tolist(), "retrieval": texts.grid, "variants": {}}
    report["notes"] = list(_notes(source, baseline, texts.seq_len))
    route_maps: dict[int, np.ndarray] = {}
    for variant in variants:
        model = build_model(variant.source, dtype, device, variant.config)
        scorer = Scorer(model, variant.uses_routes, device, dist.group.WORLD)
        report["variants"][variant.name] = _measure(variant, scorer, texts, route_maps)
        if settings.speed and variant.kind != "window":
            report["variants"][variant.name]["speed"] = _speed(scorer, next(iter(texts.samples.values()))[0])
        del model, scorer
    for entry in report["variants"].values():
        for name, figures in entry["data"].items():
            reference = report["variants"][report["reference"]]["data"][name]
            figures["perplexity_ratio"] = figures["perplexity"] / reference["perplexity"]
    if dist.get_rank() == 0:
        if show:
            show(report)
        _write(report, route_maps, settings.output)
    return report


def _speed(scorer: Scorer, tokens: np.ndarray) -> Report | None:
    """On the first rank alone. None if the cache does not fit its GPU."""

    def measure() -> Report | None:
        with suppress(torch.OutOfMemoryError):
            return measure_speed(scorer.model, scorer.sparse, tokens, scorer.device)._asdict()
        return None

    return from_all_ranks(measure() if dist.get_rank() == 0 else None)[0]


def _notes(source: Source, baseline: Source | None, seq_len: int) -> Iterator[str]:
    """What would make a reader draw the wrong conclusion from the figures."""
    if source.config.indexers and not source.config.sparse:
        yield "this model attends densely when it is loaded; `sparse` shows what its indexers would do"
    if baseline and seq_len > (longest := baseline.config.max_position_embeddings):
        yield f"the baseline was made for {longest} tokens, so its later positions flatter the model"
    if not baseline and source.config.indexers and isinstance(source, CheckpointSource):
        identity = source.checkpoint.state["identity"]
        if identity["init"] and any("backbone" in stage["train"] for stage in identity["stages"].values()):
            yield f"the backbone has trained, so `dense` is not the original; add --baseline {identity['init']}"


def _write(report: Report, route_maps: dict[int, np.ndarray], folder: Path) -> None:
    """The report comes last and whole, so that a folder which ran out of room can be used again."""
    partial = folder / f".{REPORT}.partial"
    try:
        draw_report(report, route_maps, folder)
        partial.write_text(json.dumps(report, indent=1) + "\n")
        partial.replace(folder / REPORT)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise UserError(f"cannot write the report to {folder} ({error.strerror})") from None


def _check_output(folder: Path) -> None:
    if (folder / REPORT).exists():
        raise UserError(f"{folder} already holds a report; remove it or name another folder with --output")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--output: cannot write to {folder} ({error.strerror})") from None


def _measure(variant: Variant, scorer: Scorer, texts: Texts, route_maps: dict[int, np.ndarray]) -> Report:
    """Also fills `route_maps`, from the first sample that the sparse model reads."""

    def shown(items: Sequence[Any], what: str) -> Any:
        console = Console(stderr=True)
        hidden = dist.get_rank() > 0 or not console.is_terminal
        return track(items, f"{variant.name}: {what}", console=console, transient=True, disable=hidden)

    entry: Report = {"kind": variant.kind, "keys_visible": variant.keys_visible, "data": {}}
    for name, samples in texts.samples.items():
        scores = []
        for sample in shown(samples, "perplexity"):
            found = scorer.score(sample, variant.kind == "sparse")
            if variant.name == "sparse" and not route_maps:
                route_maps |= found.route_maps
            scores.append(found._replace(route_maps={}))
        entry["data"][name] = _figures(scores, texts.targets[name], texts.edges)
    if grid := texts.grid:
        entry["retrieval"] = {}
        for task, quizzes in texts.quizzes.items():
            right = [answer for quiz in shown(quizzes, task) for answer in scorer.answers(quiz)]
            by_cell = np.reshape(right, (len(grid["lengths"]), -1, len(grid["depths"]))).mean(1)
            counts = {"right": sum(right), "asked": len(right), "accuracy": float(by_cell.mean())}
            entry["retrieval"][task] = counts | {"by_length_and_depth": by_cell.tolist()}
    return entry


def _figures(scores: Sequence[Scores], targets: np.ndarray, edges: np.ndarray) -> Report:
    """A sample or a range of positions that has no target has None."""
    losses = np.ma.masked_array([score.losses for score in scores], ~targets)
    ranges = [np.ma.compressed(part) for part in np.split(losses, edges[1:-1], axis=1)]
    by_position = [math.exp(part.mean()) if part.size else None for part in ranges]
    figures: Report = {"loss": float(losses.mean()), "perplexity": math.exp(losses.mean())}
    figures |= {"loss_by_sample": losses.mean(1).tolist(), "perplexity_by_position": by_position}
    ties = {layer: np.sum([score.ties[layer] for score in scores], 0) for layer in scores[0].ties}
    figures["dead_layers"] = [layer for layer, sums in ties.items() if Ties(*sums).is_dead]
    figures["layers"] = {}
    for layer in scores[0].route_quality:
        rows, *sums = np.sum([score.route_quality[layer] for score in scores], 0).tolist()
        if rows:
            figures["layers"][str(layer)] = {k: x / rows for k, x in zip(RouteQuality._fields[1:], sums, strict=True)}
    return figures
