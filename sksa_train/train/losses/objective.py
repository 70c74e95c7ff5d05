"""A stage's losses on one micro-batch.

Each is a sum over this rank's rows divided by the whole step's count, then a mean over layers. So
they add up, over micro-batches and ranks, to the same value in every layout.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from sksa_train.model.context import ForwardContext, LayerState, Losses
from sksa_train.model.decoder import CausalLM
from sksa_train.model.sequence.view import View
from sksa_train.ops.lm_loss import IGNORE
from sksa_train.train.losses.loss import DensePass, Forward, HeadLoss, Loss
from sksa_train.train.losses.registry import CROSS_ENTROPY, LOSSES, weighted_losses

if TYPE_CHECKING:  # They would import pydantic.
    from sksa_train.recipe.schema import LossWeights
    from sksa_train.train.batches import Counts, Pack

# Detached shares of the step's values: "lm_loss" and the like, "routes/LAYER" for `RouteQuality`,
# "ties/LAYER" for `Ties` and "experts/LAYER" for each expert's rows.
Measures = dict[str, Tensor]


class Request(NamedTuple):
    context: ForwardContext
    weights: "LossWeights"
    counts: "Counts"
    measure: bool  # whether to take the losses that are watched, even if they train nothing


class Objective(nn.Module):
    def __init__(self, lm: CausalLM) -> None:
        super().__init__()
        self.lm = lm

    def forward(self, pack: "Pack", request: Request, measures: Measures) -> Tensor:
        """Returns the weighted loss, and adds its parts to `measures`."""
        context, decoder = request.context, self.lm.model
        watched = (loss for loss in LOSSES if request.measure and loss.is_watched(self.lm.config))
        weights = dict.fromkeys(watched, 0.0) | weighted_losses(request.weights)
        in_layers = tuple(loss for loss in weights if not isinstance(loss, HeadLoss))

        tokens = context.view.pick(pack.tokens, 0)
        teacher = self._dense_pass(tokens, context) if any(loss.needs_teacher for loss in weights) else None
        forward = Forward(pack, decoder.new_states(), teacher)
        for loss in weights:
            context = replace(context, **loss.prepare(context, forward))
        hidden, layer_sums = decoder(tokens, replace(context, layer_losses=in_layers), forward.states)

        parts = _means_over_layers(in_layers, layer_sums, request.counts)
        terms = [weights[loss] * value for loss, value in parts.items() if weights[loss]]
        if on_logits := {loss: weight for loss, weight in weights.items() if isinstance(loss, HeadLoss)}:
            weighted, values = self._head_losses(hidden, on_logits, request, forward)
            terms.append(weighted)
            parts |= values

        found: dict[str, Tensor | None] = {f"{loss.name}_loss": value for loss, value in parts.items()}
        for kind, field in (("routes", "route_quality"), ("ties", "ties")):
            found |= {f"{kind}/{layer}": getattr(state, field) for layer, state in enumerate(forward.states)}
        for layer in self.lm.config.expert_layers:
            found[f"experts/{layer}"] = _expert_load(forward.states[layer], context.view, self.lm.config.moe.experts)
        for name, value in found.items():
            if value is not None:
                measures[name] = measures.get(name, 0) + value.detach()
        return torch.stack(terms).sum() if terms else hidden.new_zeros(())

    @torch.no_grad()
    def _dense_pass(self, tokens: Tensor, context: ForwardContext) -> DensePass:
        states = self.lm.model.new_states()
        return DensePass(self.lm.model(tokens, replace(context, as_dense_model=True), states)[0], states)

    def _head_losses(
        self, hidden: Tensor, weights: Mapping[HeadLoss, float], request: Request, forward: Forward
    ) -> tuple[Tensor, dict[Loss, Tensor]]:
        """Their weighted sum, and each by itself. The cross-entropy comes with any other at no cost."""
        weights, n_targets = {CROSS_ENTROPY: 0.0, **weights}, max(1, request.counts.targets)
        options = {key: x for loss, weight in weights.items() for key, x in loss.head_options(weight, forward).items()}
        with torch.set_grad_enabled(any(weights.values()) and torch.is_grad_enabled()):
            result = self.lm.lm_head(hidden, request.context.view.pick(forward.pack.labels, IGNORE), **options)
        return result.weighted / n_targets, {loss: loss.total(result) / n_targets for loss in weights}


def _expert_load(state: LayerState, view: View, n_experts: int) -> Tensor:
    """int64 [experts]: how many of this rank's real text rows chose each."""
    assert state.experts is not None
    chosen, is_real = (
        state.experts[: view.n_text],
        view.cached("is real", lambda: view.tensor(view.is_real, torch.int64)),
    )
    return chosen.new_zeros(n_experts).index_add_(0, chosen.flatten(), is_real.repeat_interleave(chosen.shape[1]))


def _means_over_layers(losses: Iterable[Loss], layer_sums: list[Losses], counts: "Counts") -> dict[Loss, Tensor]:
    means = {}
    for loss in losses:
        sums = {layer: by_name[loss.name] for layer, by_name in enumerate(layer_sums) if loss.name in by_name}
        if sums:
            means[loss] = torch.stack(
                [x / max(1, loss.counted_rows(counts, layer)) for layer, x in sums.items()]
            ).mean()
    return means
