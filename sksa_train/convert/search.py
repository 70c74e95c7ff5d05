"""The cheapest budget that loses little enough."""

from bisect import bisect
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from sksa_train.evaluate.scoring import Scorer
from sksa_train.evaluate.variants import with_budget
from sksa_train.hf.load import build_model
from sksa_train.hf.sources import Source
from sksa_train.parallel.rank_zero import say


class Loss(NamedTuple):
    """Perplexity over dense attention's, in percent."""

    mean: float
    spread: float  # the standard deviation between samples

    @classmethod
    def of(cls, sparse: np.ndarray, dense: np.ndarray) -> "Loss":
        """From each sample's mean cross-entropy."""
        percent = 100 * np.expm1(sparse - dense)
        return cls(float(percent.mean()), float(percent.std(ddof=1)))

    def is_within(self, most: float) -> bool:
        """With the spread as a margin, since new documents will differ from these."""
        return self.mean + self.spread <= most

    def __str__(self) -> str:
        return f"{self.mean:+.2f}%, with a spread of {self.spread:.2f}"


def cheapest(budgets: Sequence[int], loss_at: Callable[[int], Loss], most: float) -> tuple[int, Loss]:
    """By bisection, as a larger budget loses less. If none is good enough, the best of those tried."""
    tried: dict[int, Loss] = {}

    def suffices(budget: int) -> bool:
        return tried.setdefault(budget, loss_at(budget)).is_within(most)

    place = bisect(budgets, False, key=suffices)
    budget = budgets[place] if place < len(budgets) else min(tried, key=lambda x: sum(tried[x]))
    return budget, tried[budget]


def losses_on(
    source: Source, samples: Sequence[np.ndarray], dtype: torch.dtype, device: torch.device
) -> Callable[[int], Loss]:
    """Every rank calls the result, and gets the same answer."""

    @cache
    def cross_entropies(budget: int | None) -> np.ndarray:
        config = source.config if budget is None else with_budget(source.config, budget)
        scorer = Scorer(build_model(source, dtype, device, config), budget is not None, device, dist.group.WORLD)
        return np.array([scorer.score(sample, watch_routes=False).losses.mean() for sample in samples])

    def loss_at(budget: int) -> Loss:
        loss = Loss.of(cross_entropies(budget), cross_entropies(None))
        say(f"  budget {budget:,}: {loss}")
        return loss

    return loss_at
