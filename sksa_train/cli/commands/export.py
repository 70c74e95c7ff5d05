"""`sksa-train export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from sksa_train.cli.arguments import SourceName


class Target(StrEnum):
    transformers = "transformers"
    ksa = "ksa"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


def export(
    source: SourceName,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A folder that does not exist yet, or is empty.")],
    dtype: Annotated[Dtype | None, typer.Option(help="By default, the one that the source computes in.")] = None,
    target: Annotated[Target, typer.Option(help="The runtime whose config is written.")] = Target.transformers,
    tokenizer: Annotated[str | None, typer.Option(help="A hub name or folder, in place of the source's.")] = None,
    verify: Annotated[bool, typer.Option(help="Reload the result and compare it with the source.")] = True,
) -> None:
    """Write a model as a self-contained Hugging Face folder."""
    import torch

    from sksa_train.data.tokenizer import load_tokenizer
    from sksa_train.hf.export import export_model
    from sksa_train.hf.runtimes import describe_runtimes
    from sksa_train.hf.sources import open_source

    opened = open_source(source)
    name, out = tokenizer or opened.tokenizer, out.expanduser()
    chosen = getattr(torch, dtype) if dtype else None
    export_model(opened, out, chosen, load_tokenizer(name) if name else None, target == Target.ksa, verify)
    print(f"export: {out}" + (", with the source's logits and routes" if verify else ", not verified"))
    if not name:
        print("it has no tokenizer, because the source has none; --tokenizer adds one")
    print("runtimes that can load this model:", *describe_runtimes(opened.config, target == Target.ksa), sep="\n  ")
