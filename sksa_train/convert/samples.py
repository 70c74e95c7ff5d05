"""From the user's text to three corpora whose documents all have the conversion's length.

One trains the indexers, one chooses the budget, and one is for the report. No token is in two of them.
"""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import Progress
from xxhash import xxh3_128_digest

from sksa_train.convert.request import Request
from sksa_train.data.builtin import BUILTIN, prepare_builtin
from sksa_train.data.contents import verify
from sksa_train.data.corpus import Corpus, is_corpus, write_batches
from sksa_train.data.dataset import Dataset, blend
from sksa_train.data.hub_datasets import Part
from sksa_train.data.inputs import find_inputs
from sksa_train.data.mixture_list import is_mixture_list
from sksa_train.data.prepare import prepare_corpus, try_each_kind
from sksa_train.data.tokenizer import Encoder
from sksa_train.errors import UserError
from sksa_train.evaluate.texts import longest_length, n_stretches, stretch_starts, total_stretches
from sksa_train.parallel.rank_zero import say

TRAIN, CHOICE, HELD_OUT = "train", "choice", "held_out"
SHORTEST, LONGEST = 64, 131072  # A length can be asked for from the first on, and is derived up to the second.
_SHORTEST_DERIVED, _LENGTH_UNIT = 256, 64
_FEWEST = 8  # stretches: two for each held-out corpus, and four to train on
_PLENTY = 64  # stretches
_HELD_OUT_ONE_IN = 6
Shares = Mapping[Corpus, Fraction]


class Wanted(NamedTuple):
    """How many stretches can be used."""

    train: int
    held_out: int  # in each of the two corpora


def read_inputs(request: Request, tokenizer: Any, vocab_size: int, scratch: Path) -> Shares:
    """Each `--data` has the same share. Text is tokenised into `scratch`."""
    texts = {
        name: find_inputs([Path(name)], request.include, part=Part(request.split, request.subset))
        for name in request.data
        if name not in BUILTIN and not is_corpus(name) and not is_mixture_list(name)
    }
    for files in texts.values():
        try_each_kind(files, request.text_key)
    datasets, console = [], Console(stderr=True)
    for index, name in enumerate(dict.fromkeys(request.data)):
        prefix = scratch / str(index)
        if name in BUILTIN:
            prepare_builtin(name, tokenizer, prefix)
        elif name in texts:
            with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
                task = bar.add_task("tokenising", total=sum(file.size for file in texts[name]))
                advance = partial(bar.advance, task)
                if note := prepare_corpus(texts[name], request.text_key, tokenizer, prefix, advance).note:
                    say(f"note: {name}: {note}")
        data = Dataset(str(prefix) if name in BUILTIN or name in texts else name)
        data.check(vocab_size, tokenizer=tokenizer)
        for corpus in data.shares:
            verify(corpus, vocab_size)
        datasets.append((data, 1.0))
    return blend(datasets)


def choose_length(corpora: Shares, asked: int | None, model_length: int) -> int:
    """Unless one is asked for, the longest that the model allows and that the text has enough stretches of."""
    possible = longest_length(corpora, _FEWEST, asked or min(model_length, LONGEST))
    found = total_stretches(corpora, possible) if possible else 0
    # A few documents that are a little longer than the rest must not rule the rest out.
    if not asked and found < _PLENTY and (usual := longest_length(corpora, 4 * found, possible)) >= 0.75 * possible:
        possible = max(usual, min(possible, _SHORTEST_DERIVED))
    length = asked or possible // _LENGTH_UNIT * _LENGTH_UNIT
    if possible < (needed := asked or min(_SHORTEST_DERIVED, model_length // _LENGTH_UNIT * _LENGTH_UNIT)):
        found, longest = total_stretches(corpora, needed), max(x.longest for x in corpora)
        lower = f", or lower --seq-len to {possible // 8 * 8} or less" if asked and possible >= SHORTEST else ""
        raise UserError(
            f"the text is too little or too short: a conversion needs {_FEWEST} stretches of {needed:,} tokens, each "
            f"within one document, and it has {found} (its longest document has {longest:,} tokens). "
            f"Give more long documents{lower}"
        )
    return length


def write_samples(
    corpora: Shares, length: int, wanted: Wanted, tokenizer: Any, vocab_size: int, folder: Path
) -> Wanted:
    """Returns how many stretches there were to write."""
    counts = _deal(corpora, length, wanted.train + 2 * wanted.held_out)
    found = [(x, start) for x, n in counts.items() if n for start in stretch_starts(x, length, n)]
    # Inputs may overlap, and a copy of a held-out stretch must not be trained on.
    places = list({xxh3_128_digest(x.tokens[at : at + length].astype(np.int64)): (x, at) for x, at in found}.values())
    if len(places) <= 4:
        raise UserError(
            f"the text repeats itself: only {len(places)} of its stretches differ. Give more long documents"
        )
    held_out = int(np.clip(len(places) // _HELD_OUT_ONE_IN, 2, wanted.held_out))
    # The held-out stretches are spread evenly over all the inputs, and go to the two corpora in turn.
    apart = (2 * np.arange(2 * held_out) + 1) * len(places) // (4 * held_out)
    parts = {CHOICE: apart[::2], HELD_OUT: apart[1::2], TRAIN: np.delete(np.arange(len(places)), apart)}
    opening = Encoder(tokenizer).opening

    def documents(indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for corpus, start in (places[index] for index in indices):
            yield np.r_[opening, corpus.tokens[start + len(opening) : start + length]], np.array([length])

    for name, indices in parts.items():
        write_batches(folder / name, documents(indices), vocab_size, tokenizer)
    return Wanted(len(parts[TRAIN]), held_out)


def _deal(corpora: Shares, length: int, total: int) -> dict[Corpus, int]:
    """By their shares. What a small corpus cannot give, the larger ones make up."""
    available, counts = {x: n_stretches(x, length) for x in corpora}, {}
    weight = sum(corpora.values())
    for corpus in sorted(corpora, key=lambda x: available[x] / corpora[x]):
        counts[corpus] = min(available[corpus], round(total * corpora[corpus] / weight))
        total, weight = total - counts[corpus], weight - corpora[corpus]
    return {corpus: counts[corpus] for corpus in corpora}
