"""The ways of running a model that an evaluation compares."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from sksa_train.errors import UserError
from sksa_train.hf.sources import Source
from sksa_train.model.config import ModelConfig
from sksa_train.model.sections import ConfigError

_WINDOW_SINKS = 4  # a window without sinks collapses, and would flatter any indexer


class Variant(NamedTuple):
    kind: str  # baseline, dense, sparse or window; `model` if there is no indexer to vary
    source: Source
    config: ModelConfig
    budget: int | None = None  # set in a sweep

    @property
    def name(self) -> str:
        return self.kind if self.budget is None else f"{self.kind}@{self.budget}"

    @property
    def uses_routes(self) -> bool:
        return self.config.sparse if self.kind == "baseline" else self.kind != "dense"

    @property
    def keys_visible(self) -> int | None:
        """To a query of an indexed layer: its budget and its window."""
        sizes = [indexer.budget + indexer.local_window for indexer in self.config.indexers.values()]
        return max(sizes) if sizes and self.uses_routes else None


def variants_of(source: Source, baseline: Source | None, budgets: Sequence[int]) -> list[Variant]:
    """The first is what the others are measured against."""
    config = source.config
    variants = [Variant("baseline", baseline, baseline.config)] if baseline else []
    if baseline and baseline.config.vocab_size != config.vocab_size:
        raise UserError(f"--baseline has {baseline.config.vocab_size} tokens, and the model {config.vocab_size}")
    if not config.indexers and not budgets:
        return [*variants, Variant("model", source, config)]
    variants.append(Variant("dense", source, config))
    for budget in (None, *sorted(set(budgets))):
        sparse = config if budget is None else with_budget(config, budget)
        window = _with_indexers(sparse, _as_window)
        variants += [Variant("sparse", source, sparse, budget), Variant("window", source, window, budget)]
    return variants


def with_budget(config: ModelConfig, budget: int) -> ModelConfig:
    """Indexers rank all blocks, so they serve any budget without more training."""
    if not config.indexers:
        raise UserError("--budget needs a model with S-KSA or DSA layers")
    try:
        return _with_indexers(config, lambda _: {"budget": budget})
    except ConfigError as error:
        raise UserError(f"--budget {budget}: {error}") from None


def _with_indexers(config: ModelConfig, changes: Callable[[Any], dict[str, int]]) -> ModelConfig:
    used = {kind: getattr(config, kind) for kind in ("sksa", "dsa") if kind in config.kinds}
    return replace(config, **{kind: replace(indexer, **changes(indexer)) for kind, indexer in used.items()})


def _as_window(indexer: Any) -> dict[str, int]:
    """Only the sinks are selected, and the rest of the budget goes to the window."""
    sinks = min(indexer.budget, max(indexer.sink_tokens, math.lcm(_WINDOW_SINKS, indexer.block_size)))
    return {"budget": sinks, "sink_tokens": sinks, "local_window": indexer.local_window + indexer.budget - sinks}
