"""The attention block of every layer kind: a projection, then routes if the layer has any, then a key pattern."""

import torch
from torch import Tensor, nn

from sksa_train.model.attention.gqa import GroupedQuery
from sksa_train.model.attention.kinds import KINDS
from sksa_train.model.attention.patterns.pattern import AttentionInputs
from sksa_train.model.attention.rope import Rotary
from sksa_train.model.attention.routing import Routing
from sksa_train.model.attention.summaries import SummaryRows, chunk_attention
from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext, LayerState, Losses
from sksa_train.model.layers.arithmetic import Operand
from sksa_train.model.layers.factory import Factory
from sksa_train.model.sequence.streams import OPEN_CHUNK


class Attention(nn.Module):
    """Files keep the weights of all three parts side by side, so the block holds them, and the parts are handed it."""

    def __init__(self, config: ModelConfig, index: int, factory: Factory) -> None:
        super().__init__()
        self.config, self.index, self.spec = config, index, config.layer_specs[index]
        self.tp, self.arithmetic, self.scaled_frequencies = factory.tp, factory.arithmetic, factory.scaled_frequencies
        self.projection, self.indexer_class = GroupedQuery(config), KINDS[self.spec.kind].indexer
        if self.spec.reuses_routes:
            self.indexer_class = None
        self.projection.add_weights(self, factory)
        self.spec.pattern.add_weights(self, config, factory)
        if self.indexer_class:
            self.add_module(self.indexer_class.stored_as, self.indexer_class(config, factory.tp))

    def forward(self, x: Operand, context: ForwardContext, state: LayerState) -> tuple[Tensor, Losses]:
        """[text + summary rows, E] -> the same shape, and the losses that the context asks for."""
        inputs, losses = self._project(x, context, state), Losses()
        if context.as_dense_model:
            heads, _ = self.spec.pattern.in_dense_model.attend(inputs)
            state.dense_output = self.projection.output(self, heads, context.backend)
            return state.dense_output, losses

        heads = self._attend(inputs, losses)
        all_rows = torch.cat([heads, inputs.summaries.output]) if inputs.summaries else heads
        output = self.projection.output(self, all_rows, context.backend)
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

    def _project(self, normed: Operand, context: ForwardContext, state: LayerState) -> AttentionInputs:
        """This also runs the summary rows' attention, which is the same in every kind."""
        view, x, summaries = context.view, self.tp.enter(normed), None
        rotary = Rotary(view, self.spec.rope, self.config.head_dim, self.scaled_frequencies)
        has_summaries = self.config.has_summaries and not context.as_dense_model
        if has_summaries and not view.is_mid_chunk:
            text, heads, plain_key = self.projection.text_and_summaries(self, x, view.n_text, rotary, context.mix_coeff)
            keys, values = view.chunks(self.index, OPEN_CHUNK, text.key, text.value)
            output = chunk_attention(heads.query, keys, values, view.chunk_size, self.projection.scale, heads[1:])
            summaries = SummaryRows(heads, plain_key, output)
        else:
            text = self.projection.text(self, x, rotary)
            if has_summaries:  # No chunk ends here, but the cache keeps these keys for the step in which one does.
                view.chunks(self.index, OPEN_CHUNK, text.key, text.value)
        return AttentionInputs(self, self.arithmetic.unrounded(normed), text, summaries, rotary, context, state)
