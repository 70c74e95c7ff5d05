"""A stage's losses on one micro-batch.

Each is a sum over this rank's rows divided by the whole step's count, then a mean over layers. So
they add up, over micro-batches and ranks, to the same value in every layout.
"""

from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sksa_train.model.context import Pass
from sksa_train.model.decoder import CausalLM
from sksa_train.model.sequence.view import View
from sksa_train.ops.lm_loss import IGNORE

if TYPE_CHECKING:  # they would import pydantic
    from sksa_train.recipe.schema import LossWeights
    from sksa_train.train.batches import Counts, Pack

# Detached shares of the step's values: "lm_loss" and the like, "routes/LAYER" for `RouteQuality`,
# "ties/LAYER" for `Ties` and "experts/LAYER" for each expert's rows.
Measures = dict[str, Tensor]


class Request(NamedTuple):
    run: Pass
    weights: "LossWeights"
    counts: "Counts"
    measure: bool  # report the LM and balance losses even if they train nothing


class Objective(nn.Module):
    def __init__(self, lm: CausalLM) -> None:
        super().__init__()
        self.lm = lm

    def forward(self, pack: "Pack", request: Request, measures: Measures) -> Tensor:
        """Returns the weighted loss, and adds its parts to `measures`."""
        run, weights, counts, measure = request
        tokens, labels = run.view.pick(pack.tokens, 0), run.view.pick(pack.labels, IGNORE)
        decoder, notes, teacher_hidden = self.lm.model, self.lm.model.new_notes(), None
        if weights.distill_logits or weights.distill_attention:
            dense_notes = decoder.new_notes()
            with torch.no_grad():
                teacher_hidden, _ = decoder(tokens, replace(run, as_dense_model=True), dense_notes)
            for student, teacher in zip(notes, dense_notes, strict=True):
                student.dense_output = teacher.dense_output if weights.distill_attention else None
        if self.lm.config.expert_layers and (weights.balance or measure):
            run = replace(run, samples=_sample_rows(pack, run.view))
        hidden, layer_sums = decoder(tokens, run, notes)

        by_layer = defaultdict(list)
        for layer, sums in enumerate(layer_sums):
            for name, value in sums.items():
                by_layer[name].append(value / max(1, counts.kl_rows[layer] if name == "kl" else counts.tokens))
        parts = {name: torch.stack(values).mean() for name, values in by_layer.items()}
        terms = [getattr(weights, name) * value for name, value in parts.items() if getattr(weights, name)]

        if weights.lm or weights.distill_logits or measure:
            trains, n_targets = bool(weights.lm or weights.distill_logits), max(1, counts.targets)
            with torch.set_grad_enabled(trains and torch.is_grad_enabled()):
                result = self.lm.lm_head(
                    hidden,
                    labels,
                    cross_entropy_weight=weights.lm,
                    teacher_hidden=teacher_hidden if weights.distill_logits else None,
                    kl_weight=weights.distill_logits,
                )
            terms.append(result.weighted / n_targets)
            parts["lm"] = result.cross_entropy.sum() / n_targets
            if weights.distill_logits:
                parts["distill_logits"] = result.kl / n_targets

        found = {f"{name}_loss": value for name, value in parts.items()}
        found |= {f"routes/{layer}": x.route_quality for layer, x in enumerate(notes) if x.route_quality is not None}
        found |= {f"ties/{layer}": x.ties for layer, x in enumerate(notes) if x.ties is not None}
        found |= {f"experts/{layer}": x.expert_load for layer, x in enumerate(notes) if x.expert_load is not None}
        for name, value in found.items():
            measures[name] = measures.get(name, 0) + value.detach()
        return torch.stack(terms).sum() if terms else hidden.new_zeros(())


def _sample_rows(pack: "Pack", view: View) -> Tensor:
    """[samples, text rows]: 1 where a row is a real token of that sample."""
    sample = np.searchsorted(pack.sample_starts, view.runs.document[view.run], side="right") - 1
    return view.tensor((sample == np.arange(len(pack.sample_starts))[:, None]) & view.is_real, torch.float32)
