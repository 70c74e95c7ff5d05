"""The grouped-query projection: from a layer's input to queries, keys and values, and attention with those."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sksa_train.model.attention.patterns.pattern import AttentionInputs, dense_visibility
from sksa_train.model.attention.rope import Rotary, rotate
from sksa_train.model.attention.summaries import Heads, SummaryRows, chunk_attention, split_heads
from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext, LayerState
from sksa_train.model.layers.arithmetic import Operand
from sksa_train.model.layers.factory import Factory
from sksa_train.model.layers.norms import HeadNorm
from sksa_train.model.roles import BIAS, amend, declare
from sksa_train.model.sequence.streams import ALL_TEXT, OPEN_CHUNK
from sksa_train.model.sequence.view import Subset
from sksa_train.ops.attention.function import Attended, attend_causally, has_vendor_kernel
from sksa_train.ops.visibility import Visibility


class GroupedQuery:
    """Its methods are functions of the block's weights, some rows and their angles. Heads are this rank's share."""

    def __init__(self, config: ModelConfig) -> None:
        self.config, self.scale = config, config.attention_scale

    def add_weights(self, block: nn.Module, factory: Factory) -> None:
        config = self.config
        hidden, dim, bias = config.hidden_size, config.head_dim, config.attention_bias
        widths = [n * dim for n in (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)]

        n_outputs, widths[0] = widths[0], widths[0] * (1 + config.attention_gate)

        def projections(**traits: Any) -> list[nn.Module]:
            return [amend(factory.column(hidden, width, bias), reads_input=True, **traits) for width in widths]

        block.q_proj, block.k_proj, block.v_proj = projections()
        block.o_proj = factory.row(n_outputs, hidden, bias and config.attention_output_bias)
        norm = (dim, config.rms_norm_eps, factory.tp, config.zero_centered_norms, config.qk_norm)
        block.q_norm, block.k_norm = HeadNorm(*norm), HeadNorm(*norm)
        if config.sink_logits:
            block.sinks = nn.Parameter(torch.empty(config.num_attention_heads // factory.tp.size))
            declare(block, sinks=replace(BIAS, split_dim=0))
        if config.summary.mix_coeff:
            for_summaries = projections(group="summary", start="xavier", rows="summaries")
            block.q_proj_summary, block.k_proj_summary, block.v_proj_summary = for_summaries

    def project(
        self, block: Any, normed: Operand, rotary: Rotary, context: ForwardContext, state: LayerState
    ) -> AttentionInputs:
        """This also runs the summary rows' attention, which is the same in every kind."""
        view, x, summaries, gate = context.view, block.tp.enter(normed), None, None
        has_summaries = self.config.has_summaries and not context.as_dense_model
        if has_summaries and not view.is_mid_chunk:
            text, heads, plain_key = self._text_and_summaries(block, x, view.n_text, rotary, context.mix_coeff)
            keys, values = view.chunks(block.index, OPEN_CHUNK, text.key, text.value)
            output = chunk_attention(heads.query, keys, values, view.chunk_size, self.scale, heads[1:])
            summaries = SummaryRows(heads, plain_key, output)
        else:
            text = self._heads(x, block.q_proj, block.k_proj, block.v_proj)
            if self.config.attention_gate:
                text, gate = text._replace(query=text.query[:, ::2]), text.query[:, 1::2]
            text = self._normed(block, text, rotary)
            if has_summaries:  # No chunk ends here, but the cache keeps these keys for the step in which one does.
                view.chunks(block.index, OPEN_CHUNK, text.key, text.value)
        x = block.arithmetic.unrounded(normed)
        return AttentionInputs(block, x, text, summaries, rotary, context, state, gate=gate)

    def attend(
        self, inputs: AttentionInputs, visibility: Visibility | None = None, with_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Over the text that `visibility` shows, or else all earlier text: [rows, H, d], and the log-sum-exp."""
        text, context, state, view = inputs.text, inputs.context, inputs.state, inputs.context.view
        is_plain = visibility is None and view.is_one_document and not (with_lse or self.config.sink_logits)
        if is_plain and has_vendor_kernel(text, context.backend, context.deterministic):
            return attend_causally(*text, self.scale), None
        visibility = visibility or dense_visibility(view)
        out, lse = view.attend_over_text(inputs.block.index, text, visibility, inputs.options, state.attended)
        if context.recompute and out.requires_grad:
            # One more tensor per layer spares recompute the layer's costliest step and its traffic.
            state.attended = Attended(out.detach(), lse)
        return out, lse if with_lse else None

    def teacher(self, inputs: AttentionInputs, rows: Subset) -> tuple[Tensor, Tensor]:
        """These rows' queries and all the keys that they may read, in the heads of all tensor-parallel ranks."""
        (key,) = inputs.context.view.reach(ALL_TEXT).fetch(inputs.text.key)
        return inputs.block.tp.gather(inputs.text.query[rows.on_device], 1), inputs.block.tp.gather(key, 1)

    def _text_and_summaries(
        self, block: Any, x: Operand, n_text: int, rotary: Rotary, mix_coeff: float | None
    ) -> tuple[Heads, Heads, Tensor]:
        """The heads of the first `n_text` rows and of the summary rows after them, and the latter's unrotated keys."""
        heads = self._heads(x, block.q_proj, block.k_proj, block.v_proj)
        (q, query), (k, key), (v, value) = (y.split([n_text, len(y) - n_text]) for y in heads)
        text, query, key = self._normed(block, Heads(q, k, v), rotary), block.q_norm(query), block.k_norm(key)
        if self.config.summary.mix_coeff:
            mix = self.config.summary.mix_coeff if mix_coeff is None else mix_coeff
            q, k, v = self._heads(x[n_text:], block.q_proj_summary, block.k_proj_summary, block.v_proj_summary)
            query, key, value = query.lerp(block.q_norm(q), mix), key.lerp(block.k_norm(k), mix), value.lerp(v, mix)
        angles = rotary.angles(self.config.chunk_size)
        return text, Heads(rotate(query, angles), rotate(key, angles), value), key

    def _heads(self, x: Operand, *projections: nn.Module) -> Heads:
        return Heads(*(split_heads(projection(x), self.config.head_dim) for projection in projections))

    def _normed(self, block: Any, text: Heads, rotary: Rotary) -> Heads:
        angles = rotary.angles()
        return Heads(block.q_norm(text.query, angles), block.k_norm(text.key, angles), text.value)
