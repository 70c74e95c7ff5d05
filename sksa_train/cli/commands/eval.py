"""`sksa-train eval`."""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

from typer import Option

from sksa_train.cli.arguments import SourceName


def eval(
    source: SourceName,
    data: Annotated[
        list[str] | None, Option(metavar="PREFIX", help="A held-out corpus; repeat for more. By default built-in code.")
    ] = None,
    output: Annotated[Path, Option(help="The folder for report.json and the pictures.")] = Path("eval"),
    seq_len: Annotated[int | None, Option(min=2, help="By default the longest that gives enough samples.")] = None,
    samples: Annotated[int, Option(min=1, help="Stretches of text per corpus.")] = 8,
    baseline: Annotated[str | None, Option(help="A model to compare with, such as the one that was converted.")] = None,
    budget: Annotated[list[int] | None, Option(min=1, help="Also try this budget; repeat for a sweep.")] = None,
    retrieval: Annotated[bool, Option(help="Ask for numbers hidden in text of the first corpus.")] = True,
    retrieval_length: Annotated[
        list[int] | None, Option(min=2, help="Repeat for more. By default --seq-len and half of it.")
    ] = None,
    depths: Annotated[int, Option(min=1, help="Places at which the number is hidden.")] = 5,
    trials: Annotated[int, Option(min=1, help="Questions per length and depth.")] = 2,
    tokenizer: Annotated[str | None, Option(help="By default the model's own.")] = None,
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], Option(help="`auto` is bf16 on a GPU.")] = "auto",
) -> None:
    """Compare sparse attention with dense and with a sliding window. Under torchrun, ranks split each text."""
    import torch.distributed as dist

    from sksa_train.evaluate.inputs import Settings
    from sksa_train.evaluate.report import evaluate

    settings = Settings(
        source,
        output,
        data or Settings.data,
        seq_len=seq_len,
        samples=samples,
        baseline=baseline,
        budgets=budget or (),
        retrieval=retrieval,
        retrieval_lengths=retrieval_length or (),
        depths=depths,
        trials=trials,
        tokenizer=tokenizer,
        dtype=dtype,
    )
    evaluate(settings, show=lambda report: print(*summary_lines(report), sep="\n", flush=True))
    if dist.get_rank() == 0:
        print(f"\nreport and pictures: {output}")
    dist.destroy_process_group()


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
            if "retrieval" in entry:
                lines.append(f"  {name:14}" + "".join(f"{x['accuracy']:12.0%}" for x in entry["retrieval"].values()))
    return lines + [f"\nnote: {note}" for note in report.get("notes", ())]
