"""The Qwen3- and Llama-style decoder. Parameters have the names that they have in an export."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sksa_train.model.attention import build_attention
from sksa_train.model.config import Layer, ModelConfig
from sksa_train.model.mlp import MLP
from sksa_train.model.norms import ResidualNorm, RMSNorm
from sksa_train.model.parts import Parts
from sksa_train.model.passes import Losses, Notes, Pass
from sksa_train.model.view import View
from sksa_train.ops.lm_loss import VocabularyShard, vocabulary_losses
from sksa_train.ops.matmul import linear


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, layer: Layer, parts: Parts) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = build_attention(config, layer, parts)
        self.post_attention_layernorm = ResidualNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config, parts)

    def forward(self, hidden: Tensor, run: Pass, notes: Notes) -> tuple[Tensor, Losses]:
        update, losses = self.self_attn(self.input_layernorm(hidden), run, notes)
        hidden, normed = self.post_attention_layernorm(hidden, update)
        return hidden + self.mlp(normed), losses


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, parts: Parts) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = parts.embedding(config.vocab_size, config.hidden_size)
        if config.has_summaries:
            self.summary_embedding = nn.Parameter(torch.empty(config.hidden_size))
        self.layers = nn.ModuleList(DecoderLayer(config, layer, parts) for layer in config.layer_specs)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def new_notes(self) -> list[Notes]:
        return [Notes() for _ in self.layers]

    def forward(self, tokens: Tensor, run: Pass, notes: list[Notes]) -> tuple[Tensor, list[Losses]]:
        """The view's text rows' tokens -> their final hidden states, and each layer's losses."""
        hidden = self.embed_tokens(tokens)
        if self.config.has_summaries and not run.as_dense_model:
            n_summaries = len(run.view.last_positions(run.view.chunk_size))
            hidden = torch.cat([hidden, self.summary_embedding.expand(n_summaries, -1)])
        losses = []
        for layer, layer_notes in zip(self.layers, notes, strict=True):
            if run.recompute and torch.is_grad_enabled():
                result = checkpoint(layer, hidden, run, layer_notes, use_reentrant=False, preserve_rng_state=False)
            else:
                result = layer(hidden, run, layer_notes)
            hidden = result[0]
            losses.append(result[1])
        return self.norm(hidden[: len(tokens)]), losses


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
        self, input_ids: Tensor, return_routes: bool = False, sparse: bool | None = None, backend: str = "auto"
    ) -> Output:
        """Each row of `input_ids` [B, T] is one document. `sparse=False` ignores the indexers."""
        if input_ids.dim() != 2 or not input_ids.numel():
            raise ValueError(f"input_ids has shape {list(input_ids.shape)}; it must be [batch, tokens], not empty")
        batch, length = input_ids.shape
        view = View([length] * batch, self.config.chunk_size, input_ids.device)
        tokens = nn.functional.pad(input_ids, (0, view.n_text // batch - length)).flatten()
        notes = self.model.new_notes()
        hidden, _ = self.model(tokens, Pass(view, backend, self.config.sparse if sparse is None else sparse), notes)

        def unpadded(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (batch, -1))[:, :length]

        logits = self.lm_head(unpadded(hidden).flatten(0, 1)).unflatten(0, (batch, length))
        routes = {index: unpadded(note.routes) for index, note in enumerate(notes) if note.routes is not None}
        return Output(logits, routes if return_routes else None)
