"""Packed samples. Sample n is a function of the seed and n alone, so any layout reads the same.

`rows` lays an epoch of a corpus out in slots, `order` says which of them each of its samples has, and a mixture
says which corpus each sample comes from.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sksa_train.data.corpus import Corpus
from sksa_train.data.examples import Examples
from sksa_train.data.order import Sweep
from sksa_train.data.rows import Documents, Windows

NO_TARGET = -100


class Sample(NamedTuple):
    """Where a sample's pieces of documents are. Nothing is read until `read`."""

    corpus: Corpus
    starts: np.ndarray  # in the corpus's tokens
    sizes: np.ndarray
    ends_document: np.ndarray
    masked: bool  # pieces are hidden from each other
    bos_id: int | None

    @property
    def lengths(self) -> np.ndarray:
        """Of the documents that attention sees."""
        return self.sizes if self.masked else self.sizes.sum(keepdims=True)

    @property
    def n_targets(self) -> int:
        if self.corpus.mask_file is None:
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
        tokens, following = self.corpus.tokens.take([places, places + 1], mode="clip")
        has_target = self._has_target(places)
        self.corpus.check_ids(np.r_[tokens, following[has_target]], vocab_size)
        tokens = tokens.astype(np.int64)
        if self.bos_id is not None:
            # Where a document was cut, the token that it replaces is still a target, at the end of the piece before.
            tokens[np.cumsum(self.sizes) - self.sizes] = self.bos_id
        return tokens, np.where(has_target, following.astype(np.int64), NO_TARGET)


class Phase(NamedTuple):
    n_samples: int
    length: int  # slots per sample, a multiple of the alignment
    alignment: int = 1  # documents are padded to a multiple of it


class Mixture:
    """Weighted corpora, interleaved evenly. A phase goes on where the last left each corpus, and the last never ends.

    `tokenizer_bos` starts each piece of a document. If it is None, each corpus's own record counts.
    """

    def __init__(
        self,
        corpora: Sequence[Corpus],
        weights: Sequence[float | Fraction],
        phases: Sequence[Phase],
        seed: int,
        masked: bool = True,
        tokenizer_bos: int | None = None,
    ) -> None:
        self.corpora, self.phases, self.seed, self.masked = corpora, phases, seed, masked
        self.bos_ids = [_bos_id(corpus, tokenizer_bos) for corpus in corpora]
        backwards = [Fraction(weight) for weight in reversed(weights)]
        shares = [weight / left for weight, left in zip(backwards, accumulate(backwards), strict=True)]
        self.shares = [share.as_integer_ratio() for share in reversed(shares)]
        self.firsts = [0, *accumulate(phase.n_samples for phase in phases[:-1])]
        self.drawn = [list(self._drawn(first)) for first in self.firsts]  # from each source, at each phase's start
        self._row, self._sweep = cache(self._new_row), cache(self._find_sweep)

    def _drawn(self, n_samples: int) -> Iterator[int]:
        """Each source's count among the first samples: its share, rounded half up, of what the earlier ones left."""
        for numerator, denominator in self.shares:
            yield (count := (2 * n_samples * numerator + denominator) // (2 * denominator))
            n_samples -= count

    def __getitem__(self, n: int) -> Sample:
        counts = enumerate(zip(self._drawn(int(n)), self._drawn(int(n) + 1), strict=True))
        source, drawn = next((source, before) for source, (before, after) in counts if after > before)
        phase = bisect_right(self.firsts, n) - 1
        (sweep, first), corpus = self._sweep(source, phase), self.corpora[source]
        starts, sizes, ends = map(np.concatenate, zip(*sweep.pieces(drawn - first), strict=True))
        return Sample(corpus, starts, sizes, ends, self.masked, self.bos_ids[source])

    def _new_row(self, source: int, length: int, alignment: int) -> Documents | Examples | Windows:
        corpus, seed = self.corpora[source], (self.seed, source)
        if corpus.has_examples:
            return Examples(corpus, seed, length, alignment)
        return Windows(corpus, seed, length) if corpus.flat else Documents(corpus, seed, alignment)

    def _find_sweep(self, source: int, phase: int) -> tuple[Sweep, int]:
        """How the phase reads this source, and how many samples the source had given when that began."""
        (_, length, alignment), drawn = self.phases[phase], self.drawn[phase][source]
        # Phases get one row unless they differ in something that it depends on.
        corpus = self.corpora[source]
        is_padded = self.masked and not corpus.flat
        row = self._row(source, length * (corpus.flat or corpus.has_examples), alignment if is_padded else 1)
        if not drawn:
            return Sweep(row, length), 0
        before, first = self._sweep(source, max(p for p in range(phase) if self.drawn[p][source] < drawn))
        if (before.row, before.length) == (row, length):
            return before, first
        return before.followed_by(drawn - first, row, length), drawn


def _bos_id(corpus: Corpus, tokenizer_bos: int | None) -> int | None:
    if corpus.has_examples:
        return None  # Each starts as its template has it.
    if tokenizer_bos is None:
        return corpus.manifest.bos_id if corpus.manifest else None
    # A flat file that was written without BOS may have windows that start with a marker of its own.
    return None if corpus.flat and corpus.tokens[0] != tokenizer_bos else tokenizer_bos
