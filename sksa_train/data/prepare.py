"""Input files to a corpus, streaming: this thread reads and writes while a pool tokenises."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sksa_train.data.corpus import FLAT_META, INDEX, LOSS_MASK, TOKENS, as_prefix, write_batches
from sksa_train.data.inputs import InputFile
from sksa_train.data.lengths import Lengths
from sksa_train.data.manifest import Manifest
from sksa_train.data.records import read_texts
from sksa_train.data.tokenizer import Encoder
from sksa_train.errors import UserError

_BATCH_CHARACTERS = 2**18
_THREAD_CHARACTERS = 2**21  # the tokenizer needs about 100 bytes for each, so huge documents take turns
_DOCUMENT_OVERHEAD = 64  # in characters: the tokenizer's memory for a document, however short

Encoded = tuple[np.ndarray, np.ndarray]


class Prepared(NamedTuple):
    manifest: Manifest
    lengths: Lengths
    n_empty: int  # documents left out


def output_prefix(name: str, overwrite: bool) -> Path:
    prefix = as_prefix(name)
    if os.path.basename(prefix) in ("", ".", ".."):  # noqa: PTH119 (Path would drop a final slash)
        raise UserError(f"--output is the start of the files' names, not a folder; try {Path(prefix) / 'corpus'}")
    for suffix in (TOKENS, INDEX, FLAT_META, LOSS_MASK):
        if os.path.lexists(prefix + suffix) and not overwrite:
            raise UserError(f"{prefix}{suffix} already exists; choose another --output, or add --overwrite")
    return Path(prefix)


def try_each_kind(files: Sequence[InputFile], key: str) -> None:
    """Reads one record per kind of file, so that a wrong key or a stray picture fails before the work."""
    for file in {file.suffix: file for file in reversed(files)}.values():
        next(_texts([file], key), None)


def prepare_corpus(
    files: Sequence[InputFile], key: str, tokenizer: Any, prefix: Path, advance: Callable[[int], Any] = int
) -> Prepared:
    """`advance` is told how many more bytes of the files have been read."""
    counts: Counter[int] = Counter()
    n_empty = 0

    def batches() -> Iterator[list[str]]:
        nonlocal n_empty
        batch, size = [], 0
        for text in _texts(files, key, advance):
            if not text:
                n_empty += 1
                continue
            batch.append(text)
            if (size := size + len(text) + _DOCUMENT_OVERHEAD) >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def counted() -> Iterator[Encoded]:
        for tokens, lengths in _in_parallel(Encoder(tokenizer), batches()):
            counts.update(lengths.tolist())
            yield tokens, lengths
        if not counts:
            raise UserError(f"there is no text in {files[0].path}" + " or the other inputs" * (len(files) > 1))

    try:
        manifest = write_batches(prefix, counted(), len(tokenizer), tokenizer)
    except OSError as error:
        raise UserError(f"cannot write {prefix}{TOKENS} ({error.strerror}); choose another --output") from None
    return Prepared(manifest, Lengths.from_counts(counts), n_empty)


def _texts(files: Sequence[InputFile], key: str, advance: Callable[[int], Any] = int) -> Iterator[str]:
    for file in files:
        reported = unreported = 0
        try:
            with file.path.open("rb") as raw:
                for text in read_texts(file, raw, key):
                    yield text
                    if (unreported := unreported + len(text)) > _BATCH_CHARACTERS and not raw.closed:
                        advance(raw.tell() - reported)
                        reported, unreported = raw.tell(), 0
        except OSError as error:
            raise UserError(f"cannot read {file.path} ({error.strerror})") from None
        advance(file.size - reported)


def _in_parallel(encode: Encoder, batches: Iterable[list[str]]) -> Iterator[Encoded]:
    """In order. The tokenizer gives a document one core, so several batches keep all busy on long ones."""
    n_threads = (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1) + 1
    pending: deque[Future[Encoded]] = deque()
    sizes: deque[int] = deque()
    pool = ThreadPoolExecutor(n_threads, "tokenise")
    try:
        for batch in batches:
            pending.append(pool.submit(encode, batch))
            sizes.append(sum(map(len, batch)))
            while len(pending) > 2 * n_threads or (len(pending) > 1 and sum(sizes) > n_threads * _THREAD_CHARACTERS):
                sizes.popleft()
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
