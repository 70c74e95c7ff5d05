"""Megatron's PREFIX.idx. Its own reader takes seconds to import, and its writer keeps lists per document.

After the header come each entry's length (int32), each entry's byte offset in PREFIX.bin (int64),
and the number of the entry at which each document starts, with one more for the end (int64).
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from sksa_train.data.files import File
from sksa_train.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, entries, document boundaries
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK = 2**16


def token_dtype(vocab_size: int) -> np.dtype:
    """The one that Megatron would choose, so that its tools can merge our corpora with theirs."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class Index:
    """Checked when it is opened, a block at a time. It keeps nothing per document."""

    def __init__(self, path: Path) -> None:
        self.file = File(path)
        header = self.file.read("u1", 0, _HEADER.size).tobytes()
        magic, version, code, self._n_entries, n_bounds = _HEADER.unpack(header.ljust(_HEADER.size))
        self._offsets_at, self._bounds_at = (_HEADER.size + width * self._n_entries for width in (4, 12))
        damaged = UserError(f"{path} is not a whole Megatron index of token ids; prepare the corpus again")
        if magic != _MAGIC or len(header) < _HEADER.size:
            raise damaged
        if version != _VERSION:
            raise UserError(f"{path} is a Megatron index of version {version}, and this release reads {_VERSION}")
        if code not in _DTYPES:
            raise UserError(f"{path} has the dtype code {code}, which is none of Megatron's integers for token ids")
        if self.file.size < self._bounds_at + 8 * n_bounds:
            raise damaged
        self.dtype, self.n_tokens = np.dtype(_DTYPES[code]), 0
        for first in range(0, self._n_entries, _BLOCK):
            count = min(_BLOCK, self._n_entries - first)
            sizes = self.file.read("<i4", _HEADER.size + 4 * first, count)
            offsets = self.file.read("<i8", self._offsets_at + 8 * first, count)
            ends = self.n_tokens + np.cumsum(sizes, dtype=np.int64)
            if (sizes < 0).any() or (offsets != (ends - sizes) * self.dtype.itemsize).any():
                raise damaged
            self.n_tokens = int(ends[-1])
        last, self._one_entry_each = 0, True
        for first in range(0, n_bounds, _BLOCK):
            bounds = self.file.read("<i8", self._bounds_at + 8 * first, min(_BLOCK, n_bounds - first))
            if (bounds < np.r_[last, bounds[:-1]]).any() or (not first and bounds[0]):
                raise damaged
            self._one_entry_each &= bool((bounds == first + np.arange(len(bounds))).all())
            last = int(bounds[-1])
        if last > self._n_entries:
            raise damaged
        # Megatron's builder need not be told where documents end, and its GPT dataset takes each entry for one.
        self._one_entry_each |= last < self._n_entries
        self.n_documents = self._n_entries if self._one_entry_each else n_bounds - 1

    def starts(self, documents: np.ndarray) -> np.ndarray:
        """The token at which each starts. One past the last document gives the end."""
        # A document can be several entries, such as its sentences.
        entries = documents if self._one_entry_each else self._mapped(self._bounds_at, self.n_documents + 1)[documents]
        offsets = self._mapped(self._offsets_at, self._n_entries)[np.minimum(entries, self._n_entries - 1)]
        return np.where(entries < self._n_entries, offsets // self.dtype.itemsize, self.n_tokens)

    def _mapped(self, offset: int, count: int) -> np.ndarray:
        return self.file.array("<i8", offset, count)


def write_index(file: IO[bytes], lengths: IO[bytes], dtype: np.dtype) -> None:
    """One entry per document, from a file of their int32 lengths, a block at a time."""

    def blocks() -> Iterator[np.ndarray]:
        lengths.seek(0)
        while block := lengths.read(4 * _BLOCK):
            yield np.frombuffer(block, "<i4")

    count = sum(map(len, blocks()))
    code = next(code for code, name in _DTYPES.items() if dtype == name)
    file.write(_HEADER.pack(_MAGIC, _VERSION, code, count, count + 1))
    for block in blocks():
        file.write(block.tobytes())
    written = 0
    for block in blocks():
        ends = written + np.cumsum(block, dtype=np.int64)
        file.write(((ends - block) * dtype.itemsize).astype("<i8").tobytes())
        written = int(ends[-1])
    for first in range(0, count + 1, _BLOCK):
        file.write(np.arange(first, min(first + _BLOCK, count + 1), dtype="<i8").tobytes())
