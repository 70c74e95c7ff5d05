"""Tokenised documents on disk: Megatron's PREFIX.bin and PREFIX.idx."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np
import xxhash
from megatron.core.datasets.indexed_dataset import DType, IndexedDataset, IndexedDatasetBuilder

from sksa_train.errors import UserError


class Corpus:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        if missing := [path for path in (f"{prefix}.bin", f"{prefix}.idx") if not Path(path).is_file()]:
            raise UserError(f"{missing[0]} does not exist; name a prefix that `sksa-train prepare` wrote")
        if not Path(f"{prefix}.bin").stat().st_size:
            raise UserError(f"{prefix}.bin holds no tokens")
        try:
            dataset = IndexedDataset(prefix)
        except (AssertionError, ValueError) as error:
            raise UserError(f"{prefix}.idx is not a whole Megatron index ({error})") from None
        # A document can be several entries, such as its sentences.
        ends = np.r_[0, np.cumsum(dataset.sequence_lengths, dtype=np.int64)][dataset.document_indices]
        self.starts, self.lengths = ends[:-1], np.diff(ends)
        if Path(f"{prefix}.bin").stat().st_size != ends[-1] * np.dtype(dataset.index.dtype).itemsize:
            raise UserError(f"{prefix}.bin does not hold the {ends[-1]} tokens that its index lists; prepare it again")
        self.tokens = np.memmap(f"{prefix}.bin", dataset.index.dtype, "r")

    @cached_property
    def fingerprint(self) -> str:
        """Tells corpora apart by their documents' lengths and a sample of tokens, wherever they are stored."""
        sample = self.tokens[:: max(1, len(self.tokens) // 1024)].astype(np.int64)
        return f"{len(self.tokens)} tokens #{xxhash.xxh3_64_hexdigest(self.lengths.tobytes() + sample.tobytes())}"


def write_corpus(prefix: Path, documents: Iterable[np.ndarray], vocab_size: int) -> None:
    """One entry per document. The index comes last, so a corpus that has one is whole."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", DType.optimal_dtype(vocab_size))
    for document in documents:
        builder.add_document(document, [len(document)])
    builder.finalize(f"{prefix}.idx.partial")
    Path(f"{prefix}.idx.partial").rename(f"{prefix}.idx")
