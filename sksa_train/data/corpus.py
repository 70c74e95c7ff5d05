"""Tokens on disk: PREFIX.bin with Megatron's PREFIX.idx, or flat with KSA's PREFIX.bin.meta."""

import fcntl
import glob
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import starmap
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import numpy as np
import xxhash

from sksa_train.data.files import File, file_hash
from sksa_train.data.index import Index, token_dtype, write_index
from sksa_train.data.manifest import MANIFEST, Manifest, read_manifest
from sksa_train.data.tokenizer import Encoded, Encoder, vocabulary_hash
from sksa_train.errors import UserError

TOKENS, INDEX, FLAT_META, LOSS_MASK = ".bin", ".idx", ".bin.meta", "_loss_mask.bin"
_FLAT_DTYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")
_SCANNED_TOKENS, _SAMPLED_TOKENS = 2**20, 2**14
_BLOCK_DOCUMENTS = 2**16
_WRITING = "writing.lock"


def as_prefix(name: str) -> str:
    """A corpus may be named by any of its files, as a shell completes it."""
    name = os.path.expanduser(name)  # noqa: PTH111 (Path would drop a final slash)
    if not os.path.isfile(name + TOKENS):  # noqa: PTH113 (Path raises on names that cannot be files)
        for suffix in (TOKENS, INDEX, FLAT_META, MANIFEST):
            if name.endswith(suffix):
                return name.removesuffix(suffix)
    return name


def is_corpus(name: str) -> bool:
    return os.path.isfile(as_prefix(name) + TOKENS)  # noqa: PTH113


class Corpus:
    """A flat file has no index, so here it is one document; `rows.Windows` cuts it."""

    def __init__(self, prefix: str) -> None:
        self.prefix = as_prefix(prefix)
        if not is_corpus(self.prefix):
            raise UserError(f"{self.prefix}{TOKENS} does not exist; name a prefix that `sksa-train prepare` wrote")
        try:
            self._open()
        except OSError as error:
            raise UserError(f"cannot read {error.filename or self.prefix} ({error.strerror})") from None

    def _file(self, suffix: str) -> Path:
        return Path(self.prefix + suffix)

    def _open(self) -> None:
        tokens, mask, manifest = self._file(TOKENS), self._file(LOSS_MASK), self._file(MANIFEST)
        self.token_file, self.mask_file = File(tokens), File(mask) if mask.exists() else None
        if not (n_bytes := self.token_file.size):
            raise UserError(f"{tokens} holds no tokens; prepare it from text that is not empty")
        self._index = index = Index(self._file(INDEX)) if self._file(INDEX).exists() else None
        self.flat, self.dtype = index is None, index.dtype if index else self._flat_dtype(n_bytes)
        self.n_documents, self.n_tokens = index.n_documents if index else 1, n_bytes // self.dtype.itemsize
        if index and n_bytes != index.n_tokens * self.dtype.itemsize:
            raise UserError(
                f"{tokens} does not hold the {index.n_tokens} tokens that its index lists; prepare it again"
            )
        if self.mask_file and self.mask_file.size != n_bytes:
            raise UserError(f"{mask} has {self.mask_file.size} bytes and {tokens} has {n_bytes}; they must be equal")
        self.manifest = read_manifest(manifest) if manifest.exists() else None
        if self.manifest and (self.manifest.documents, self.manifest.tokens) != (self.n_documents, self.n_tokens):
            raise UserError(f"{manifest} describes another corpus than {tokens}; remove it, or prepare both again")
        if self.has_examples and not self.mask_file:
            raise UserError(f"{mask} does not exist, so questions would be targets too; copy it with the rest")
        self.files = [file for file in (self.token_file, index.file if index else None, self.mask_file) if file]
        # Unchanged for as long as nothing touches the files.
        self.stamp = xxhash.xxh3_128_hexdigest(os.fsencode(f"{self.dtype} {[file.stamp for file in self.files]}"))
        self.token_file.read(self.dtype, 0, 1)

    def _flat_dtype(self, n_bytes: int) -> np.dtype:
        meta = self._file(FLAT_META)
        if not meta.exists():
            raise UserError(
                f"{self._file(INDEX)} does not exist; prepare the corpus again or, if it is a flat token file, "
                f"write its dtype in {meta}"
            )
        with meta.open(encoding="utf-8-sig", errors="replace") as file:
            name = file.read(64).strip()
        if name not in _FLAT_DTYPES:
            raise UserError(f"{meta} holds {name!r}; it must name the tokens' dtype: {', '.join(_FLAT_DTYPES)}")
        dtype = np.dtype(name).newbyteorder("<")
        if n_bytes % dtype.itemsize:
            raise UserError(f"{self._file(TOKENS)} ends in the middle of a {name}; copy it again, or correct {meta}")
        return dtype

    @property
    def has_examples(self) -> bool:
        """Whether its documents are examples, such as chats, of which a sample holds each whole or not at all."""
        return self.manifest is not None and self.manifest.targets is not None

    @property
    def target_share(self) -> float:
        """Of an even sample of its tokens."""
        mask = self.loss_mask
        return 1.0 if mask is None else float(mask[:: self.n_tokens // _SAMPLED_TOKENS | 1].astype(bool).mean())

    @property
    def tokens(self) -> np.ndarray:
        return self.token_file.array(self.dtype)

    @property
    def loss_mask(self) -> np.ndarray | None:
        """A 1 at index i makes token i a target."""
        return self.mask_file.array(self.dtype) if self.mask_file else None

    def extents(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The token at which each starts, and its length."""
        bounds = np.stack([documents, documents + 1])
        starts, ends = self._index.starts(bounds) if self._index else bounds * self.n_tokens
        return starts, ends - starts

    def length_blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Every document's number and length, a block at a time."""
        for first in range(0, self.n_documents, _BLOCK_DOCUMENTS):
            documents = np.arange(first, min(first + _BLOCK_DOCUMENTS, self.n_documents))
            yield documents, self.extents(documents)[1]

    @cached_property
    def length_counts(self) -> Counter[int]:
        """How many documents have each length."""
        counts: Counter[int] = Counter()
        for _, lengths in self.length_blocks():
            counts.update(dict(np.transpose(np.unique_counts(lengths)).tolist()))
        return counts

    @cached_property
    def longest(self) -> int:
        return max(int(lengths.max()) for _, lengths in self.length_blocks())

    @cached_property
    def fingerprint(self) -> str:
        """Recognises a corpus wherever it is stored, by its documents' lengths and a sample of its tokens."""
        digest = xxhash.xxh3_64()
        for _, lengths in self.length_blocks():
            digest.update(lengths.data)
        for array in (self.tokens, self.loss_mask):
            if array is not None:
                digest.update(array[:: max(1, self.n_tokens // 1024)].astype(np.int64).data)
        return f"{self.n_tokens} {'flat ' * self.flat}tokens #{digest.hexdigest()}"

    def check(self, vocab_size: int, tokenizer: Any = None) -> None:
        """Refuses a corpus that is not for this model, by its manifest or its start. `contents` reads it all."""
        manifest, mask = self.manifest, self.loss_mask
        recorded = manifest.vocabulary_hash if manifest and tokenizer is not None else None
        if manifest and recorded and recorded != vocabulary_hash(tokenizer, manifest.vocab_size):
            raise UserError(
                f"{self.prefix} was prepared with the tokenizer {manifest.tokenizer}, whose vocabulary is not that "
                f"of {tokenizer.name_or_path}; prepare it again with --tokenizer {tokenizer.name_or_path}"
            )
        self.check_ids(np.array([manifest.largest_id]) if manifest else self.tokens[:_SCANNED_TOKENS], vocab_size)
        if mask is not None:
            self.check_mask(mask[:_SCANNED_TOKENS])

    def check_mask(self, values: np.ndarray) -> None:
        if values.min() < 0 or values.max() > 1:
            raise UserError(f"{self._file(LOSS_MASK)} must hold only 0 and 1, in the dtype of the tokens")

    def check_ids(self, ids: np.ndarray, vocab_size: int) -> None:
        for extreme in (int(ids.min()), int(ids.max())):
            if not 0 <= extreme < vocab_size:
                raise UserError(
                    f"{self.prefix} holds the token id {extreme}, but the model's vocabulary has {vocab_size}; "
                    "prepare it with the model's tokenizer"
                )


def bos_id(tokenizer: Any) -> int | None:
    """The token that this tokenizer starts each document with, if it adds one."""
    with suppress(UserError):  # a tokenizer that cannot read text is no obstacle to prepared data
        return None if tokenizer is None else next(iter(Encoder(tokenizer).opening), None)
    return None


@contextmanager
def _scratch_folder(prefix: Path) -> Iterator[Path]:
    """Beside the output. It also removes those of writers that were killed, which no longer hold their locks."""
    for lock in prefix.parent.glob(f".{glob.escape(prefix.name)}.{'?' * 8}/{_WRITING}"):
        with suppress(OSError), lock.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    with (
        TemporaryDirectory(prefix=f".{prefix.name}.", dir=prefix.parent) as scratch,
        Path(scratch, _WRITING).open("w") as file,
    ):
        with suppress(OSError):  # a file system without locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield Path(scratch)


def write_corpus(prefix: Path, documents: Iterable[np.ndarray], vocab_size: int) -> None:
    write_batches(prefix, ((document, np.array([len(document)])) for document in documents), vocab_size)


def write_batches(prefix: Path, batches: Iterable[tuple[Any, ...]], vocab_size: int, tokenizer: Any = None) -> Manifest:
    """A batch has the fields of `Encoded`. Nothing at the prefix changes until all are written."""
    dtype, n_documents, n_tokens, n_targets, largest = token_dtype(vocab_size), 0, 0, 0, 0
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with _scratch_folder(prefix) as scratch:
        staged = {suffix: scratch / suffix for suffix in (TOKENS, LOSS_MASK, MANIFEST, INDEX)}
        with ExitStack() as files:
            out, mask, index = (files.enter_context(staged[x].open("wb")) for x in (TOKENS, LOSS_MASK, INDEX))
            spool = files.enter_context(TemporaryFile(dir=scratch))
            for tokens, lengths, targets in starmap(Encoded, batches):
                if ((stored := np.asarray(tokens).astype(dtype)) != tokens).any() or stored.min(initial=0) < 0:
                    raise UserError(f"{prefix}: ids must be whole numbers from 0 to vocab_size - 1 ({vocab_size - 1})")
                out.write(stored.tobytes())
                spool.write(lengths.astype("<i4").tobytes())
                n_documents, n_tokens = n_documents + len(lengths), n_tokens + len(tokens)
                largest = int(np.max(tokens, initial=largest))
                if targets is not None:
                    mask.write(targets.astype(dtype).tobytes())
                    n_targets += int(targets.sum())
            write_index(index, spool, dtype)
        name, spelling = (None, None) if tokenizer is None else (tokenizer.name_or_path, vocabulary_hash(tokenizer))
        hashes = file_hash(staged[TOKENS]), file_hash(staged[INDEX])
        manifest = Manifest(n_documents, n_tokens, largest, int(vocab_size), name, spelling, bos_id(tokenizer), *hashes)
        if staged[LOSS_MASK].stat().st_size:
            manifest = replace(manifest, targets=n_targets, mask_hash=file_hash(staged[LOSS_MASK]))
        else:
            del staged[LOSS_MASK]
        staged[MANIFEST].write_text(manifest.to_json(), encoding="utf-8")
        for path in staged.values():
            with path.open("rb") as file:
                os.fsync(file)
        # The index goes first and comes last, so a corpus that has one is whole.
        for suffix in (INDEX, FLAT_META, LOSS_MASK):
            Path(f"{prefix}{suffix}").unlink(missing_ok=True)
        for suffix, path in staged.items():
            path.replace(f"{prefix}{suffix}")
    return manifest
