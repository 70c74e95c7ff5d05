"""Numbers hidden in a text, and questions for them at its end. One pass over the text answers them all."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sksa_train.data.tokenizer import Encoder
from sksa_train.errors import UserError

TASKS = ("single_key", "multi_key")
_NAMES = ("apple", "river", "tiger", "window", "garden", "silver", "doctor", "winter", "castle", "pencil", "ocean")
_SUBJECTS = (
    *("pass key", "postal code", "serial number", "price", "height"),
    *("population", "record score", "mileage", "weight", "phone extension"),
)
_LEAST_ALIKE = 4  # lines with one subject in a `multi_key` text
_SHARE_OF_TEXT = 8  # Lines and questions take at most one part in so many, unless there is only one question.


class Quiz(NamedTuple):
    tokens: np.ndarray  # the text, then each question with its answer
    answers: np.ndarray  # [questions, 2]: where each answer starts and stops


def _encoded(encoder: Encoder, *texts: str) -> list[np.ndarray]:
    return [encoder([text])[0][len(encoder.opening) : -1] for text in texts]


def _line_length(encoder: Encoder) -> int:
    """About how many tokens hide one number."""
    return len(_encoded(encoder, f"\nThe {_SUBJECTS[0]} of the {_NAMES[0]} is 10000.\n")[0])


def fits(encoder: Encoder, length: int) -> bool:
    """Whether a text of this length has room for every task, and as much again."""
    return length >= 2 * (_LEAST_ALIKE + 1) * _line_length(encoder)


def quizzes(encoder: Encoder, text: np.ndarray, depths: Sequence[float], task: str, seed: list[int]) -> list[Quiz]:
    """Together they ask once for each depth, in order. A long text takes many questions, and so fewer passes."""
    at_once = np.clip(len(text) // _SHARE_OF_TEXT // (2 * _line_length(encoder)), 1, len(_SUBJECTS))
    parts = np.array_split(depths, -(-len(depths) // at_once))
    return [hide_numbers(encoder, text, part.tolist(), task, [*seed, index]) for index, part in enumerate(parts)]


def hide_numbers(encoder: Encoder, text: np.ndarray, depths: Sequence[float], task: str, seed: list[int]) -> Quiz:
    """As long as `text`. The numbers that are asked for lie at these depths, and any others anywhere."""
    rng, n_asked = np.random.default_rng(seed), len(depths)
    subjects = _SUBJECTS[:n_asked] if task == "single_key" else _SUBJECTS[:1] * max(_LEAST_ALIKE, n_asked)
    names, numbers = (rng.choice(x, len(subjects), replace=False) for x in (_NAMES, 90000))

    # A question repeats its line token for token, wherever the tokenizer would put a boundary.
    leads = _encoded(encoder, *(f"\nThe {x} of the {name} is" for x, name in zip(subjects, names, strict=True)))
    answers, (end,) = _encoded(encoder, *(f" {10000 + number}" for number in numbers)), _encoded(encoder, ".\n")
    lines = [np.concatenate([*parts, end]) for parts in zip(leads, answers, strict=True)]
    order = rng.permutation(n_asked)  # so that no answer is simply the number after the last one
    questions = np.concatenate([lines[index] for index in order])[: -len(end)]
    if (room := len(text) - (taken := sum(map(len, lines)) + len(questions))) < 1:
        raise UserError(f"retrieval needs more than {taken} tokens, not {len(text)}; raise it or use --no-retrieval")

    places = np.r_[np.round(np.multiply(depths, room)), rng.integers(room + 1, size=len(lines) - n_asked)]
    hidden = np.insert(text[:room], places.astype(int).clip(min=1).repeat([*map(len, lines)]), np.concatenate(lines))
    stops = (len(hidden) + np.cumsum([len(lines[index]) for index in order]) - len(end))[order.argsort()]
    return Quiz(np.append(hidden, questions), np.stack([stops - [*map(len, answers[:n_asked])], stops], 1))
