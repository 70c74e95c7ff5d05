"""What a name in `data.train` stands for: one corpus, or a mixture list of them."""

import os
from collections.abc import Iterable
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from sksa_train.data.corpus import Corpus, as_prefix, is_corpus
from sksa_train.data.inputs import is_records
from sksa_train.data.mixture_list import read_mixture_list
from sksa_train.errors import UserError


class Dataset:
    def __init__(self, name: str) -> None:
        path = as_prefix(name)
        self.is_list = not is_corpus(path) and os.path.isfile(path)  # noqa: PTH113
        if not is_corpus(path) and os.path.isdir(path):  # noqa: PTH112
            inside = next((str(file.with_suffix("")) for file in sorted(Path(path).glob("*.bin"))), None)
            fix = f"name a corpus in it, such as {inside}" if inside else "run `sksa-train prepare` on it first"
            raise UserError(f"{path} is a folder; {fix}")
        weights: dict[str, Fraction] = {}
        for prefix, weight in _read_list(Path(path)) if self.is_list else [(path, 1.0)]:
            # Listed twice is still one corpus, so that an epoch has each document once.
            weights[as_prefix(prefix)] = weights.get(as_prefix(prefix), 0) + Fraction(weight)
        total = sum(weights.values())
        try:
            self.shares = {Corpus(prefix): weight / total for prefix, weight in weights.items()}
        except UserError as error:
            raise UserError(f"{path}: {error}" if self.is_list else str(error)) from None

    @cached_property
    def fingerprint(self) -> str:
        if len(self.shares) == 1:
            return next(iter(self.shares)).fingerprint
        parts = [f"{corpus.fingerprint} {share}" for corpus, share in self.shares.items()]
        return f"{len(parts)} corpora #{xxhash.xxh3_64_hexdigest(' '.join(parts).encode())}"

    def check(self, vocab_size: int, seq_len: int = 1, tokenizer: Any = None) -> None:
        """Refuses data that this model cannot train on."""
        for corpus in self.shares:
            corpus.check(vocab_size, tokenizer)
            if corpus.n_tokens < seq_len:
                raise UserError(
                    f"{corpus.prefix} has {corpus.n_tokens} tokens, fewer than one sample of {seq_len}; "
                    "add text, or lower seq_len"
                )


def _read_list(path: Path) -> list[tuple[str, float]]:
    try:
        return read_mixture_list(path)
    except UserError:
        if not is_records(path):
            raise
    raise UserError(f"{path} is text, not tokens; run `sksa-train prepare` on it first, and name its --output")


def blend(datasets: Iterable[tuple[Dataset, float]]) -> dict[Corpus, Fraction]:
    """Every corpus of these weighted datasets, with its share of the samples."""
    weights = {corpus: Fraction(weight) * share for data, weight in datasets for corpus, share in data.shares.items()}
    total = sum(weights.values())
    return {corpus: weight / total for corpus, weight in weights.items()}
