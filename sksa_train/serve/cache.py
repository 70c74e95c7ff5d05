"""Our streams as vLLM's cache layers: how each is allocated, and which of them share a block table."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup, KVCacheLayerConfig, KVCacheLayout

from sksa_train.serve.pages.layout import PagedStream, block_tokens

_BLOCK_TOKENS = 64  # Smaller blocks make long tables, and larger ones waste more in each window.
_MOST_GROUPS = 16  # Each has a block table, which the scheduler and every step must look after.
_WORTHWHILE = 0.95  # of a request's memory with fewer groups
LayerConfigs = dict[str, KVCacheLayerConfig]


class _Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, *args: Any, **options: Any) -> None:  # vLLM's is abstract.
        super().__init__(*args, **options)

    def build(self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any) -> Any:
        """The views plan for themselves, from lengths and tables that the runner keeps in persistent buffers."""
        return common_attn_metadata


class _Backend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "SKSA_PAGES"

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("the model attends by itself")

    @staticmethod
    def get_builder_cls() -> type[_Builder]:
        return _Builder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return _BLOCK_TOKENS

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.BLNHC,)  # A block holds its layers' pages side by side, so their sizes may differ.


class CacheLayer(nn.Module, AttentionLayerBase):
    kv_cache: Tensor  # [blocks, 1, items, width], once vLLM has allocated it
    supports_dcp = False

    def __init__(self, stream: PagedStream, all_streams: list[PagedStream]) -> None:
        super().__init__()
        self.stream, self.all_streams, self.kv_cache = stream, all_streams, torch.empty(0)
        # vLLM takes the one number among a name's parts for the layer's index.
        self.name = f"model.layers.{stream.layer}.{stream.array.name}_{stream.array.streams.index(stream.stream)}"

    def get_attn_backend(self) -> type[AttentionBackend]:
        return _Backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        spec = AttentionSpec(
            block_size=block_tokens(self.all_streams, vllm_config.cache_config.block_size),
            tokens_per_state=self.stream.stream.unit,
            num_kv_heads=1,
            head_size=self.stream.width,
            head_size_v=0,
            dtype=vllm_config.model_config.dtype,
        )
        if self.stream.window is None:
            return FullAttentionManager.layer_config(spec)
        return SlidingWindowManager.layer_config(spec, sliding_window=self.stream.window)


def cache_groups(settings: VllmConfig, layers: LayerConfigs) -> list[KVCacheGroup]:
    """Only layers with the same window can share a table, and a block of any group costs as much as the widest's.

    So wide groups are split, as far as that saves memory for a request of the full length.
    """
    by_window: dict[Any, LayerConfigs] = defaultdict(dict)
    for name, layer in layers.items():
        by_window[layer.manager_config][name] = layer

    def memory(groups: list[KVCacheGroup]) -> int:
        blocks = sum(group.max_allocated_blocks_per_request(settings) for group in groups)
        return blocks * max(group.page_size_bytes for group in groups)

    best = [KVCacheGroup.from_layers(alike) for alike in by_window.values()]
    widths = {math.ceil(group.page_size_bytes / n) for group in best for n in range(1, _MOST_GROUPS + 1)}
    for width in sorted(widths, reverse=True):
        groups = [group for alike in by_window.values() for group in _split(alike, width)]
        if len(groups) <= _MOST_GROUPS and memory(groups) < _WORTHWHILE * memory(best):
            best = groups
    return best


def _split(layers: LayerConfigs, width: int) -> list[KVCacheGroup]:
    """Into groups of about this many bytes a block, or less: the largest pages first, each to the emptiest group."""
    sizes = {name: layer.spec.page_size_bytes for name, layer in layers.items()}
    groups: list[list[str]] = [[] for _ in range(min(len(sizes), math.ceil(sum(sizes.values()) / width)))]
    filled = [0] * len(groups)
    for name in sorted(sizes, key=lambda x: -sizes[x]):
        emptiest = filled.index(min(filled))
        groups[emptiest].append(name)
        filled[emptiest] += sizes[name]
    return [KVCacheGroup.from_layers({name: layers[name] for name in names}) for names in groups]
