"""Arguments that several commands share."""

from typing import Annotated

import typer

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or a bundled recipe's name.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as parallel.cp=8.")]
SourceName = Annotated[
    str, typer.Argument(metavar="SOURCE", help="An export, a run, a checkpoint, or a Hugging Face folder or hub name.")
]
Split = Annotated[str | None, typer.Option(metavar="NAME", help="Of a Hugging Face dataset. By default `train`.")]
Subset = Annotated[str | None, typer.Option(metavar="NAME", help="Of a Hugging Face dataset that has several configs.")]
