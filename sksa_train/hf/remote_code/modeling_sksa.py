"""The model as a `transformers` causal LM. Every export that is not a stock model ships this file."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, initialization
from transformers.modeling_outputs import CausalLMOutputWithPast

from sksa_train.families.frequencies import scaled_frequencies
from sksa_train.hf.remote_code.configuration_sksa import SksaConfig
from sksa_train.model.cache import Cache
from sksa_train.model.config import ModelConfig
from sksa_train.model.decoder import Decoder
from sksa_train.model.inference import read_batch
from sksa_train.model.layers.factory import Embedding, Factory, Linear
from sksa_train.model.layers.int8 import Int8Factory
from sksa_train.model.roles import declared_roles, named_tensors

# transformers renamed it within version 5.
CACHE_NAME = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
_UNSUPPORTED = ("inputs_embeds", "output_attentions", "output_hidden_states", "output_router_logits")


@dataclass
class SksaOutput(CausalLMOutputWithPast):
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


class _StoredDecoder(Decoder):
    """In the files, the summary embedding is the table's last row."""

    def __init__(self, config: ModelConfig, factory: Factory) -> None:
        super().__init__(config, factory)
        if config.has_summaries:
            del self.summary_embedding
            self.embed_tokens = Embedding(config.vocab_size + 1, config.hidden_size)

    def summary_row(self, device: torch.device) -> Tensor:
        # A lookup, because an offloaded table is only there during its own forward.
        return self.embed_tokens(torch.full((1,), self.config.vocab_size, device=device))


def _refuse_packing(mask: Tensor | None, position_ids: Tensor | None) -> None:
    if mask is not None and mask.dim() != 2:
        return  # refused with its shape by the decoder
    if mask is not None and (mask > 1).any():
        raise ValueError("attention_mask must hold 0 and 1; give each document a row of its own")
    if position_ids is not None and (length := position_ids.shape[-1]) > 1:
        restarts = position_ids.diff() != 1
        if mask is not None:
            real = mask[:, -length:].bool()
            restarts = restarts & real[:, 1:] & real[:, :-1]
        if restarts.any():
            raise ValueError("position_ids must be consecutive; give each document a row of its own")


class SksaForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = SksaConfig
    base_model_prefix = "model"
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}
    _no_split_modules: ClassVar = ["DecoderLayer"]
    _supports_sdpa = True  # accepted, since tools pass it; the model picks its own kernels

    def __init__(self, config: SksaConfig) -> None:
        super().__init__(config)
        shape = config.model_config()
        self.model = _StoredDecoder(shape, (Int8Factory if config.has_int8_weights() else Factory)(scaled_frequencies))
        self.lm_head = Linear(shape.hidden_size, shape.vocab_size + shape.has_summaries, bias=False)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        roles, fill = declared_roles(module), {"zeros": initialization.zeros_, "ones": initialization.ones_}
        for name, tensor in named_tensors(module):
            if "." not in name and name in roles and roles[name].start in fill:
                fill[roles[name].start](tensor)

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> nn.Module:
        if new_num_tokens not in (None, self.config.vocab_size):
            raise ValueError("the vocabulary cannot be resized: the summary embedding follows it in the table")
        return self.model.embed_tokens

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: SksaCache | None = None,
        past_key_values: SksaCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_routes: bool = False,
        return_dict: bool | None = None,
        backend: str = "auto",
        **kwargs: Any,
    ) -> Any:
        """Positions count a sequence's unmasked tokens, so padding on either side changes nothing."""
        for name in _UNSUPPORTED:
            if kwargs.get(name) is not None and kwargs[name] is not False:
                raise ValueError(f"{name} is not supported")
        if input_ids is None:
            raise ValueError("input_ids is required")
        _refuse_packing(attention_mask, position_ids)
        if len(set(getattr(self, "hf_device_map", {}).values()) - {"cpu", "disk"}) > 1:
            raise ValueError("a device_map over several GPUs is not supported; load the model on one")
        cache = past_key_values if cache is None else cache
        if not isinstance(cache, SksaCache):
            if cache is not None:
                raise ValueError(f"a {type(cache).__name__} does not fit this model; use the cache that it returns")
            if use_cache is None:
                use_cache = self.config.use_cache and not self.training and labels is None
            cache = SksaCache() if use_cache else None

        keep = logits_to_keep if isinstance(logits_to_keep, int) else 0
        hidden, routes = read_batch(self.model, input_ids, attention_mask, cache, keep, return_routes, backend=backend)
        if isinstance(logits_to_keep, Tensor):
            hidden = hidden[:, logits_to_keep]
        vocab_size = self.config.vocab_size
        logits = self.lm_head(hidden.flatten(0, 1))[:, :vocab_size].contiguous().unflatten(0, hidden.shape[:2])
        loss = None if labels is None else self.loss_function(logits, labels, vocab_size, **kwargs)
        out = SksaOutput(loss=loss, logits=logits, routes=routes if return_routes else None, **{CACHE_NAME: cache})
        return out.to_tuple() if return_dict is False else out

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], generation_mode: Any, *args: Any, **kwargs: Any
    ) -> None:
        if generation_mode == "assisted_generation" or generation_config.is_assistant:
            raise ValueError("assisted generation is not supported: the cache cannot take tokens back")
        inherited = self.generation_config.cache_implementation  # it chose the source's cache, and changes no token
        if generation_config.cache_implementation not in (None, "dynamic", inherited):
            raise ValueError("cache_implementation is not supported: the model has a cache of its own")
        if model_kwargs.get(CACHE_NAME) is None and generation_config.use_cache is not False:
            mask = model_kwargs.get("attention_mask")
            padding = 0 if mask is None else (mask == 0).sum(-1).cpu().numpy()
            model_kwargs[CACHE_NAME] = SksaCache(generation_config.max_length, padding)
