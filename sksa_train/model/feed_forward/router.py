"""The mixture-of-experts block: top-k routing that drops no row."""

import torch
from torch import Tensor, nn

from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext, LayerState, Losses
from sksa_train.model.feed_forward.mlp import MLP
from sksa_train.model.layers.arithmetic import Operand
from sksa_train.model.layers.factory import Factory, Linear
from sksa_train.model.roles import KeepsDtypes, Role, amend, declare
from sksa_train.model.sections import MoeConfig
from sksa_train.ops.matmul import linear
from sksa_train.ops.rows import top_experts

_LEAST_SUM = 1e-20  # Sigmoids can all be 0.


class Router(Linear, KeepsDtypes):
    e_score_correction_bias: Tensor

    def __init__(self, hidden_size: int, moe: MoeConfig) -> None:
        super().__init__(hidden_size, moe.experts, moe.bias)
        self.moe = moe
        if moe.scoring == "sigmoid":
            self.register_buffer("e_score_correction_bias", torch.empty(moe.experts, dtype=torch.float32))
            declare(self, e_score_correction_bias=Role("state", "zeros"))

    def forward(self, x: Tensor) -> Tensor:
        """[rows, E] -> each row's scores [rows, experts], in fp32."""
        logits = linear(x.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        return logits.sigmoid() if self.moe.scoring == "sigmoid" else logits.softmax(1)

    def for_choosing(self, scores: Tensor) -> Tensor:
        """With the selection bias, and -inf outside a row's best groups."""
        moe = self.moe
        biased = scores.detach() + self.e_score_correction_bias if moe.scoring == "sigmoid" else scores.detach()
        if moe.top_groups == moe.groups:
            return biased
        by_group = biased.unflatten(1, (moe.groups, moe.experts // moe.groups))
        best = top_experts(by_group.topk(2).values.sum(2), moe.top_groups)
        is_closed = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter_(1, best, False)
        return by_group.masked_fill(is_closed[..., None], -torch.inf).flatten(1)

    def rebalance(self, load: Tensor, rate: float) -> None:
        """Raise the bias of each expert that had fewer rows than the mean, and lower that of each with more."""
        self.e_score_correction_bias += rate * (load.sum() - len(load) * load).sign()


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + _LEAST_SUM)


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ModelConfig, factory: Factory) -> None:
        super().__init__()
        self.moe, self.tp, self.arithmetic = config.moe, factory.tp, factory.arithmetic
        self.gate = amend(Router(config.hidden_size, self.moe), reads_input=True)
        self.experts = factory.experts(self.moe, config.hidden_size)
        shared = self.moe.shared_intermediate_size
        self.shared_experts = MLP(config, factory, shared) if shared else None
        if self.moe.shared_gate:
            self.shared_expert_gate = amend(Linear(config.hidden_size, 1, bias=False), reads_input=True)

    def forward(self, x: Operand, context: ForwardContext, state: LayerState, losses: Losses) -> Tensor:
        """Adds the losses that the context asks for to `losses`."""
        moe, scores = self.moe, self.gate(self.arithmetic.unrounded(x))
        if state.experts is None:
            state.experts = self.arithmetic.top_experts(self.gate.for_choosing(scores), moe.top_k, context.backend)
        probabilities = _shares(scores) if moe.scoring == "sigmoid" and context.layer_losses else scores
        for loss in context.layer_losses:
            if (value := loss.after_routing(probabilities, context, state)) is not None:
                losses[loss.name] = value
        weights = scores.gather(1, state.experts)
        weights = _shares(weights) if moe.renormalize else weights
        weights = weights if moe.routed_scale == 1 else weights * moe.routed_scale
        routed = self.tp.sum(self.experts(self.tp.enter(x), self.tp.enter(weights), state))
        if self.shared_experts is None:
            return routed
        shared = self.shared_experts(x, context, state, losses)
        if moe.shared_gate:
            return routed.addcmul(shared, self.shared_expert_gate(self.arithmetic.unrounded(x)).sigmoid())
        return routed + shared
