"""Stretches of long documents, and the same with numbers hidden in them."""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sksa_train.data.corpus import Corpus
from sksa_train.data.tokenizer import Encoder
from sksa_train.errors import UserError

NEEDLES = {"single_key": 1, "multi_key": 4}
_NAMES = ("apple", "river", "tiger", "window", "garden", "silver", "doctor", "winter", "castle", "pencil", "ocean")


def longest_length(corpus: Corpus, count: int, limit: int) -> int:
    """The greatest length up to `limit` of which the corpus has `count` stretches."""
    return bisect(range(1, limit + 1), False, key=lambda length: _n_stretches(corpus, length) < count)


def _n_stretches(corpus: Corpus, length: int) -> int:
    return sum(size // length * count for size, count in corpus.length_counts.items())


def _starts(corpus: Corpus, length: int, count: int) -> list[int]:
    """Of up to `count` stretches, spread evenly over the corpus. None overlaps another or leaves its document."""
    if not (total := _n_stretches(corpus, length)):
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
    found = [corpus.tokens[start : start + length].astype(np.int64) for start in _starts(corpus, length, count)]
    for tokens in found:
        corpus.check_ids(tokens, vocab_size)
        tokens[: len(opening)] = opening
    return found


def targets(corpus: Corpus, length: int, count: int) -> np.ndarray:
    """[stretches, length - 1]: whether the prediction from each position counts, by the corpus's loss mask."""
    starts, mask = _starts(corpus, length, count), corpus.loss_mask
    if mask is None:
        return np.ones((len(starts), length - 1), bool)
    counted = np.stack([mask[start + 1 : start + length] != 0 for start in starts])
    if not counted.any():
        raise UserError(f"the loss mask of {corpus.prefix} leaves no target in its samples; raise --samples")
    return counted


class Question(NamedTuple):
    prompt: np.ndarray
    answer: np.ndarray


def hide_numbers(encoder: Encoder, text: np.ndarray, depth: float, n_needles: int, seed: list[int]) -> Question:
    """Prompt and answer are as long as `text`. The number asked for is at `depth`, the others anywhere."""
    rng = np.random.default_rng(seed)
    names, numbers = rng.choice(_NAMES, n_needles, replace=False), rng.choice(90000, n_needles, replace=False) + 10000

    def encoded(*texts: str) -> list[np.ndarray]:
        return [encoder([text])[0][len(encoder.opening) : -1] for text in texts]

    # The question repeats its needle token for token, wherever the tokenizer would put a boundary.
    leads = encoded(*(f"\nThe pass key of the {name} is" for name in names))
    answers = encoded(*(f" {number}" for number in numbers))
    needles = [np.concatenate([*parts, *encoded(".\n")]) for parts in zip(leads, answers, strict=True)]
    taken = sum(map(len, (*needles, leads[0], answers[0])))
    if (room := len(text) - taken) < 1:
        raise UserError(f"retrieval needs more than {taken} tokens, not {len(text)}; raise it or use --no-retrieval")
    places = np.r_[round(depth * room), rng.integers(room + 1, size=n_needles - 1)].clip(min=1)
    prompt = np.insert(text[:room], places.repeat([len(needle) for needle in needles]), np.concatenate(needles))
    return Question(np.append(prompt, leads[0]), answers[0])
