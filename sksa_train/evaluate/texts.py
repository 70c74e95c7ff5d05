"""Stretches of long documents."""

from bisect import bisect
from collections.abc import Collection, Sequence

import numpy as np

from sksa_train.data.corpus import Corpus
from sksa_train.errors import UserError


def longest_length(corpora: Collection[Corpus], count: int, limit: int) -> int:
    """The greatest length up to `limit` of which they have `count` stretches between them."""
    return bisect(range(1, limit + 1), False, key=lambda length: total_stretches(corpora, length) < count)


def total_stretches(corpora: Collection[Corpus], length: int) -> int:
    return sum(n_stretches(corpus, length) for corpus in corpora)


def n_stretches(corpus: Corpus, length: int) -> int:
    return sum(size // length * count for size, count in corpus.length_counts.items())


def stretch_starts(corpus: Corpus, length: int, count: int) -> list[int]:
    """Of up to `count` stretches, spread evenly over the corpus. None overlaps another or leaves its document."""
    if not (total := n_stretches(corpus, length)):
        raise UserError(
            f"the longest document of {corpus.prefix} has {corpus.longest} tokens, fewer than {length}; "
            "use longer documents or a shorter length"
        )
    count = min(count, total)
    chosen = (2 * np.arange(count) + 1) * total // (2 * count)
    starts: list[int] = []
    for documents, lengths in corpus.length_blocks():
        firsts = np.r_[0, np.cumsum(lengths // length)]
        here, chosen = chosen[chosen < firsts[-1]], chosen[chosen >= firsts[-1]] - firsts[-1]
        within = np.searchsorted(firsts, here, "right") - 1
        starts += (corpus.extents(documents[within])[0] + (here - firsts[within]) * length).tolist()
    return starts


def stretches(corpus: Corpus, length: int, count: int, vocab_size: int, opening: Sequence[int]) -> list[np.ndarray]:
    """Each starts with `opening`: a model that was trained with a BOS token does badly without it."""
    found = [corpus.tokens[start : start + length].astype(np.int64) for start in stretch_starts(corpus, length, count)]
    for tokens in found:
        corpus.check_ids(tokens, vocab_size)
        tokens[: len(opening)] = opening
    return found


def targets(corpus: Corpus, length: int, count: int) -> np.ndarray:
    """[stretches, length - 1]: whether the prediction from each position counts, by the corpus's loss mask."""
    starts, mask = stretch_starts(corpus, length, count), corpus.loss_mask
    if mask is None:
        return np.ones((len(starts), length - 1), bool)
    counted = np.stack([mask[start + 1 : start + length] != 0 for start in starts])
    if not counted.any():
        raise UserError(f"the loss mask of {corpus.prefix} leaves no target in its samples; raise --samples")
    return counted
