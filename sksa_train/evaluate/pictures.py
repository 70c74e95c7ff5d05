"""A report's pictures."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_COLOURS = {"baseline": "0.5", "dense": "black", "sparse": "C0", "model": "C0", "window": "C1"}
_MAPS_SHOWN = 4


def draw_report(report: dict[str, Any], route_maps: dict[int, np.ndarray], folder: Path) -> None:
    figures = {"perplexity": _perplexity(report)}
    if route_maps:
        figures |= {"layers": _layers(report), "routes": _routes(route_maps, report["seq_len"])}
    if report["retrieval"]:
        figures["retrieval"] = _retrieval(report)
    if len(_unswept(report)) < len(report["variants"]):
        figures["budget"] = _budget(report)
    for name, figure in figures.items():
        figure.savefig(folder / f"{name}.png", dpi=100)


def _unswept(report: dict[str, Any]) -> dict[str, Any]:
    return {name: entry for name, entry in report["variants"].items() if name == entry["kind"]}


def _grid(rows: int, columns: int, width: float = 4.6, height: float = 3.0) -> tuple[Figure, Any]:
    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _title(axes: Axes, corpus: str) -> None:
    axes.set_title(Path(corpus).name, parse_math=False)


def _perplexity(report: dict[str, Any]) -> Figure:
    variants, reference = _unswept(report), report["reference"]
    figure, grid = _grid(min(2, len(variants)), len(report["samples"]))
    for column, corpus in zip(grid.T, report["samples"], strict=True):
        base = np.array(variants[reference]["data"][corpus]["perplexity_by_position"], float)
        for name, entry in variants.items():
            curve = np.array(entry["data"][corpus]["perplexity_by_position"], float)
            label = f"{name} {entry['data'][corpus]['perplexity']:.2f}"
            for axes, values in zip(column, (curve, 100 * (curve / base - 1)), strict=False):
                axes.stairs(values, report["position_edges"], baseline=None, color=_COLOURS[name], label=label)
        for axes, label in zip(column, ("perplexity", f"% above {reference}"), strict=False):
            axes.set(xlabel="position", ylabel=label)
        _title(column[0], corpus)
        column[0].legend(fontsize=8)
    return figure


def _layers(report: dict[str, Any]) -> Figure:
    figure, grid = _grid(1, len(report["samples"]))
    for axes, (corpus, figures) in zip(grid[0], report["variants"]["sparse"]["data"].items(), strict=True):
        layers = figures["layers"]
        for key, style in (("oracle_mass", "k.:"), ("captured_mass", "C0.-"), ("recall", "C2.-")):
            axes.plot(list(map(int, layers)), [x[key] for x in layers.values()], style, label=key.replace("_", " "))
        axes.set(xlabel="layer", ylim=(0, 1.02))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        _title(axes, corpus)
        axes.legend(fontsize=8)
    return figure


def _routes(maps: dict[int, np.ndarray], length: int) -> Figure:
    count = min(_MAPS_SHOWN, len(maps))
    figure, grid = _grid(1, count, 3.0)
    for place, axes in enumerate(grid[0]):
        layer = list(maps)[(2 * place + 1) * len(maps) // (2 * count)]
        axes.imshow(maps[layer], cmap="Blues", vmin=0, vmax=1, extent=(0, length, length, 0))
        axes.set(title=f"layer {layer}", xlabel="selected key", ylabel=None if place else "query")
    return figure


def _retrieval(report: dict[str, Any]) -> Figure:
    variants, grid_of = _unswept(report), report["retrieval"]
    tasks = variants[report["reference"]]["retrieval"]
    figure, grid = _grid(len(tasks), len(variants), 3.2, 2.4)
    for row, task in zip(grid, tasks, strict=True):
        for axes, (name, entry) in zip(row, variants.items(), strict=True):
            result = entry["retrieval"][task]
            cells = np.transpose(result["by_length_and_depth"])
            image = axes.imshow(cells, cmap="RdYlBu", vmin=0, vmax=1, aspect="auto")
            axes.set_xticks(range(cells.shape[1]), grid_of["lengths"])
            axes.set_yticks(range(len(cells)), [f"{depth:.0%}" for depth in grid_of["depths"]])
            title = f"{name}, {task.replace('_', ' ')}: {result['accuracy']:.0%}"
            axes.set(title=title, xlabel="length", ylabel="depth")
    figure.colorbar(image, ax=grid, label="accuracy", aspect=40)
    return figure


def _budget(report: dict[str, Any]) -> Figure:
    figure, grid = _grid(1, len(report["samples"]))
    for axes, corpus in zip(grid[0], report["samples"], strict=True):
        for kind in ("sparse", "window"):
            entries = [entry for entry in report["variants"].values() if entry["kind"] == kind]
            points = sorted((x["keys_visible"], 100 * (x["data"][corpus]["perplexity_ratio"] - 1)) for x in entries)
            axes.plot(*zip(*points, strict=True), "o-", color=_COLOURS[kind], label=kind)
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(xlabel="keys visible per query", ylabel=f"perplexity, % above {report['reference']}")
        _title(axes, corpus)
        axes.legend(fontsize=8)
    return figure
