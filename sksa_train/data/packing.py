"""Packed samples. Sample n is a function of the seed and n alone, so any layout reads the same.

A corpus is an endless row of slots: its documents, reshuffled each epoch and each padded to whole
chunks. A sample is a stretch of that row; a document that it cuts goes on in the next sample.
A flat file has no documents, so its samples are windows of the file, reshuffled each epoch.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sksa_train.data.corpus import Corpus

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
        if self.corpus.loss_mask is None:
            return int(self.sizes.sum() - self.ends_document.sum())
        return int(self._has_target(self._places()).sum())

    def _places(self) -> np.ndarray:
        ends = np.cumsum(self.sizes)
        return np.arange(ends[-1]) + np.repeat(self.starts - (ends - self.sizes), self.sizes)

    def _has_target(self, places: np.ndarray) -> np.ndarray:
        mask = self.corpus.loss_mask
        has_target = np.ones(len(places), bool) if mask is None else mask.take(places + 1, mode="clip") != 0
        has_target[np.cumsum(self.sizes)[self.ends_document] - 1] = False
        return has_target

    def read(self, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and next-token labels. No label crosses from one document to another."""
        places = self._places()
        tokens, following = (np.asarray(self.corpus.tokens).take(at, mode="clip") for at in (places, places + 1))
        has_target = self._has_target(places)
        self.corpus.check_ids(np.r_[tokens, following[has_target]], vocab_size)
        return tokens.astype(np.int64), np.where(has_target, following.astype(np.int64), NO_TARGET)


def _shuffled(count: int, seed: Sequence[int]) -> np.ndarray:
    # NumPy promises that a bit generator's raw stream never changes; `permutation` may.
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")


class Slots:
    """One corpus as an endless row of slots."""

    def __init__(self, corpus: Corpus, seed: Sequence[int], alignment: int, masked: bool) -> None:
        self.corpus, self.seed, self.masked = corpus, seed, masked
        self.documents = np.flatnonzero(corpus.lengths)
        self.padded = -(-corpus.lengths // alignment) * alignment if masked else corpus.lengths
        self.per_epoch = int(self.padded.sum())
        self._epoch = lru_cache(2)(self._shuffle)

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        order = self.documents[_shuffled(len(self.documents), [*self.seed, epoch])]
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


class Windows:
    """A flat file as KSA cuts it: window i is tokens [iT, iT + T), and is one document.

    The file may have been packed to those bounds, and may have EOS inside a conversation, so nothing else is safe.
    """

    def __init__(self, corpus: Corpus, seed: Sequence[int]) -> None:
        self.corpus = corpus
        self._order = lru_cache(2)(lambda count, epoch: _shuffled(count, [*seed, epoch]))

    def sample(self, start: int, length: int) -> Sample:
        count = max(1, self.corpus.n_tokens // length)  # as in KSA, the last part of a window is left out
        epoch, place = divmod(start // length, count)
        starts = self._order(count, epoch)[place, None] * length
        return Sample(self.corpus, starts, np.minimum(length, self.corpus.n_tokens - starts), np.array([True]), True)


class Phase(NamedTuple):
    n_samples: int
    length: int  # slots per sample, a multiple of the alignment


class Mixture:
    """Weighted corpora, interleaved evenly. A new phase goes on where the last left each corpus."""

    def __init__(
        self,
        corpora: Sequence[Corpus],
        weights: Sequence[float | Fraction],
        phases: Sequence[Phase],
        seed: int,
        alignment: int,
        masked: bool = True,
    ) -> None:
        self.sources = [
            Windows(corpus, (seed, index)) if corpus.flat else Slots(corpus, (seed, index), alignment, masked)
            for index, corpus in enumerate(corpora)
        ]
        backwards = [Fraction(weight) for weight in reversed(weights)]
        shares = [weight / left for weight, left in zip(backwards, accumulate(backwards), strict=True)]
        self.shares = [share.as_integer_ratio() for share in reversed(shares)]
        self.lengths = [phase.length for phase in phases]
        self.firsts = [0, *accumulate(phase.n_samples for phase in phases[:-1])]  # the last phase never ends
        # At each phase's start: the samples and the slots that each source has given.
        self.drawn = np.array([list(self._drawn(first)) for first in self.firsts])
        used = np.diff(self.drawn, axis=0) * np.array(self.lengths)[:-1, None]
        self.slots = np.cumsum(np.vstack([self.drawn[0], used]), axis=0)

    def _drawn(self, n_samples: int) -> Iterator[int]:
        """Each source's count among the first samples: its share, rounded half up, of what the earlier ones left."""
        for numerator, denominator in self.shares:
            yield (count := (2 * n_samples * numerator + denominator) // (2 * denominator))
            n_samples -= count

    def __getitem__(self, n: int) -> Sample:
        counts = enumerate(zip(self._drawn(int(n)), self._drawn(int(n) + 1), strict=True))
        source, drawn = next((source, before) for source, (before, after) in counts if after > before)
        phase = bisect_right(self.firsts, n) - 1
        slot = self.slots[phase, source] + (drawn - self.drawn[phase, source]) * self.lengths[phase]
        return self.sources[source].sample(int(slot), self.lengths[phase])
