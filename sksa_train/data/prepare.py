"""Input files to a corpus, streaming: this thread reads and writes while a pool tokenises."""

import os
import reprlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from sksa_train.data.chat_template import ChatTemplate
from sksa_train.data.chats import Chat
from sksa_train.data.corpus import FLAT_META, INDEX, LOSS_MASK, TOKENS, as_prefix, write_batches
from sksa_train.data.inputs import InputFile
from sksa_train.data.lengths import Lengths
from sksa_train.data.manifest import Manifest
from sksa_train.data.records import Document, read_documents, size_of
from sksa_train.data.tokenizer import Encoded, Encoder
from sksa_train.errors import UserError

_BATCH_CHARACTERS = 2**18
_THREAD_CHARACTERS = 2**21  # the tokenizer needs about 100 bytes for each, so huge documents take turns
_DOCUMENT_OVERHEAD = 64  # in characters: the tokenizer's memory for a document, however short
Batch = list[Document]


class Prepared(NamedTuple):
    manifest: Manifest
    lengths: Lengths
    n_empty: int  # documents left out: texts that are empty, and chats without an answer
    n_rendered: int  # texts that look like chats

    @property
    def note(self) -> str | None:
        if not self.n_rendered:
            return None
        return (
            f"{self.n_rendered:,} of the records look like rendered chats, but their markers were read as plain text; "
            "for chats, run `prepare` with --rendered, or with --text-key messages if the records have those"
        )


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
        next(_documents([file], key), None)


def prepare_corpus(
    files: Sequence[InputFile],
    key: str,
    tokenizer: Any,
    prefix: Path,
    advance: Callable[[int], Any] = int,
    rendered: bool = False,
) -> Prepared:
    """`advance` is told how many more bytes of the files have been read. If `rendered`, texts are chats."""
    counts: Counter[int] = Counter()
    n_empty = n_rendered = 0

    def filled() -> Iterator[tuple[InputFile, Document]]:
        nonlocal n_empty
        for file, document in _documents(files, key, advance):
            if document if isinstance(document, str) else document.answers:
                yield file, document
            else:
                n_empty += 1

    first = list(islice(documents := filled(), 1))
    are_chats = rendered or any(isinstance(document, Chat) for _, document in first)
    encode: Any = ChatTemplate(tokenizer) if are_chats else Encoder(tokenizer)
    looks_rendered = encode.is_rendered if are_chats else _rendered_test(tokenizer)

    def batches() -> Iterator[Batch]:
        nonlocal n_empty, n_rendered
        batch, size = [], 0
        for file, document in chain(first, documents):
            is_text = isinstance(document, str)
            # A prompt and its completion may have been rendered too.
            is_rendered = looks_rendered(document if isinstance(document, str) else document.messages[0]["content"])
            if rendered and is_rendered:
                document = document if isinstance(document, str) else "".join(x["content"] for x in document.messages)
                if not encode.has_answer(document):
                    n_empty += 1
                    continue
            elif rendered and is_text:
                raise UserError(f"{file.path}: {reprlib.repr(document)} is not in this tokenizer's chat template")
            elif is_text == are_chats:
                raise UserError(
                    f"{file.path} has {'texts among chats' if is_text else 'chats among texts'}, which are packed "
                    "differently; prepare them apart, and mix them in data.train"
                )
            n_rendered += is_rendered and not rendered
            batch.append(document)
            if (size := size + size_of(document) + _DOCUMENT_OVERHEAD) >= _BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def counted() -> Iterator[Encoded]:
        for encoded in _in_parallel(encode, batches()):
            counts.update(encoded.lengths.tolist())
            yield encoded
        if not counts:
            where = f"{files[0].path}" + " or the other inputs" * (len(files) > 1)
            raise UserError(f"there is no text in {where}" + ", nor a chat with an answer" * bool(n_empty))

    try:
        manifest = write_batches(prefix, counted(), len(tokenizer), tokenizer)
    except OSError as error:
        raise UserError(f"cannot write {prefix}{TOKENS} ({error.strerror}); choose another --output") from None
    return Prepared(manifest, Lengths.from_counts(counts), n_empty, n_rendered)


def _rendered_test(tokenizer: Any) -> Callable[[Any], bool]:
    """Without a template, a chat shows by starting with a special token that does not start or end a text."""
    with suppress(UserError):
        return ChatTemplate(tokenizer).is_rendered
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    starts = tuple(special - {tokenizer.bos_token, tokenizer.eos_token})
    return lambda text: text.removeprefix(tokenizer.bos_token or "").startswith(starts)


def _documents(
    files: Sequence[InputFile], key: str, advance: Callable[[int], Any] = int
) -> Iterator[tuple[InputFile, Document]]:
    for file in files:
        reported = unreported = 0
        try:
            with file.path.open("rb") as raw:
                for document in read_documents(file, raw, key):
                    yield file, document
                    if (unreported := unreported + size_of(document)) > _BATCH_CHARACTERS and not raw.closed:
                        advance(raw.tell() - reported)
                        reported, unreported = raw.tell(), 0
        except OSError as error:
            raise UserError(f"cannot read {file.path} ({error.strerror})") from None
        advance(file.size - reported)


def _in_parallel(encode: Callable[[Batch], Encoded], batches: Iterable[Batch]) -> Iterator[Encoded]:
    """In order. The tokenizer gives a document one core, so several batches keep all busy on long ones."""
    n_threads = (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1) + 1
    pending: deque[Future[Encoded]] = deque()
    sizes: deque[int] = deque()
    pool = ThreadPoolExecutor(n_threads, "tokenise")
    try:
        for batch in batches:
            pending.append(pool.submit(encode, batch))
            sizes.append(sum(map(size_of, batch)))
            while len(pending) > 2 * n_threads or (len(pending) > 1 and sum(sizes) > n_threads * _THREAD_CHARACTERS):
                sizes.popleft()
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
