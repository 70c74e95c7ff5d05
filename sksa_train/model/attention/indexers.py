"""The indexers of S-KSA and DSA layers, which score earlier blocks for each row.

They are functions of tensors and angles. All that they take from the backbone is detached, and every tensor-parallel
rank has them whole.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from sksa_train.model.attention.rope import Angles, Rotary, rotate
from sksa_train.model.attention.summaries import chunk_attention, split_heads
from sksa_train.model.layers.factory import Linear
from sksa_train.model.layers.norms import HeadNorm, RMSNorm
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.model.roles import BIAS, GAIN, amend, declare
from sksa_train.model.sections import DsaConfig, IndexerConfig, SksaConfig
from sksa_train.model.sequence.streams import OPEN_CHUNK, ItemShapes, KeyArray, Stream
from sksa_train.model.sequence.view import ALL_ROWS, Subset
from sksa_train.ops.visibility import Indexer

if TYPE_CHECKING:
    from sksa_train.model.config import ModelConfig

INDEXER_OPEN_CHUNK = OPEN_CHUNK._replace(name="indexer's open chunk")


def index_keys(settings: IndexerConfig) -> KeyArray:
    return KeyArray("index keys", (Stream(settings.block_size),))


class IndexerInputs(NamedTuple):
    """What a layer offers its indexer. Heads are this rank's share."""

    text: Tensor  # [text rows, E], after the input norm
    summaries: Tensor  # [summary rows, E]
    text_values: Tensor  # [text rows, Hkv, d]
    summary_values: Tensor | None  # None in a decoding step that ends no chunk
    summary_output: Tensor | None  # [summary rows, H, d]: the summaries' attention, before `o_proj`
    in_chunks: Callable[..., Sequence[Tensor]]  # from tensors [text rows, ...] to [summary rows, C, ...]
    query_latent: Tensor | None  # [text rows, r], in an MLA model that has one


def _matrix(n_in: int, n_out: int, rows: str, reads_input: bool = True, bias: bool = False) -> nn.Module:
    return amend(Linear(n_in, n_out, bias), start="xavier", rows=rows, reads_input=reads_input)


class IndexerModule(nn.Module):
    """`forward` gives the keys of all blocks that end here, and the queries and head weights of some text rows."""

    section: ClassVar[str]  # the field of `ModelConfig` that has its settings
    stored_as: ClassVar[str]  # its name within the attention block

    def __init__(self, config: "ModelConfig", tp: TensorParallel) -> None:
        super().__init__()
        self.config, self.tp = config, tp
        self.settings: Any = getattr(config, self.section)
        self.add_weights()
        amend(self, "indexer")

    def add_weights(self) -> None:
        raise NotImplementedError

    @classmethod
    def stored(cls, config: "ModelConfig") -> dict[KeyArray, ItemShapes]:
        """What a decode cache holds for it."""
        settings = getattr(config, cls.section)
        return {index_keys(settings): ((settings.head_dim,),)}

    def _head_weights(self, raw: Tensor) -> Tensor:
        return raw.float() * (self.settings.heads * self.settings.head_dim) ** -0.5


class SummaryIndexer(IndexerModule):
    """S-KSA's has one key per block, which the summary of the block's chunk makes."""

    section, stored_as = "sksa", "sksa_indexer"
    settings: SksaConfig

    def add_weights(self) -> None:
        config, settings = self.config, self.settings
        hidden, bias, from_input = config.hidden_size, config.attention_bias, settings.key_source == "input_summary"
        width, kv_width = (n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads))
        self.query_down_proj = _matrix(hidden, settings.query_rank, "queries")
        self.query_up_proj = _matrix(settings.query_rank, settings.heads * settings.head_dim, "queries", False)
        self.key_proj = _matrix(hidden if from_input else width, settings.head_dim, "blocks", from_input)
        self.head_weight_proj = _matrix(hidden, settings.heads, "queries")
        if settings.qk_source == "independent":
            self.chunk_q_proj = _matrix(hidden, width, "summaries", bias=bias)
            self.chunk_k_proj = _matrix(hidden, kv_width, "text", bias=bias)
            self.chunk_q_norm = HeadNorm(config.head_dim, config.rms_norm_eps, TensorParallel())
            self.chunk_k_norm = HeadNorm(config.head_dim, config.rms_norm_eps, TensorParallel())
        if settings.v_source == "independent":
            self.chunk_v_proj = _matrix(hidden, kv_width, "text", bias=bias)

    @classmethod
    def stored(cls, config: "ModelConfig") -> dict[KeyArray, ItemShapes]:
        own_keys = {INDEXER_OPEN_CHUNK: ((config.num_key_value_heads, config.head_dim),) * 2}
        return super().stored(config) | (own_keys if config.sksa.qk_source == "independent" else {})

    def forward(self, inputs: IndexerInputs, rotary: Rotary, rows: Subset) -> Indexer:
        settings, x = self.settings, inputs.text[rows.on_device]
        query = split_heads(self.query_up_proj(self.query_down_proj(x)), settings.head_dim)
        vectors = self._block_vectors(inputs, rotary)
        if vectors is None:
            key = query[:0, 0]
        else:
            angles = rotary.index_angles(settings.rope_dim, settings.block_size, ALL_ROWS)
            key = self._rotate_last(self.key_proj(vectors.flatten(1))[:, None], angles)[:, 0]
        query = self._rotate_last(query, rotary.index_angles(settings.rope_dim, 1, rows))
        return Indexer(query, key, self._head_weights(self.head_weight_proj(x)))

    def _rotate_last(self, x: Tensor, angles: Angles | None) -> Tensor:
        if angles is None:
            return x
        kept, turned = x.split([x.shape[-1] - self.settings.rope_dim, self.settings.rope_dim], -1)
        return torch.cat([kept, rotate(turned, angles)], -1)

    def _block_vectors(self, inputs: IndexerInputs, rotary: Rotary) -> Tensor | None:
        """What `key_proj` reads, per block. A decoding step that ends no chunk has none."""
        settings, dim, chunk = self.settings, self.config.head_dim, self.config.chunk_size
        if settings.qk_source == "backbone":
            if inputs.summary_output is None:
                return None
            from_input = settings.key_source == "input_summary"
            return inputs.summaries if from_input else self.tp.gather(inputs.summary_output, 1)

        def key_and_value(x: Tensor, backbone_values: Tensor, unit: int) -> tuple[Tensor, Tensor]:
            key = self.chunk_k_norm(split_heads(self.chunk_k_proj(x), dim), rotary.angles(unit))
            if settings.v_source == "backbone":
                return key, self.tp.gather(backbone_values, 1)
            return key, split_heads(self.chunk_v_proj(x), dim)

        chunks = inputs.in_chunks(*key_and_value(inputs.text, inputs.text_values, 1))
        if inputs.summary_values is None:
            return None
        query = self.chunk_q_norm(split_heads(self.chunk_q_proj(inputs.summaries), dim), rotary.angles(chunk))
        with_summary = settings.include_summary and settings.block_size == chunk
        itself = key_and_value(inputs.summaries, inputs.summary_values, chunk) if with_summary else None
        return chunk_attention(query, chunks[0], chunks[1], settings.block_size, dim**-0.5, itself)


class TokenIndexer(IndexerModule):
    """DSA's has one key per token. It borrows MLA's query latent, and in any other model has one of its own."""

    section, stored_as = "dsa", "indexer"
    settings: DsaConfig

    def add_weights(self) -> None:
        settings, hidden, mla = self.settings, self.config.hidden_size, self.config.mla
        if not (rank := mla.query_rank if mla else 0):
            rank = settings.query_rank
            self.wq_a = _matrix(hidden, rank, "queries")
            self.q_norm = RMSNorm(rank, self.config.rms_norm_eps)
        self.wq_b = _matrix(rank, settings.heads * settings.head_dim, "queries", False)
        self.wk = _matrix(hidden, settings.head_dim, "text")
        self.k_norm = declare(nn.LayerNorm(settings.head_dim, eps=1e-6), weight=GAIN, bias=BIAS)
        self.weights_proj = _matrix(hidden, settings.heads, "queries")

    def forward(self, inputs: IndexerInputs, rotary: Rotary, rows: Subset) -> Indexer:
        settings, x, borrowed = self.settings, inputs.text[rows.on_device], inputs.query_latent
        latent = self.q_norm(self.wq_a(x)) if borrowed is None else borrowed[rows.on_device]
        query, key = split_heads(self.wq_b(latent), settings.head_dim), self.k_norm(self.wk(inputs.text))[:, None]
        weight = self._head_weights(self.weights_proj(x))
        # The stock architectures give their indexers YaRN's attention factor too.
        angles = partial(rotary.index_angles, settings.rope_dim, 1, scaled=borrowed is not None)
        query = rotate(query, angles(rows), settings.rope_interleaved)
        return Indexer(query, rotate(key, angles(ALL_ROWS), settings.rope_interleaved)[:, 0], weight)
