"""The attention block of every layer kind: a projection, then routes if the layer has any, then a key pattern."""

import torch
from torch import Tensor, nn

from sksa_train.model.attention.gqa import GroupedQuery
from sksa_train.model.attention.kinds import KINDS
from sksa_train.model.attention.mla import MultiLatent
from sksa_train.model.attention.patterns.pattern import AttentionInputs
from sksa_train.model.attention.rope import Rotary
from sksa_train.model.attention.routing import Routing
from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext, LayerState, Losses
from sksa_train.model.layers.arithmetic import Operand
from sksa_train.model.layers.factory import Factory


class Attention(nn.Module):
    """Files keep the weights of all three parts side by side, so the block holds them, and the parts are handed it."""

    o_proj: nn.Module

    def __init__(self, config: ModelConfig, index: int, factory: Factory) -> None:
        super().__init__()
        self.config, self.index, self.spec = config, index, config.layer_specs[index]
        self.tp, self.arithmetic, self.scaled_frequencies = factory.tp, factory.arithmetic, factory.scaled_frequencies
        self.projection = MultiLatent(config) if config.mla else GroupedQuery(config)
        self.indexer_class = None if self.spec.reuses_routes else KINDS[self.spec.kind].indexer
        self.projection.add_weights(self, factory)
        self.spec.pattern.add_weights(self, config, factory)
        if self.indexer_class:
            self.add_module(self.indexer_class.stored_as, self.indexer_class(config, factory.tp))

    def forward(self, x: Operand, context: ForwardContext, state: LayerState) -> tuple[Tensor, Losses]:
        """[text + summary rows, E] -> the same shape, and the losses that the context asks for."""
        rotary = Rotary(context.view, self.spec.rope, self.config.rotary_dim, self.scaled_frequencies)
        inputs, losses = self.projection.project(self, x, rotary, context, state), Losses()
        if context.as_dense_model:
            heads, _ = self.spec.pattern.in_dense_model.attend(inputs)
            state.dense_output = self._output(heads, inputs)
            return state.dense_output, losses

        heads = self._attend(inputs, losses)
        all_rows = torch.cat([heads, inputs.summaries.output]) if inputs.summaries else heads
        output = self._output(all_rows, inputs)
        for loss in context.layer_losses:
            if (value := loss.after_attention(inputs, heads, output)) is not None:
                losses[loss.name] = value
        return output, losses

    def _attend(self, inputs: AttentionInputs, losses: Losses) -> Tensor:
        """The text rows' result [rows, H, d]."""
        context, routing = inputs.context, None
        if self.spec.routed and (context.sparse or context.kl or context.diagnose):
            routing = Routing(getattr(self, self.indexer_class.stored_as) if self.indexer_class else None, inputs)
            routing.choose()
        heads, lse = self.spec.pattern.attend(inputs)
        if routing and context.diagnose:
            routing.diagnose()
        if routing and context.kl:
            losses["kl"] = routing.kl(lse)
        if inputs.state.shared and not self.spec.lends_routes:
            inputs.state.shared.close()
        return heads

    def _output(self, heads: Tensor, inputs: AttentionInputs) -> Tensor:
        """[rows, H, d] -> [rows, E]"""
        heads = heads if inputs.gate is None else heads * inputs.gate.sigmoid()
        return self.o_proj(self.arithmetic.operand(heads.flatten(1), inputs.context.backend))
