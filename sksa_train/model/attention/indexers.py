"""The indexers of S-KSA and DSA layers. All that they take from the backbone is detached."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sksa_train.model.attention.rope import Angles, angles_for, rotate
from sksa_train.model.attention.summaries import chunk_attention
from sksa_train.model.config import IndexerConfig, ModelConfig
from sksa_train.model.layers.factory import Linear, Parts
from sksa_train.model.layers.norms import HeadNorm, RMSNorm
from sksa_train.model.sequence.view import ALL_ROWS, Subset, View
from sksa_train.ops.visibility import Indexer


class Backbone(NamedTuple):
    """What a layer offers its indexer. Heads are this rank's share."""

    text: Tensor  # [text rows, E], after the input norm
    summaries: Tensor  # [summary rows, E]
    text_values: Tensor
    summary_values: Tensor | None
    summary_output: Tensor | None  # the summaries' attention, before `o_proj`


def _merge_weights(raw: Tensor, indexer: IndexerConfig) -> Tensor:
    return raw.float() * (indexer.heads * indexer.head_dim) ** -0.5


def _angles(config: ModelConfig, view: View, width: int, unit: int, rows: Subset) -> Angles:
    return Angles(*(x[rows.on_device] for x in angles_for(view, config.rope, width, unit, scaled=False)))


class SummaryIndexer(nn.Module):
    """S-KSA's: one key per block, made by the summary of the block's chunk."""

    def __init__(self, config: ModelConfig, parts: Parts) -> None:
        super().__init__()
        self.config, self.parts = config, parts
        own, hidden, bias = config.sksa, config.hidden_size, config.attention_bias
        width, kv_width = (n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads))
        self.query_down_proj = Linear(hidden, own.query_rank, bias=False)
        self.query_up_proj = Linear(own.query_rank, own.heads * own.head_dim, bias=False)
        self.key_proj = Linear(hidden if own.key_source == "input_summary" else width, own.head_dim, bias=False)
        self.head_weight_proj = Linear(hidden, own.heads, bias=False)
        if own.qk_source == "independent":
            self.chunk_q_proj = Linear(hidden, width, bias)
            self.chunk_k_proj = Linear(hidden, kv_width, bias)
            # Whole parts: an indexer is replicated, with all its heads on every rank.
            self.chunk_q_norm = HeadNorm(config.head_dim, config.rms_norm_eps, Parts())
            self.chunk_k_norm = HeadNorm(config.head_dim, config.rms_norm_eps, Parts())
        if own.v_source == "independent":
            self.chunk_v_proj = Linear(hidden, kv_width, bias)

    def forward(self, backbone: Backbone, view: View, rows: Subset) -> Indexer:
        """The keys of all blocks, and the queries and weights of these text rows."""
        own, x = self.config.sksa, backbone.text[rows.on_device]
        query = self.query_up_proj(self.query_down_proj(x)).unflatten(1, (own.heads, own.head_dim))
        vectors = self._block_vectors(backbone, view)
        if vectors is None:
            key = query[:0, 0]
        else:
            key = self._rotate(self.key_proj(vectors.flatten(1))[:, None], view, own.block_size)[:, 0]
        return Indexer(self._rotate(query, view, 1, rows), key, _merge_weights(self.head_weight_proj(x), own))

    def _rotate(self, x: Tensor, view: View, unit: int, rows: Subset = ALL_ROWS) -> Tensor:
        if not (width := self.config.sksa.rope_dim):
            return x
        kept, turned = x.split([x.shape[-1] - width, width], -1)
        return torch.cat([kept, rotate(turned, _angles(self.config, view, width, unit, rows))], -1)

    def _block_vectors(self, backbone: Backbone, view: View) -> Tensor | None:
        """None in a decoding step that ends no chunk."""
        own, config = self.config.sksa, self.config
        if own.qk_source == "backbone":
            if backbone.summary_output is None:
                return None
            from_input = own.key_source == "input_summary"
            return backbone.summaries if from_input else self.parts.gather(backbone.summary_output, 1)

        def heads(x: Tensor) -> Tensor:
            return x.unflatten(1, (x.shape[1] // config.head_dim, config.head_dim))

        def key_and_value(x: Tensor, backbone_values: Tensor, unit: int) -> tuple[Tensor, Tensor]:
            key = self.chunk_k_norm(heads(self.chunk_k_proj(x)), angles_for(view, config.rope, config.head_dim, unit))
            if own.v_source == "backbone":
                return key, self.parts.gather(backbone_values, 1)
            return key, heads(self.chunk_v_proj(x))

        chunks = view.chunks(*key_and_value(backbone.text, backbone.text_values, 1))
        if backbone.summary_values is None:
            return None
        chunk, (keys, values) = config.chunk_size, chunks
        angles = angles_for(view, config.rope, config.head_dim, chunk)
        query = self.chunk_q_norm(heads(self.chunk_q_proj(backbone.summaries)), angles)
        with_summary = own.include_summary and own.block_size == chunk
        itself = key_and_value(backbone.summaries, backbone.summary_values, chunk) if with_summary else None
        return chunk_attention(query, keys, values, own.block_size, itself)


class TokenIndexer(nn.Module):
    """DSA's: one key per token. Without MLA there is no query latent to borrow, so it has its own."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        own, hidden = config.dsa, config.hidden_size
        self.wq_a = Linear(hidden, own.query_rank, bias=False)
        self.q_norm = RMSNorm(own.query_rank, config.rms_norm_eps)
        self.wq_b = Linear(own.query_rank, own.heads * own.head_dim, bias=False)
        self.wk = Linear(hidden, own.head_dim, bias=False)
        self.k_norm = nn.LayerNorm(own.head_dim, eps=1e-6)
        self.weights_proj = Linear(hidden, own.heads, bias=False)

    def forward(self, backbone: Backbone, view: View, rows: Subset) -> Indexer:
        """The keys of all text rows, and the queries and weights of these."""
        own, x = self.config.dsa, backbone.text[rows.on_device]
        query = self.wq_b(self.q_norm(self.wq_a(x))).unflatten(1, (own.heads, own.head_dim))
        key = self.k_norm(self.wk(backbone.text))[:, None]
        weight = _merge_weights(self.weights_proj(x), own)
        return Indexer(self._rotate(query, view, rows), self._rotate(key, view, ALL_ROWS)[:, 0], weight)

    def _rotate(self, x: Tensor, view: View, rows: Subset) -> Tensor:
        if not (width := self.config.dsa.rope_dim):
            return x
        turned, kept = x.split([width, x.shape[-1] - width], -1)
        angles = _angles(self.config, view, width, 1, rows)
        return torch.cat([rotate(turned, angles, self.config.dsa.rope_interleaved), kept], -1)
