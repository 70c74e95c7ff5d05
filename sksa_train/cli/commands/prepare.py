"""`sksa-train prepare`."""

import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

_BUDGETS = [256, 2048, 4096]


def prepare(
    context: Context,
    inputs: Annotated[
        list[Path], Argument(metavar="INPUT...", help="JSON Lines (plain or compressed), Parquet, text or folders.")
    ],
    tokenizer: Annotated[str, Option(metavar="NAME", help="The model's: a hub name, a folder or `bytes`.")],
    output: Annotated[str, Option(metavar="PREFIX", help="Writes PREFIX.bin, PREFIX.idx and PREFIX.idx.json.")],
    text_key: Annotated[str, Option(metavar="KEY", help="The key or column that holds the text.")] = "text",
    include: Annotated[
        list[str] | None, Option(metavar="GLOB", help="In folders, read only such files, as in '*.py'. May repeat.")
    ] = None,
    format: Annotated[
        Literal["auto", "jsonl", "parquet", "text"], Option(help="By default, each file's name tells.")
    ] = "auto",
    budget: Annotated[
        list[int], Option(min=1, metavar="KEYS", help="Report the share of queries with more keys. May repeat.")
    ] = _BUDGETS,
    seq_len: Annotated[int | None, Option(min=1, metavar="N", help="Report that share in samples this long.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a corpus that is already at PREFIX.")] = False,
) -> None:
    """Tokenise text into a corpus for training."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    from sksa_train.data.inputs import find_inputs
    from sksa_train.data.prepare import output_prefix, prepare_corpus, try_each_kind
    from sksa_train.data.tokenizer import load_tokenizer

    prefix, files = output_prefix(output, overwrite), find_inputs(inputs, include or (), format)
    try_each_kind(files, text_key)
    loaded = load_tokenizer(tokenizer)
    # So that the scratch files are removed.
    usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    context.call_on_close(lambda: signal.signal(signal.SIGTERM, usual))
    console, columns = Console(stderr=True), (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("tokenising", total=sum(file.size for file in files))
        manifest, lengths, n_empty = prepare_corpus(files, text_key, loaded, prefix, lambda n: bar.advance(task, n))
    source = f"from {len(files):,} file(s)" + (f"; left out {n_empty:,} empty" if n_empty else "")
    print(f"{prefix}: {manifest.tokens:,} tokens in {manifest.documents:,} documents {source}")
    print(lengths.describe(budget, seq_len))
