"""The grouped-query projection: from a layer's input to queries, keys and values, and from their result back."""

from typing import Any

from torch import Tensor, nn

from sksa_train.model.attention.rope import Rotary, rotate
from sksa_train.model.attention.summaries import Heads, split_heads
from sksa_train.model.config import ModelConfig
from sksa_train.model.layers.arithmetic import Operand
from sksa_train.model.layers.factory import Factory
from sksa_train.model.layers.norms import HeadNorm
from sksa_train.model.roles import amend


class GroupedQuery:
    """Its methods are functions of the block's weights, some rows and their angles. Heads are this rank's share."""

    def __init__(self, config: ModelConfig) -> None:
        self.config, self.scale = config, config.attention_scale

    def add_weights(self, block: nn.Module, factory: Factory) -> None:
        config = self.config
        hidden, dim, bias = config.hidden_size, config.head_dim, config.attention_bias
        widths = [n * dim for n in (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)]

        def projections(**traits: Any) -> list[nn.Module]:
            return [amend(factory.column(hidden, width, bias), reads_input=True, **traits) for width in widths]

        block.q_proj, block.k_proj, block.v_proj = projections()
        block.o_proj = factory.row(widths[0], hidden, bias and config.attention_output_bias)
        norm = (dim, config.rms_norm_eps, factory.tp, config.zero_centered_norms, config.qk_norm)
        block.q_norm, block.k_norm = HeadNorm(*norm), HeadNorm(*norm)
        if config.summary.mix_coeff:
            for_summaries = projections(group="summary", start="xavier", rows="summaries")
            block.q_proj_summary, block.k_proj_summary, block.v_proj_summary = for_summaries

    def text(self, block: Any, x: Operand, rotary: Rotary) -> Heads:
        """For rows [rows, E] that are all text."""
        return self._normed(block, self._heads(x, block.q_proj, block.k_proj, block.v_proj), rotary)

    def text_and_summaries(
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

    def output(self, block: Any, heads: Tensor, backend: str) -> Tensor:
        """[rows, H, d] -> [rows, E]"""
        return block.o_proj(block.arithmetic.operand(heads.flatten(1), backend))

    def _heads(self, x: Operand, *projections: nn.Module) -> Heads:
        return Heads(*(split_heads(projection(x), self.config.head_dim) for projection in projections))

    def _normed(self, block: Any, text: Heads, rotary: Rotary) -> Heads:
        angles = rotary.angles()
        return Heads(block.q_norm(text.query, angles), block.k_norm(text.key, angles), text.value)
