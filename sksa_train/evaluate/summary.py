"""An evaluation's report as a few tables of text."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any


def summary_lines(report: dict[str, Any]) -> list[str]:
    lines = []
    for corpus, count in report["samples"].items():
        lines.append(f"\n{corpus}: {count} x {report['seq_len']} tokens")
        lines.append(f"  {'':14}{'keys':>8}{'perplexity':>12}{'change':>10}{'recall':>8}{'mass':>8}")
        for name, entry in report["variants"].items():
            figures = entry["data"][corpus]
            line = f"  {name:14}{entry['keys_visible'] or '':>8}{figures['perplexity']:12.3f}"
            line += f"{figures['perplexity_ratio'] - 1:+10.2%}"
            for key in ("recall", "captured_mass") if figures["layers"] else ():
                line += f"{fmean(layer[key] for layer in figures['layers'].values()):8.3f}"
            lines.append(line)
        sparse = report["variants"]["sparse"]["data"][corpus] if "sparse" in report["variants"] else {}
        if dead := sparse.get("dead_layers"):
            lines.append(f"  dead indexers, which select the first blocks: layer {', '.join(map(str, dead))}")
        if poor := [
            layer for layer, x in sparse.get("layers", {}).items() if x["captured_mass"] < x["oracle_mass"] / 2
        ]:
            lines.append(f"  untrained or dead indexers, with under half the oracle's mass: layer {', '.join(poor)}")
    if report["retrieval"]:
        lines.append(f"\n{'retrieval':16}{'single key':>12}{'multi key':>12}")
        for name, entry in report["variants"].items():
            counts = (f"{x['right']} of {x['asked']}" for x in entry["retrieval"].values())
            lines.append(f"  {name:14}" + "".join(f"{text:>12}" for text in counts))
    return [*lines, *_speed_lines(report), *(f"\nnote: {note}" for note in report.get("notes", ()))]


def _speed_lines(report: dict[str, Any]) -> Iterator[str]:
    timed = {name: entry["speed"] for name, entry in report["variants"].items() if entry.get("speed")}
    if not (reference := timed.get(report["reference"])):
        return
    yield f"\none sequence of {report['seq_len']} tokens, in {report['dtype']} on {report['device']}"
    yield f"  {'':14}{'prefill, s':>12}{'speed':>8}{'decode, ms':>12}{'speed':>8}{'cache, MiB':>12}{'size':>8}"
    for name, speed in timed.items():
        prefill, decode, cache = (speed[key] / reference[key] for key in speed)
        yield (
            f"  {name:14}{speed['prefill_seconds']:12.3f}{1 / prefill:7.2f}x{1e3 * speed['decode_seconds']:12.1f}"
            f"{1 / decode:7.2f}x{speed['cache_bytes'] / 2**20:12.1f}{cache:7.2f}x"
        )
