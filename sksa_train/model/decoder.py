"""The decoder that every family shares. Its tensors are named as in an export of our own type."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sksa_train.model.attention.block import Attention
from sksa_train.model.cache import Cache
from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext, LayerState, Losses, SharedRoutes
from sksa_train.model.delta_net import GatedDeltaNet
from sksa_train.model.feed_forward.mlp import MLP
from sksa_train.model.feed_forward.router import MixtureOfExperts
from sksa_train.model.inference import read_batch
from sksa_train.model.layers.factory import TABLE, Factory
from sksa_train.model.layers.norms import ResidualNorm, RMSNorm
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.model.roles import Role, declare
from sksa_train.ops.lm_loss import VocabularyShard, vocabulary_losses
from sksa_train.ops.matmul import linear


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig, index: int, factory: Factory) -> None:
        super().__init__()
        width, eps, zero_centered = config.hidden_size, config.rms_norm_eps, config.zero_centered_norms
        self.input_layernorm = ResidualNorm(width, eps, factory.arithmetic, zero_centered)
        is_recurrent = config.layer_specs[index].kind == "recurrent"
        self.mixer_name = "linear_attn" if is_recurrent else "self_attn"  # of the block that mixes rows
        mixer = (factory.delta_net or GatedDeltaNet) if is_recurrent else Attention
        self.add_module(self.mixer_name, mixer(config, index, factory))
        # As in Llama, this is the norm before the feed-forward block.
        self.post_attention_layernorm = ResidualNorm(width, eps, factory.arithmetic, zero_centered)
        self.mlp = (MixtureOfExperts if config.layer_specs[index].has_experts else MLP)(config, factory)
        self.attention_output_norm = RMSNorm(width, eps, zero_centered) if config.output_norms else None
        self.mlp_output_norm = RMSNorm(width, eps, zero_centered) if config.output_norms else None

    def forward(self, hidden: Tensor, context: ForwardContext, state: LayerState) -> tuple[Tensor, Losses]:
        hidden, normed = self.input_layernorm(hidden, None, context.backend)
        update, losses = getattr(self, self.mixer_name)(normed, context, state)
        if self.attention_output_norm:
            update = self.attention_output_norm(update)
        hidden, normed = self.post_attention_layernorm(hidden, update, context.backend)
        update = self.mlp(normed, context, state, losses)
        return hidden + (self.mlp_output_norm(update) if self.mlp_output_norm else update), losses


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig, factory: Factory) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = factory.embedding(config.vocab_size, config.hidden_size)
        if config.has_summaries:
            self.summary_embedding = nn.Parameter(torch.empty(config.hidden_size))
            declare(self, summary_embedding=Role("embedding", group="summary"))
        self.layers = nn.ModuleList(DecoderLayer(config, index, factory) for index in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, config.zero_centered_norms)

    def summary_row(self, device: torch.device) -> Tensor:
        return self.summary_embedding

    def new_states(self) -> list[LayerState]:
        states, shared = [], dict[str, SharedRoutes | None]()
        for spec in self.config.layer_specs:
            if not spec.reuses_routes:
                shared[spec.kind] = SharedRoutes() if spec.lends_routes else None
            states.append(LayerState(shared=shared[spec.kind]))
        return states

    def forward(self, tokens: Tensor, context: ForwardContext, states: list[LayerState]) -> tuple[Tensor, list[Losses]]:
        return self.read_rows(tokens, context, states)

    def read_rows(
        self, tokens: Tensor, context: ForwardContext, states: list[LayerState]
    ) -> tuple[Tensor, list[Losses]]:
        """From the tokens of the view's text rows to their final hidden states [rows, E], and each layer's losses.

        Embeddings [rows, E] can stand for the tokens. An export's `forward` takes transformers' arguments instead.
        """
        hidden = tokens if tokens.is_floating_point() else self.embed_tokens(tokens)
        if self.config.has_summaries and not context.as_dense_model:
            n_summaries = len(context.view.last_positions(context.view.chunk_size))
            hidden = torch.cat([hidden, self.summary_row(tokens.device).expand(n_summaries, -1)])
        if self.config.scale_embeddings:  # Gemma was trained with the scale rounded to the model's dtype.
            hidden = hidden * torch.tensor(self.config.hidden_size**0.5, dtype=hidden.dtype, device="cpu").item()
        losses = []
        for layer, state in zip(self.layers, states, strict=True):
            if context.keep_inputs:
                state.input = hidden[: len(tokens)]
            if context.recompute and torch.is_grad_enabled():
                result = self.checkpointed(layer, hidden, context, state)
            else:
                result = layer(hidden, context, state)
            hidden = result[0]
            losses.append(result[1])
        return self.norm(hidden[: len(tokens)]), losses

    def checkpointed(self, layer: nn.Module, *inputs: Any) -> tuple[Tensor, Losses]:
        return checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False)


class Head(nn.Module):
    def __init__(self, weight: nn.Parameter, vocab_size: int, tp: TensorParallel) -> None:
        super().__init__()
        self.weight, self.vocab_size, self.tp = weight, vocab_size, tp
        declare(self, weight=TABLE)

    def forward(self, hidden: Tensor, labels: Tensor | None = None, **options: Any) -> Any:
        """This rank's logits; or, with labels, the `vocabulary_losses`, which never hold them all."""
        hidden = self.tp.enter(hidden)
        if labels is None:
            return linear(hidden, self.weight)
        first = self.tp.rank * len(self.weight)
        shard = VocabularyShard(first, max(0, self.vocab_size - first), lambda x: self.tp.gather(x[None], 0))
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
    """It is built with empty weights. `sksa_train.load_model` and the trainer fill them."""

    def __init__(self, config: ModelConfig, factory: Factory | None = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.config, factory = config, factory or Factory()
        with _default_dtype(dtype or torch.get_default_dtype()):
            self.model = Decoder(config, factory)
            tied = config.tie_word_embeddings
            table = self.model.embed_tokens if tied else factory.embedding(config.vocab_size, config.hidden_size)
        self.lm_head = Head(cast(nn.Parameter, table.weight), config.vocab_size, factory.tp)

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
        hidden, routes, *_ = read_batch(
            self.model, input_ids, attention_mask, cache, logits_to_keep, return_routes, sparse, backend=backend
        )
        logits = self.lm_head(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
        return Output(logits, routes if return_routes else None)
