"""Packed samples. Sample n is a function of the seed and n alone, so any layout reads the same.

A corpus is an endless row of slots: its documents, reshuffled each epoch and each padded to whole
chunks. A sample is a stretch of that row; a document that it cuts goes on in the next sample.
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sksa_train.data.corpus import Corpus
from sksa_train.errors import UserError

NO_TARGET = -100


class Sample(NamedTuple):
    """Where a sample's pieces of documents are. Nothing is read until `read`."""

    corpus: Corpus
    starts: np.ndarray  # in the corpus's tokens
    sizes: np.ndarray
    ends_document: np.ndarray
    masked: bool  # pieces are hidden from each other

    @property
    def lengths(self) -> np.ndarray:
        """Of the documents that attention sees."""
        return self.sizes if self.masked else self.sizes.sum(keepdims=True)

    @property
    def n_targets(self) -> int:
        return int(self.sizes.sum() - self.ends_document.sum())

    def read(self, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and next-token labels. No label crosses from one document to another."""
        ends = np.cumsum(self.sizes)
        index = np.arange(ends[-1]) + np.repeat(self.starts - (ends - self.sizes), self.sizes)
        tokens, labels = (self.corpus.tokens.take(at, mode="clip").astype(np.int64) for at in (index, index + 1))
        last = ends[self.ends_document] - 1
        labels[last] = 0
        if not 0 <= min(tokens.min(), labels.min()) <= (worst := max(tokens.max(), labels.max())) < vocab_size:
            raise UserError(
                f"{self.corpus.prefix} holds token ids from {tokens.min()} to {worst}, but the model's vocabulary "
                f"has {vocab_size}; prepare it with the model's tokenizer"
            )
        labels[last] = NO_TARGET
        return tokens, labels


class Slots:
    """One corpus as an endless row of slots."""

    def __init__(self, corpus: Corpus, seed: Sequence[int], alignment: int, masked: bool) -> None:
        self.corpus, self.seed, self.masked = corpus, seed, masked
        self.documents = np.flatnonzero(corpus.lengths)
        self.padded = -(-corpus.lengths // alignment) * alignment if masked else corpus.lengths
        self.per_epoch = int(self.padded.sum())
        self._epoch = lru_cache(2)(self._shuffle)

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        # NumPy promises that a bit generator's raw stream never changes; `permutation` may.
        keys = np.random.PCG64([*self.seed, epoch]).random_raw(len(self.documents))
        order = self.documents[np.argsort(keys, kind="stable")]
        return order, np.cumsum(self.padded[order])

    def sample(self, start: int, length: int) -> Sample:
        pieces = []
        for epoch in range(start // self.per_epoch, (start + length - 1) // self.per_epoch + 1):
            order, ends = self._epoch(epoch)
            lo, hi = start - epoch * self.per_epoch, start + length - epoch * self.per_epoch
            touched = slice(np.searchsorted(ends, lo, "right"), np.searchsorted(ends, hi) + 1)
            documents = order[touched]
            begins, whole = ends[touched] - self.padded[documents], self.corpus.lengths[documents]
            first, stop = np.maximum(lo - begins, 0), np.minimum(hi - begins, whole)
            pieces.append((self.corpus.starts[documents] + first, stop - first, stop == whole))
        starts, sizes, ends_document = map(np.concatenate, zip(*pieces, strict=True))
        return Sample(self.corpus, starts, sizes, ends_document, self.masked)


class Phase(NamedTuple):
    n_samples: int
    length: int  # slots per sample, a multiple of the alignment


class Mixture:
    """Weighted corpora, interleaved evenly. A new phase goes on where the last left each corpus."""

    def __init__(
        self,
        corpora: Sequence[Corpus],
        weights: Sequence[float],
        phases: Sequence[Phase],
        seed: int,
        alignment: int,
        masked: bool = True,
    ) -> None:
        self.sources = [Slots(corpus, (seed, index), alignment, masked) for index, corpus in enumerate(corpora)]
        exact = [Fraction(weight) for weight in weights]
        self.shares = [weight / sum(exact[index:]) for index, weight in enumerate(exact)]
        self.phases = phases

    def _drawn(self, n_samples: int) -> np.ndarray:
        """Each source's count among the first samples: it takes its share of what the earlier ones left."""
        counts = []
        for share in self.shares:
            counts.append(round_half_up(n_samples * share))
            n_samples -= counts[-1]
        return np.array(counts)

    def __getitem__(self, n: int) -> Sample:
        source = int(np.argmax(self._drawn(n + 1) - self._drawn(n)))
        slot = first = 0
        for index, (n_samples, length) in enumerate(self.phases):
            inside = n < first + n_samples or index == len(self.phases) - 1
            slot += int(self._drawn(n if inside else first + n_samples)[source] - self._drawn(first)[source]) * length
            if inside:
                break
            first += n_samples
        return self.sources[source].sample(slot, length)


def round_half_up(value: Fraction) -> int:
    return int(value + Fraction(1, 2))
