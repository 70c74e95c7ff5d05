"""The mixture-of-experts block: softmax top-k routing that drops no row, and its load-balancing loss."""

import torch
from torch import Tensor, nn

from sksa_train.model.config import ModelConfig
from sksa_train.model.context import Losses, Notes, Pass
from sksa_train.model.layers.factory import Linear, Operand, Parts
from sksa_train.ops.matmul import linear


class Router(Linear):
    def forward(self, x: Tensor) -> Tensor:
        """Each row's probabilities, in fp32."""
        return linear(x.float(), self.weight.float()).softmax(1)


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ModelConfig, parts: Parts) -> None:
        super().__init__()
        self.moe, self.parts = config.moe, parts
        self.gate = Router(config.hidden_size, self.moe.experts, bias=False)
        self.experts = parts.experts(self.moe.experts, config.hidden_size, self.moe.intermediate_size)

    def forward(self, x: Operand, run: Pass, notes: Notes, losses: Losses) -> Tensor:
        probabilities = self.gate(self.parts.unrounded(x))
        if notes.experts is None:
            notes.experts = self.parts.top_experts(probabilities, self.moe.top_k, run.backend)
        if run.samples is not None:
            losses["balance"] = _balance_loss(probabilities, run, notes)
        weights = probabilities.gather(1, notes.experts)
        if self.moe.renormalize:
            weights = weights / weights.sum(1, keepdim=True)
        return self.parts.sum(self.experts(self.parts.enter(x), self.parts.enter(weights), notes))


def _balance_loss(probabilities: Tensor, run: Pass, notes: Notes) -> Tensor:
    """Per real text row, E Σ_e f_e p_e: f_e is expert e's share of all choices in the row's sample."""
    assert run.samples is not None and notes.experts is not None
    text = probabilities[: run.view.n_text]
    if notes.expert_shares is None:
        counts = run.samples @ torch.zeros_like(text).scatter_(1, notes.experts[: len(text)], 1)
        notes.expert_load, counts = counts.sum(0), run.view.sum_over_shards(counts)
        notes.expert_shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    return (notes.expert_shares * (run.samples @ text)).sum() * text.shape[1]
