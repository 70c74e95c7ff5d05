"""The decoder of Qwen3, Llama and their mixtures of experts. Parameters are named as in an export."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sksa_train.model.attention.block import build_attention
from sksa_train.model.cache import Cache
from sksa_train.model.config import Layer, ModelConfig
from sksa_train.model.context import Losses, Notes, Pass
from sksa_train.model.feed_forward.mlp import MLP
from sksa_train.model.feed_forward.router import MixtureOfExperts
from sksa_train.model.layers.factory import Parts
from sksa_train.model.layers.norms import ResidualNorm, RMSNorm
from sksa_train.model.sequence.view import View
from sksa_train.ops.lm_loss import VocabularyShard, vocabulary_losses
from sksa_train.ops.matmul import linear

# With a cache, a prompt runs in pieces of about this many rows, which bounds activations and windows.
_CPU_PIECE_ROWS, _DEVICE_PIECE_ROWS, _LEAST_PIECE = 2048, 16384, 256


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, layer: Layer, parts: Parts) -> None:
        super().__init__()
        self.input_layernorm = ResidualNorm(config.hidden_size, config.rms_norm_eps, parts)
        self.self_attn = build_attention(config, layer, parts)
        self.post_attention_layernorm = ResidualNorm(config.hidden_size, config.rms_norm_eps, parts)
        self.mlp = (MixtureOfExperts if layer.has_experts else MLP)(config, parts)

    def forward(self, hidden: Tensor, run: Pass, notes: Notes) -> tuple[Tensor, Losses]:
        hidden, normed = self.input_layernorm(hidden, None, run.backend)
        update, losses = self.self_attn(normed, run, notes)
        hidden, normed = self.post_attention_layernorm(hidden, update, run.backend)
        return hidden + self.mlp(normed, run, notes, losses), losses


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, parts: Parts) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = parts.embedding(config.vocab_size, config.hidden_size)
        if config.has_summaries:
            self.summary_embedding = nn.Parameter(torch.empty(config.hidden_size))
        self.layers = nn.ModuleList(DecoderLayer(config, layer, parts) for layer in config.layer_specs)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def summary_row(self, device: torch.device) -> Tensor:
        return self.summary_embedding

    def new_notes(self) -> list[Notes]:
        return [Notes() for _ in self.layers]

    def forward(self, tokens: Tensor, run: Pass, notes: list[Notes]) -> tuple[Tensor, list[Losses]]:
        """The view's text rows' tokens -> their final hidden states, and each layer's losses."""
        hidden = self.embed_tokens(tokens)
        if self.config.has_summaries and not run.as_dense_model:
            n_summaries = len(run.view.last_positions(run.view.chunk_size))
            hidden = torch.cat([hidden, self.summary_row(tokens.device).expand(n_summaries, -1)])
        losses = []
        for index, (layer, layer_notes) in enumerate(zip(self.layers, notes, strict=True)):
            run.view.layer_index = index
            if run.recompute and torch.is_grad_enabled():
                result = checkpoint(layer, hidden, run, layer_notes, use_reentrant=False, preserve_rng_state=False)
            else:
                result = layer(hidden, run, layer_notes)
            hidden = result[0]
            losses.append(result[1])
        return self.norm(hidden[: len(tokens)]), losses

    @torch.autocast("cpu", enabled=False)  # the model computes in its own dtype, and routes in fp32
    @torch.autocast("cuda", enabled=False)
    def read(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        keep: int = 0,
        return_routes: bool = False,
        sparse: bool | None = None,
        backend: str = "auto",
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Hidden states and routes of a padded batch: of its last `keep` columns, or of all."""
        if input_ids.dim() != 2 or not input_ids.numel():
            raise ValueError(f"input_ids has shape {list(input_ids.shape)}; it must be [batch, tokens], not empty")
        (batch, length), chunk, device = input_ids.shape, self.config.chunk_size, input_ids.device
        real = _real_tokens(attention_mask, batch, length)
        piece, first_kept = length, max(0, length - keep) if keep else 0
        sparse = self.config.sparse if sparse is None else sparse
        if cache is not None:
            if cache.sparse not in (None, sparse):
                raise ValueError(f"this cache was filled with sparse={cache.sparse}; keep that, or start a new one")
            cache.sparse = sparse
            cache.reserve(real.sum(1), chunk)
            cache.columns += length
            if not torch.is_grad_enabled():
                piece = max(_LEAST_PIECE, (_CPU_PIECE_ROWS if input_ids.is_cpu else _DEVICE_PIECE_ROWS) // batch)
        results = []
        for start in range(0, length, piece):
            here, notes = real[:, start : start + piece], self.new_notes()
            view = View(here.sum(1), chunk, device) if cache is None else cache.advance(here.sum(1), chunk, device)
            rows = _BatchRows(view, here)
            run = Pass(view, backend, sparse)
            hidden, _ = self(rows.pack(input_ids[:, start : start + piece]), run, notes)
            routes = {index: x.routes for index, x in enumerate(notes) if return_routes and x.routes is not None}
            if start + piece > first_kept:
                parts = [rows.unpack(hidden, 0), *(rows.unpack(x, -1) for x in routes.values())]
                results.append([x[:, max(0, first_kept - start) :] for x in parts])
        if cache is not None and length > 1:
            cache.trim()
        hidden, *joined = results[0] if len(results) == 1 else [torch.cat(x, 1) for x in zip(*results, strict=True)]
        return hidden, dict(zip(routes, joined, strict=True))


def _real_tokens(mask: Tensor | None, batch: int, length: int) -> np.ndarray:
    if mask is None:
        return np.ones((batch, length), dtype=bool)
    if mask.dim() != 2 or len(mask) != batch or mask.shape[1] < length:
        raise ValueError(f"attention_mask has shape {list(mask.shape)}; it must be [{batch}, {length} or more]")
    return mask[:, -length:].bool().cpu().numpy()


class _BatchRows:
    """Between the columns of a padded batch and a view's text rows."""

    def __init__(self, view: View, real: np.ndarray) -> None:
        self.shape, self.n_rows = real.shape, view.n_text
        self.are_same = view.n_text == real.size and real.all()
        if not self.are_same:
            self.columns, self.rows = (view.tensor(np.flatnonzero(x), torch.int64) for x in (real, view.is_real))

    def pack(self, ids: Tensor) -> Tensor:
        ids = ids.flatten()
        return ids if self.are_same else ids.new_zeros(self.n_rows).index_copy_(0, self.rows, ids[self.columns])

    def unpack(self, x: Tensor, padding: int) -> Tensor:
        if not self.are_same:
            filled = x.new_full((self.shape[0] * self.shape[1], x.shape[1]), padding)
            x = filled.index_copy_(0, self.columns, x[self.rows])
        return x.unflatten(0, self.shape)


class Head(nn.Module):
    def __init__(self, weight: nn.Parameter, vocab_size: int, parts: Parts) -> None:
        super().__init__()
        self.weight, self.vocab_size, self.parts = weight, vocab_size, parts

    def forward(self, hidden: Tensor, labels: Tensor | None = None, **options: Any) -> Any:
        """This rank's logits; or, with labels, the `vocabulary_losses`, which never hold them all."""
        hidden = self.parts.enter(hidden)
        if labels is None:
            return linear(hidden, self.weight)
        first = self.parts.rank * len(self.weight)
        shard = VocabularyShard(first, max(0, self.vocab_size - first), lambda x: self.parts.gather(x[None], 0))
        return vocabulary_losses(hidden, self.weight, labels, shard, **options)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@dataclass
class Output:
    logits: Tensor  # [B, T, V]
    routes: dict[int, Tensor] | None = None  # per S-KSA or DSA layer, int32 [B, T, K]


class CausalLM(nn.Module):
    """Built with empty weights: `sksa_train.load_model` and the trainer fill them."""

    def __init__(self, config: ModelConfig, parts: Parts | None = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.config, parts = config, parts or Parts()
        with _default_dtype(dtype or torch.get_default_dtype()):
            self.model = Decoder(config, parts)
            tied = config.tie_word_embeddings
            table = self.model.embed_tokens if tied else parts.embedding(config.vocab_size, config.hidden_size)
        self.lm_head = Head(cast(nn.Parameter, table.weight), config.vocab_size, parts)

    def forward(
        self,
        input_ids: Tensor,
        return_routes: bool = False,
        sparse: bool | None = None,
        backend: str = "auto",
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        logits_to_keep: int = 0,
    ) -> Output:
        """Each row of `input_ids` [B, T] is one document, or continues the one in `cache`.

        Tokens where `attention_mask` is 0 are left out. `sparse=False` ignores the indexers.
        """
        hidden, routes = self.model.read(
            input_ids, attention_mask, cache, logits_to_keep, return_routes, sparse, backend
        )
        logits = self.lm_head(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
        return Output(logits, routes if return_routes else None)
