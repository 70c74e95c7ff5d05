"""Megatron's PREFIX.idx. Its own reader takes seconds to import, and its writer keeps lists per document.

After the header come each entry's length (int32), each entry's byte offset in PREFIX.bin (int64),
and the number of the entry at which each document starts, with one more for the end (int64).
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from sksa_train.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, entries, document boundaries
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK = 2**16


def token_dtype(vocab_size: int) -> np.dtype:
    """The one that Megatron would choose, so that its tools can merge our corpora with theirs."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


def read_index(path: Path) -> tuple[np.dtype, np.ndarray]:
    """The tokens' dtype, and the token at which each document starts, with one more for the end."""
    damaged = UserError(f"{path} is not a whole Megatron index of token ids; prepare the corpus again")
    with path.open("rb") as file:
        magic, version, code, n_entries, n_bounds = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        if (magic, version) != (_MAGIC, _VERSION) or code not in _DTYPES:
            raise damaged
        if not n_bounds or path.stat().st_size < _HEADER.size + 12 * n_entries + 8 * n_bounds:
            raise damaged
        sizes, offsets = np.fromfile(file, "<i4", n_entries), np.fromfile(file, "<i8", n_entries)
        bounds = np.fromfile(file, "<i8", n_bounds)
    dtype, starts = np.dtype(_DTYPES[code]), np.r_[0, np.cumsum(sizes, dtype=np.int64)]
    if (sizes < 0).any() or (offsets != starts[:-1] * dtype.itemsize).any():
        raise damaged
    if bounds[0] != 0 or bounds[-1] != n_entries or (bounds[1:] < bounds[:-1]).any():
        raise damaged
    return dtype, starts[bounds]  # a document can be several entries, such as its sentences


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
        written = ends[-1]
    for first in range(0, count + 1, _BLOCK):
        file.write(np.arange(first, min(first + _BLOCK, count + 1), dtype="<i8").tobytes())
