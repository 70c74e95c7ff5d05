"""The decoder with the arguments and results of a `transformers` base model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import noop_context_fn
from transformers.modeling_outputs import BaseModelOutputWithPast

from sksa_train.families.frequencies import scaled_frequencies
from sksa_train.families.recurrence import gated_delta_rule
from sksa_train.hf.remote_code.configuration_sksa import SksaConfig
from sksa_train.hf.remote_code.fine_tuning_sksa import carry_loss
from sksa_train.model.cache import Cache
from sksa_train.model.context import Losses
from sksa_train.model.decoder import Decoder
from sksa_train.model.inference import packed_lengths, read_batch
from sksa_train.model.layers.factory import Embedding, Factory
from sksa_train.model.layers.int8 import Int8Factory

# transformers renamed it within version 5.
CACHE_NAME = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"
_UNSUPPORTED = ("output_attentions", "output_router_logits")


@dataclass
class BackboneOutput(BaseModelOutputWithPast):
    routes: dict[int, Tensor] | None = None  # per S-KSA or DSA layer, int32 [B, T, K]


class SksaCache(Cache):
    """With the methods that `generate` calls."""

    is_compileable = is_croppable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.columns

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.reorder(beam_idx.tolist())

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self.lengths)).repeat_interleave(repeats))


class SksaBackbone(Decoder):
    """In the files, the summary embedding is the table's last row."""

    gradient_checkpointing = False  # transformers sets both of these.
    _gradient_checkpointing_func: Callable[..., Any]

    def __init__(self, settings: SksaConfig) -> None:
        config = settings.model_config()
        super().__init__(
            config, (Int8Factory if settings.has_int8_weights() else Factory)(scaled_frequencies, gated_delta_rule)
        )
        self.settings = settings
        if config.has_summaries:
            del self.summary_embedding
            self.embed_tokens = Embedding(config.vocab_size + 1, config.hidden_size)

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def summary_row(self, device: torch.device) -> Tensor:
        # A lookup, because an offloaded table is only there during its own forward.
        return self.embed_tokens(torch.full((1,), self.config.vocab_size, device=device))

    def indexers(self) -> dict[str, nn.Module]:
        """By their names within the backbone."""
        blocks: list[Any] = [self.layers[index].self_attn for index in self.config.indexers]
        names = [f"layers.{x.index}.self_attn.{x.indexer_class.stored_as}" for x in blocks]
        return {name: self.get_submodule(name) for name in names}

    def checkpointed(self, layer: nn.Module, *inputs: Any) -> tuple[Tensor, Losses]:
        # The reentrant kind would lose the KL's gradient. The selective kind replays operations by their order, and
        # recompute skips those whose results the layer's state has. Adapters' dropout needs the random state kept.
        return self._gradient_checkpointing_func(layer, *inputs, use_reentrant=False, context_fn=noop_context_fn)

    def forward(  # type: ignore[override]
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: SksaCache | None = None,
        past_key_values: SksaCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        return_routes: bool = False,
        return_dict: bool | None = None,
        backend: str = "auto",
        columns_to_keep: int = 0,
        kl_into: list[Tensor] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Positions count a document's unmasked tokens, so padding on either side changes nothing.

        A caller that adds the indexers' KL to its loss gets it in `kl_into`. Otherwise the hidden states carry it.
        """
        for name in _UNSUPPORTED:
            if kwargs.get(name):
                raise ValueError(f"{name} is not supported")
        if "sparse" in kwargs:  # The model of `load_model` takes it.
            raise ValueError("to attend densely, pass sksa_apply_sparse_attention=False to from_pretrained")
        if input_ids is not None and inputs_embeds is None:
            inputs = input_ids
        elif inputs_embeds is not None and input_ids is None:
            inputs = inputs_embeds.to(self.norm.weight.dtype)
        else:
            raise ValueError("pass either input_ids or inputs_embeds")
        if attention_mask is not None and attention_mask.dim() == 2 and (attention_mask > 1).any():
            raise ValueError("attention_mask must hold 0 and 1; pack documents through position_ids")
        lengths = None
        if position_ids is not None and inputs.dim() > 1 and inputs.shape[1] > 1:
            lengths = packed_lengths(position_ids, attention_mask, *inputs.shape[:2])

        learns = self.training and torch.is_grad_enabled()
        recompute, kl = learns and self.gradient_checkpointing, learns and self._teaches_indexers()
        cache = past_key_values if cache is None else cache
        if cache is None:
            if use_cache is None:
                use_cache = self.settings.use_cache and not self.training and lengths is None
            cache = SksaCache() if use_cache and not (recompute or kl) else None
        elif not isinstance(cache, SksaCache):
            raise ValueError(f"a {type(cache).__name__} does not fit this model; use the cache that it returns")
        elif recompute or kl:
            raise ValueError("a cache cannot be continued in training with gradient checkpointing or the indexers' KL")

        if output_hidden_states is None:
            output_hidden_states = self.settings.output_hidden_states
        keep = 0 if output_hidden_states else columns_to_keep
        options = {"backend": backend, "recompute": recompute, "kl": kl, "keep_inputs": output_hidden_states}
        read = read_batch(self, inputs, attention_mask, cache, keep, return_routes, lengths=lengths, **options)
        hidden = read.hidden
        if read.kl is not None and kl_into is not None:
            kl_into.append(read.kl)
        elif read.kl is not None:
            hidden = carry_loss(hidden, self.settings.indexer_kl_weight * read.kl)
        out = BackboneOutput(
            last_hidden_state=hidden,
            hidden_states=(*read.layer_inputs, hidden) if output_hidden_states else None,
            routes=read.routes if return_routes else None,
            **{CACHE_NAME: cache},
        )
        return out.to_tuple() if return_dict is False else out

    def _teaches_indexers(self) -> bool:
        if not self.settings.indexer_kl_weight:
            return False
        if not any(x.requires_grad for indexer in self.indexers().values() for x in indexer.parameters()):
            raise ValueError(
                "indexer_kl_weight is set, but the indexers are frozen; "
                "pass it to from_pretrained and leave them trainable, or set it to 0"
            )
        return True
