"""A stage's losses on one micro-batch.

Each is a sum over this rank's rows divided by the whole step's count, then a mean over layers. So
they add up, over micro-batches and ranks, to the same value in every layout.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sksa_train.model.decoder import CausalLM
from sksa_train.model.passes import Pass
from sksa_train.ops.lm_loss import IGNORE
from sksa_train.train.batches import Counts, Pack
from sksa_train.train.recipe import LossWeights

# Detached shares of the step's values: "lm_loss" and the like, and "routes/LAYER" for `RouteQuality`.
Measures = dict[str, Tensor]


class Request(NamedTuple):
    run: Pass
    weights: LossWeights
    counts: Counts
    measure_lm: bool  # report the LM loss even if it trains nothing


class Objective(nn.Module):
    def __init__(self, lm: CausalLM) -> None:
        super().__init__()
        self.lm = lm

    def forward(self, pack: Pack, request: Request, measures: Measures) -> Tensor:
        """Returns the weighted loss, and adds its parts to `measures`."""
        run, weights, counts, measure_lm = request
        tokens, labels = run.view.pick(pack.tokens, 0), run.view.pick(pack.labels, IGNORE)
        decoder, notes, teacher_hidden = self.lm.model, self.lm.model.new_notes(), None
        if weights.distill_logits or weights.distill_attention:
            dense_notes = decoder.new_notes()
            with torch.no_grad():
                teacher_hidden, _ = decoder(tokens, replace(run, as_dense_model=True), dense_notes)
            for student, teacher in zip(notes, dense_notes, strict=True):
                student.dense_output = teacher.dense_output if weights.distill_attention else None
        hidden, layer_sums = decoder(tokens, run, notes)

        by_layer = defaultdict(list)
        for layer, sums in enumerate(layer_sums):
            for name, value in sums.items():
                by_layer[name].append(value / max(1, counts.kl_rows[layer] if name == "kl" else counts.tokens))
        parts = {name: torch.stack(values).mean() for name, values in by_layer.items()}
        terms = [getattr(weights, name) * value for name, value in parts.items()]

        if weights.lm or weights.distill_logits or measure_lm:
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
        for name, value in found.items():
            measures[name] = measures.get(name, 0) + value.detach()
        return torch.stack(terms).sum()
