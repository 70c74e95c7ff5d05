"""How long documents are. An indexer learns to choose only from queries that have more keys than its budget."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from sksa_train.data.corpus import Corpus

_QUANTILES = (0.1, 0.5, 0.9)


class Lengths(NamedTuple):
    """Document lengths, ascending, and the share of tokens in the documents of each."""

    lengths: np.ndarray
    shares: np.ndarray

    @classmethod
    def from_counts(cls, counts: Mapping[int, float]) -> "Lengths":
        """From the number of documents of each length."""
        lengths = np.array(sorted(length for length in counts if length))
        tokens = lengths * np.array([counts[length] for length in lengths.tolist()], float)
        return cls(lengths, tokens / tokens.sum())

    @classmethod
    def of(cls, corpora: Mapping[Corpus, Fraction] | Mapping[Corpus, float]) -> "Lengths":
        """Of weighted corpora, as `dataset.blend` gives them. A flat file counts as one document."""
        counts: dict[int, float] = {}
        for corpus, weight in corpora.items():
            for length, count in corpus.length_counts.items():
                counts[length] = counts.get(length, 0) + count * float(weight) / corpus.n_tokens
        return cls.from_counts(counts)

    def quantile(self, share: float) -> int:
        """The least length such that this share of tokens is in documents no longer than it."""
        return int(self.lengths[np.searchsorted(np.cumsum(self.shares)[:-1], share)])

    def share_over(self, budget: int, seq_len: int | None = None, masked: bool = True) -> float:
        """Of queries that have more than `budget` keys, in whole documents or in samples of `seq_len`.

        Such a query is `budget` tokens into its document and as far into its sample; shuffling makes
        the two independent.
        """
        in_document = float(self.shares @ np.maximum(0, 1 - budget / self.lengths)) if masked else 1.0
        return in_document * (max(0.0, 1 - budget / seq_len) if seq_len else 1.0)

    def describe(self, budgets: Iterable[int] = (), seq_len: int | None = None, masked: bool = True) -> str:
        spread = ", ".join(f"{share:.0%} up to {self.quantile(share):,}" for share in _QUANTILES)
        lines = [f"document lengths, weighted by tokens: {spread}, longest {self.lengths[-1]:,}"]
        where = f" at seq_len {seq_len:,}" if seq_len else ""
        for budget in budgets:
            lines.append(
                f"queries with more than {budget:,} keys{where}: {self.share_over(budget, seq_len, masked):.1%}"
            )
        return "\n".join(lines)
