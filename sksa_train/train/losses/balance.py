"""The experts' load-balancing loss."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext, LayerState
from sksa_train.train.losses.loss import Forward, Loss, Onset

if TYPE_CHECKING:
    from sksa_train.recipe.schema import Stage


class Balance(Loss):
    """Per real text row it is E Σ_e f_e p_e, where f_e is expert e's share of all choices in the row's sample."""

    name, shown_as = "balance", "balance {:.3f}"

    def lacks(self, config: ModelConfig) -> str | None:
        return None if config.expert_layers else "a layer with experts; add one to model.moe"

    def is_watched(self, config: ModelConfig) -> bool:
        return bool(config.expert_layers)

    def onset(self, spec: "Stage", config: ModelConfig) -> Onset:
        is_even = config.moe.top_k == config.moe.experts
        return Onset(math.inf, "every token goes to every expert", "a smaller moe.top_k") if is_even else Onset(0)

    def prepare(self, context: ForwardContext, forward: Forward) -> dict[str, Any]:
        view, starts = context.view, forward.pack.sample_starts
        sample = np.searchsorted(starts, view.segments.document[view.segment], side="right") - 1
        # [samples, text rows] is 1 where a row is a real token of that sample.
        samples = view.tensor((sample == np.arange(len(starts))[:, None]) & view.is_real, torch.float32)
        for state in forward.states:
            state.for_losses["samples"] = samples
        return {}

    def after_routing(self, probabilities: Tensor, context: ForwardContext, state: LayerState) -> Tensor:
        assert state.experts is not None
        text, kept = probabilities[: context.view.n_text], state.for_losses
        if "shares" not in kept:
            counts = kept["samples"] @ torch.zeros_like(text).scatter_(1, state.experts[: len(text)], 1)
            counts = context.view.sum_over_shards(counts)
            kept["shares"] = counts / counts.sum(1, keepdim=True).clamp(min=1)
        return (kept["shares"] * (kept["samples"] @ text)).sum() * text.shape[1]
