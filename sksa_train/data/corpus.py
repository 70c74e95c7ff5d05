"""Tokens on disk: PREFIX.bin with Megatron's PREFIX.idx, or flat with KSA's PREFIX.bin.meta."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import numpy as np
import xxhash

from sksa_train.data.index import read_index, token_dtype, write_index
from sksa_train.data.manifest import MANIFEST, Manifest, read_manifest
from sksa_train.data.tokenizer import vocabulary_hash
from sksa_train.errors import UserError

TOKENS, INDEX, FLAT_META, LOSS_MASK = ".bin", ".idx", ".bin.meta", "_loss_mask.bin"
_FLAT_DTYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")
_SCANNED_TOKENS = 2**20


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


@dataclass(frozen=True, eq=False)
class _Array:
    path: Path
    dtype: np.dtype
    size: int


@lru_cache(256)  # a map holds a file descriptor, and a mixture can have thousands of files
def _mapped(array: _Array) -> np.ndarray:
    return np.memmap(array.path, array.dtype, "r", shape=array.size)


class Corpus:
    """A flat file has no index, so here it is one document; `packing.Windows` cuts it."""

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
        if not (n_bytes := tokens.stat().st_size):
            raise UserError(f"{tokens} holds no tokens; prepare it from text that is not empty")
        self.flat = not self._file(INDEX).exists()
        dtype, bounds = self._flat_layout(n_bytes) if self.flat else read_index(self._file(INDEX))
        self.starts, self.lengths, self.n_tokens = bounds[:-1], np.diff(bounds), int(bounds[-1])
        if n_bytes != self.n_tokens * dtype.itemsize:
            raise UserError(f"{tokens} does not hold the {self.n_tokens} tokens that its index lists; prepare it again")
        self._tokens = _Array(tokens, dtype, self.n_tokens)
        self._mask = _Array(mask, dtype, self.n_tokens) if mask.exists() else None
        if self._mask and mask.stat().st_size != n_bytes:
            raise UserError(f"{mask} has {mask.stat().st_size} bytes and {tokens} has {n_bytes}; they must be equal")
        self.manifest = read_manifest(manifest) if manifest.exists() else None
        if self.manifest and (self.manifest.documents, self.manifest.tokens) != (len(self.lengths), self.n_tokens):
            raise UserError(f"{manifest} describes another corpus than {tokens}; remove it, or prepare both again")
        _mapped(self._tokens)

    def _flat_layout(self, n_bytes: int) -> tuple[np.dtype, np.ndarray]:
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
        return dtype, np.array([0, n_bytes // dtype.itemsize])

    @property
    def tokens(self) -> np.ndarray:
        return _mapped(self._tokens)

    @property
    def loss_mask(self) -> np.ndarray | None:
        """A 1 at index i makes token i a target."""
        return _mapped(self._mask) if self._mask else None

    @cached_property
    def fingerprint(self) -> str:
        """Tells corpora apart by their documents' lengths and a sample of tokens, wherever they are stored."""
        digest = xxhash.xxh3_64(self.lengths.data)
        for array in (self.tokens, self.loss_mask):
            if array is not None:
                digest.update(array[:: max(1, self.n_tokens // 1024)].astype(np.int64).data)
        return f"{self.n_tokens} {'flat ' * self.flat}tokens #{digest.hexdigest()}"

    def check(self, vocab_size: int, tokenizer: Any = None) -> None:
        """Refuses a corpus that is not for this model. Without a manifest only its start is looked at."""
        manifest, mask = self.manifest, self.loss_mask
        recorded = manifest.vocabulary_hash if manifest and tokenizer is not None else None
        if manifest and recorded and recorded != vocabulary_hash(tokenizer, manifest.vocab_size):
            raise UserError(
                f"{self.prefix} was prepared with the tokenizer {manifest.tokenizer}, whose vocabulary is not that "
                f"of {tokenizer.name_or_path}; prepare it again with --tokenizer {tokenizer.name_or_path}"
            )
        self.check_ids(np.array([manifest.largest_id]) if manifest else self.tokens[:_SCANNED_TOKENS], vocab_size)
        if mask is not None and not np.isin(mask[:_SCANNED_TOKENS], (0, 1)).all():
            raise UserError(f"{self._file(LOSS_MASK)} must hold only 0 and 1, in the dtype of the tokens")

    def check_ids(self, ids: np.ndarray, vocab_size: int) -> None:
        for extreme in (int(ids.min()), int(ids.max())):
            if not 0 <= extreme < vocab_size:
                raise UserError(
                    f"{self.prefix} holds the token id {extreme}, but the model's vocabulary has {vocab_size}; "
                    "prepare it with the model's tokenizer"
                )


def write_corpus(prefix: Path, documents: Iterable[np.ndarray], vocab_size: int) -> None:
    write_batches(prefix, ((document, np.array([len(document)])) for document in documents), vocab_size)


def write_batches(
    prefix: Path, batches: Iterable[tuple[np.ndarray, np.ndarray]], vocab_size: int, tokenizer: Any = None
) -> Manifest:
    """A batch is documents end to end, and their lengths. Nothing at the prefix changes until all are written."""
    dtype, n_documents, n_tokens, largest = token_dtype(vocab_size), 0, 0, 0
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{prefix.name}.", dir=prefix.parent) as scratch:
        staged = {suffix: Path(scratch) / suffix for suffix in (TOKENS, MANIFEST, INDEX)}
        with staged[TOKENS].open("wb") as out, staged[INDEX].open("wb") as index, TemporaryFile(dir=scratch) as spool:
            for tokens, lengths in batches:
                out.write(np.asarray(tokens, dtype).tobytes())
                spool.write(lengths.astype("<i4").tobytes())
                n_documents, n_tokens = n_documents + len(lengths), n_tokens + len(tokens)
                largest = int(np.max(tokens, initial=largest))
            write_index(index, spool, dtype)
        made_by = (None, None) if tokenizer is None else (tokenizer.name_or_path, vocabulary_hash(tokenizer))
        manifest = Manifest(n_documents, n_tokens, largest, vocab_size, *made_by)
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
