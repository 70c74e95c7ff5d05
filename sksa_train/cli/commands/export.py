"""`sksa-train export`."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from sksa_train.cli.arguments import SourceName
from sksa_train.errors import UserError


class Target(StrEnum):
    transformers = "transformers"
    ksa = "ksa"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Scheme(StrEnum):
    w8a8 = "w8a8"


def export(
    source: SourceName,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A folder that does not exist yet, or is empty.")],
    dtype: Annotated[Dtype | None, typer.Option(help="By default, the one that the source computes in.")] = None,
    target: Annotated[Target, typer.Option(help="The runtime whose config is written.")] = Target.transformers,
    tokenizer: Annotated[str | None, typer.Option(help="A hub name or folder, in place of the source's.")] = None,
    verify: Annotated[bool, typer.Option(help="Reload the result and compare it with the source.")] = True,
    budget: Annotated[
        int | None, typer.Option(min=1, help="Selected tokens per query, in place of the source's.")
    ] = None,
    quantize: Annotated[Scheme | None, typer.Option(help="int8 weights, and int8 activations at run time.")] = None,
    calibration: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH",
            help="Text to calibrate and measure --quantize on: what `prepare` reads or writes; repeat for more. "
            "By default a run's own data, or else built-in code.",
        ),
    ] = None,
    text_key: Annotated[str, typer.Option(help="The field that holds the text in --calibration's records.")] = "text",
    smooth: Annotated[bool, typer.Option(help="Before --quantize, move activations' outliers into weights.")] = True,
) -> None:
    """Write a model as a self-contained Hugging Face folder."""
    if not quantize and (calibration or not smooth or text_key != "text"):
        raise UserError("--calibration, --text-key and --no-smooth need --quantize w8a8")

    import torch

    from sksa_train.data.tokenizer import load_tokenizer
    from sksa_train.evaluate.variants import with_budget
    from sksa_train.hf.export.runtimes import describe_runtimes
    from sksa_train.hf.export.writer import check_export, export_model
    from sksa_train.hf.sources import CheckpointSource, open_source

    opened = open_source(source)
    if budget:
        opened.config = with_budget(opened.config, budget)
    name, out, for_ksa = tokenizer or opened.tokenizer, out.expanduser(), target == Target.ksa
    codec, quantizer = load_tokenizer(name) if name else None, None
    if quantize:
        from sksa_train.quantize.calibration import choose_samples
        from sksa_train.quantize.w8a8 import quantize as to_w8a8

        check_export(opened, out, codec, for_ksa, int8=True)
        samples = choose_samples(opened, codec, calibration or (), text_key, smooth, _warn)
        quantizer = partial(to_w8a8, samples=samples)
    stored_as = getattr(torch, dtype) if dtype else None
    report = export_model(opened, out, stored_as, codec, for_ksa, verify, quantizer, swap_tokenizer=bool(tokenizer))
    compared = "the quantised model's" if report else "the source's"
    print(f"export: {out}" + (f", with {compared} logits and routes" if verify else ", not verified"))
    if isinstance(opened, CheckpointSource):
        state = opened.checkpoint.state
        end = "the run's last" if state.get("finished") else "where the run had not finished"
        print(f"these are the weights of step {state['step']}, in stage {state['stage']}, {end}")
    if report:
        print(*report.lines(), sep="\n")
        if warning := report.warning():
            _warn(warning)
    if not name:
        print("it has no tokenizer, because the source has none; --tokenizer adds one")
    print("runtimes that can load this model:", *describe_runtimes(opened.config, for_ksa, bool(quantize)), sep="\n  ")


def _warn(message: str) -> None:
    typer.echo(f"warning: {message}", err=True)
