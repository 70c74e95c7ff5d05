"""`sksa-train prepare`."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

from sksa_train.cli.arguments import Split, Subset

_BUDGETS = [256, 2048, 4096]


def prepare(
    context: Context,
    inputs: Annotated[
        list[Path], Argument(metavar="INPUT...", help="Files of text or chats, folders, or a dataset on the hub.")
    ],
    tokenizer: Annotated[str, Option(metavar="NAME", help="The model's: a hub name, a folder or `bytes`.")],
    output: Annotated[str, Option(metavar="PREFIX", help="Writes PREFIX.bin, PREFIX.idx and PREFIX.idx.json.")],
    text_key: Annotated[str, Option(metavar="KEY", help="The key or column that holds the text.")] = "text",
    include: Annotated[
        list[str] | None, Option(metavar="GLOB", help="In folders, read only such files, as in '*.py'. May repeat.")
    ] = None,
    format: Annotated[
        Literal["auto", "jsonl", "parquet", "arrow", "csv", "tsv", "text"],
        Option(help="By default, each file's name tells."),
    ] = "auto",
    split: Split = None,
    subset: Subset = None,
    rendered: Annotated[
        bool, Option("--rendered", help="The texts are chats that the tokenizer's template has rendered.")
    ] = False,
    budget: Annotated[
        list[int], Option(min=1, metavar="KEYS", help="Report the share of queries with more keys. May repeat.")
    ] = _BUDGETS,
    seq_len: Annotated[int | None, Option(min=1, metavar="N", help="Report that share in samples this long.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a corpus that is already at PREFIX.")] = False,
) -> None:
    """Tokenise text or chats into a corpus for training."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    from sksa_train.data.hub_datasets import Part
    from sksa_train.data.inputs import find_inputs
    from sksa_train.data.prepare import output_prefix, prepare_corpus, try_each_kind
    from sksa_train.data.tokenizer import load_tokenizer

    prefix, files = output_prefix(output, overwrite), find_inputs(inputs, include or (), format, Part(split, subset))
    try_each_kind(files, text_key)
    loaded = load_tokenizer(tokenizer)
    # So that the scratch files are removed.
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    context.call_on_close(lambda: signal.signal(signal.SIGTERM, usual))
    console, columns = Console(stderr=True), (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("tokenising", total=sum(file.size for file in files))
        prepared = prepare_corpus(files, text_key, loaded, prefix, lambda n: bar.advance(task, n), rendered)
    manifest, are_chats = prepared.manifest, prepared.manifest.targets is not None
    source = f"from {len(files):,} file(s)"
    if prepared.n_empty:
        source += f"; left out {prepared.n_empty:,} {'without an answer' if are_chats else 'empty'}"
    kind = "chats" if are_chats else "documents"
    print(f"{prefix}: {manifest.tokens:,} tokens in {manifest.documents:,} {kind} {source}")
    if manifest.targets is not None:
        print(f"{manifest.targets / manifest.tokens:.1%} of the tokens are targets")
    print(prepared.lengths.describe(budget, seq_len))
    if prepared.note:
        print(f"note: {prepared.note}")
