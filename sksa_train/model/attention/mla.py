"""Multi-head latent attention: all heads' keys and values are made from one short vector per token.

With c = that latent and r = a rotary key that all heads share, head h has the key [K_h c, r] and the value V_h c. That
is the *expanded* form, which is the cheaper one per pair, and serves dense attention. In the *absorbed* form K_h moves
into the query and V_h behind the softmax, so every head reads [c, r] itself. That serves routes and decoding. Ranks
exchange only [c, r], and a cache holds only that.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from sksa_train.model.attention.patterns.pattern import AttentionInputs, dense_visibility
from sksa_train.model.attention.rope import Rotary, rotate
from sksa_train.model.attention.summaries import Heads, split_heads
from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext, LayerState
from sksa_train.model.layers.arithmetic import Operand
from sksa_train.model.layers.factory import Factory
from sksa_train.model.layers.norms import RMSNorm
from sksa_train.model.roles import amend
from sksa_train.model.sequence.view import ALL_ROWS, Subset, View
from sksa_train.ops.attention.function import attend_causally, has_vendor_kernel, join_heads
from sksa_train.ops.matmul import by_head, linear
from sksa_train.ops.visibility import Visibility

_LATENT_EPS = 1e-6  # transformers has this in both latents' norms, whatever the config says.
_EXPANDED_ELEMENTS = 2**28  # of the keys that are expanded at a time


class Latents:
    """What a layer has made of its rows besides their heads. The dearer parts are made when first asked for."""

    def __init__(
        self, for_queries: Tensor | None, arriving: Callable[[], Sequence[Any]], query: Tensor, to_keys: Tensor
    ) -> None:
        self.for_queries, self._arriving, self._query, self._to_keys = for_queries, arriving, query, to_keys
        self._absorbed: Tensor | None = None

    @cached_property
    def keys(self) -> Any:
        """[keys, 1, latent + rotary]: all that the rows may read. Other ranks' are under way until this is asked."""
        return self._arriving()[0]

    def absorbed(self, rows: Subset = ALL_ROWS) -> Tensor:
        """These rows' queries [rows, H, latent + rotary]. Attention comes first, and its teacher reuses them."""
        if self._absorbed is not None:
            return self._absorbed[rows.on_device]
        query, width = self._query[rows.on_device], self._to_keys.shape[1]
        plain, rotated = query.split([width, query.shape[2] - width], 2)
        absorbed = torch.cat([by_head(plain, self._to_keys), rotated], 2)
        self._absorbed = absorbed if rows is ALL_ROWS else None
        return absorbed


class MultiLatent:
    """It has the methods of `GroupedQuery`. Every tensor-parallel rank has both latents whole."""

    def __init__(self, config: ModelConfig) -> None:
        assert config.mla
        self.config, self.mla, self.scale = config, config.mla, config.attention_scale
        self.plain_dim = config.head_dim - config.mla.rope_dim

    def add_weights(self, block: nn.Module, factory: Factory) -> None:
        config, mla = self.config, self.mla
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        if mla.query_rank:
            block.q_a_proj = amend(factory.whole(hidden, mla.query_rank, bias), reads_input=True)
            block.q_a_layernorm = RMSNorm(mla.query_rank, _LATENT_EPS)
            block.q_b_proj = factory.column(mla.query_rank, heads * config.head_dim)
        else:
            block.q_proj = amend(factory.column(hidden, heads * config.head_dim), reads_input=True)
        block.kv_a_proj_with_mqa = amend(factory.whole(hidden, mla.kv_rank + mla.rope_dim, bias), reads_input=True)
        block.kv_a_layernorm = RMSNorm(mla.kv_rank, _LATENT_EPS)
        block.kv_b_proj = factory.matrix(heads * (self.plain_dim + mla.value_dim), mla.kv_rank)
        block.o_proj = factory.row(heads * mla.value_dim, hidden, bias and config.attention_output_bias)

    def project(
        self, block: Any, x: Operand, rotary: Rotary, context: ForwardContext, state: LayerState
    ) -> AttentionInputs:
        """The latent goes first, so that it travels while the queries and the routes are made."""
        mla, angles, for_queries = self.mla, rotary.angles(), None
        latent, rotated = block.kv_a_proj_with_mqa(x)[:, None].split([mla.kv_rank, mla.rope_dim], 2)
        key = torch.cat([block.kv_a_layernorm(latent), rotate(rotated, angles, mla.rope_interleaved)], 2)
        arriving = context.view.fetch_text(block.index, block.tp.enter(key))
        if mla.query_rank:
            for_queries = block.q_a_layernorm(block.q_a_proj(x))
            query = block.q_b_proj(block.arithmetic.operand(block.tp.enter(for_queries), context.backend))
        else:
            query = block.q_proj(block.tp.enter(x))
        plain, rotated = split_heads(query, self.config.head_dim).split([self.plain_dim, mla.rope_dim], 2)
        query = torch.cat([plain, rotate(rotated, angles, mla.rope_interleaved)], 2)
        latents = Latents(for_queries, arriving, query, self._by_head(block)[:, : self.plain_dim])
        text = Heads(query, key, key[..., : mla.kv_rank])
        return AttentionInputs(block, block.arithmetic.unrounded(x), text, None, rotary, context, state, latents)

    def attend(
        self, inputs: AttentionInputs, visibility: Visibility | None = None, with_lse: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Recompute attends again: the absorbed result is up to nine times the hidden state, too much to keep."""
        view, latents = inputs.context.view, inputs.latents
        if visibility is None and self._pays_to_expand(view):
            return self._attend_expanded(inputs, with_lse)
        query, visibility = latents.absorbed(), visibility or dense_visibility(view)
        out, lse = view.attend_to_text(query, latents.keys, self.mla.kv_rank, visibility, inputs.options)
        return by_head(out, self._by_head(inputs.block)[:, self.plain_dim :].mT), lse if with_lse else None

    def teacher(self, inputs: AttentionInputs, rows: Subset) -> tuple[Tensor, Tensor]:
        return inputs.block.tp.gather(inputs.latents.absorbed(rows), 1), inputs.latents.keys.detach()

    def _by_head(self, block: Any) -> Tensor:
        """[H, unrotated key + value, latent]"""
        return block.kv_b_proj.weight.unflatten(0, (-1, self.plain_dim + self.mla.value_dim))

    def _pays_to_expand(self, view: View) -> bool:
        """A cached key is expanded anew for each call, so enough rows must read it."""
        mla = self.mla
        saved_per_pair = 2 * mla.kv_rank - self.plain_dim - mla.value_dim
        rows, per_key = view.rows_per_stored_key, mla.kv_rank * (self.plain_dim + mla.value_dim)
        return rows is None or rows * saved_per_pair > per_key

    def _attend_expanded(self, inputs: AttentionInputs, with_lse: bool) -> tuple[Tensor, Tensor | None]:
        context, query, view = inputs.context, inputs.text.query, inputs.context.view
        latent, rotated = inputs.latents.keys.split([self.mla.kv_rank, self.mla.rope_dim], 2)
        heads, most = query.shape[1], _EXPANDED_ELEMENTS // max(1, len(latent) * query.shape[2])
        at_once = max(n for n in range(1, heads + 1) if heads % n == 0 and n <= max(1, most))
        outs, lses = [], []
        for q, weight in zip(query.split(at_once, 1), self._by_head(inputs.block).split(at_once), strict=True):
            expanded = split_heads(linear(latent[:, 0], weight.flatten(0, 1)), weight.shape[1])
            plain, value = expanded.split([self.plain_dim, self.mla.value_dim], 2)
            qkv = q, torch.cat([plain, rotated.expand(-1, at_once, -1)], 2), value
            if view.is_one_document and not with_lse and has_vendor_kernel(qkv, context.backend, context.deterministic):
                outs.append(attend_causally(*qkv, self.scale))
            else:
                out, lse = view.attend_to_text(*qkv, dense_visibility(view), inputs.options)
                outs.append(out)
                lses.append(lse)
        return join_heads(outs), join_heads(lses) if with_lse else None
