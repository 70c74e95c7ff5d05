"""The inputs that `gpu_check` times: the published settings, or a miniature for the interpreter."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.routes import random_indexer
from sksa_train.model.attention.patterns.routed import (
    candidates_for,
    sparse_visibility,
)
from sksa_train.model.attention.patterns.summarised import Summarised
from sksa_train.model.config import DsaConfig, IndexerConfig, SksaConfig
from sksa_train.model.sequence.view import View
from sksa_train.ops.attention.function import attend
from sksa_train.ops.runtime.probes import drifting_indexer
from sksa_train.ops.select.function import select_routes
from sksa_train.ops.visibility import Candidates, Indexer, Visibility

CHUNK = 8
_MIXED_SHARES = (0.47, 0.003, 0.21, 0.02, 0.11, 0.05, 0.007)  # and the rest


class Heads(NamedTuple):
    query: int
    kv: int
    group_size: int  # C-KSA's G in the published model with these heads


class Scale(NamedTuple):
    tokens: int
    dim: int
    heads: tuple[Heads, ...]
    window_chunks: int
    sksa: SksaConfig
    dsa: DsaConfig
    repeats: int
    device: torch.device
    dtype: torch.dtype


_PUBLISHED_HEADS = (Heads(16, 16, 128), Heads(32, 8, 32))
PUBLISHED = Scale(
    131072, 128, _PUBLISHED_HEADS, 128, SksaConfig(), DsaConfig(), 2, torch.device("cuda"), torch.bfloat16
)
_TINY_INDEXER = {"budget": 16, "heads": 2, "head_dim": 16, "query_rank": 8, "rope_dim": 8}
_TINY_INDEXERS = SksaConfig(local_window=8, **_TINY_INDEXER), DsaConfig(**_TINY_INDEXER)
TINY = Scale(64, 16, (Heads(2, 1, 2),), 1, *_TINY_INDEXERS, 1, torch.device("cpu"), torch.bfloat16)
SHORT_DOCUMENTS = "32 equal documents"


@dataclass(frozen=True)
class Workload:
    scale: Scale
    heads: Heads
    layer: str = "S-KSA"
    routes: str = "drifting"
    pack: str = "one document"

    def __str__(self) -> str:
        routes = [f"{self.routes} routes"] * self.is_indexed
        return ", ".join([f"{self.layer} {self.heads.query}/{self.heads.kv}", *routes, self.pack])

    @property
    def is_indexed(self) -> bool:
        return self.layer in ("S-KSA", "DSA")

    @property
    def indexer_config(self) -> IndexerConfig:
        return self.scale.dsa if self.layer == "DSA" else self.scale.sksa

    @cached_property
    def lengths(self) -> list[int]:
        if self.pack == SHORT_DOCUMENTS:
            length = max(CHUNK, self.scale.tokens // 32)
            return [length] * (self.scale.tokens // length)
        shares = () if self.pack == "one document" else _MIXED_SHARES
        lengths = [n for share in shares if (n := int(share * self.scale.tokens) // CHUNK * CHUNK)]
        return [*lengths, self.scale.tokens - sum(lengths)]

    @cached_property
    def view(self) -> View:
        return View(self.lengths, CHUNK, self.scale.device)

    @cached_property
    def candidates(self) -> Candidates:
        return candidates_for(self.view, self.indexer_config)

    @cached_property
    def indexer(self) -> Indexer:
        scale, own = self.scale, self.indexer_config
        make = drifting_indexer if self.routes == "drifting" else random_indexer
        sizes = (scale.tokens, scale.tokens // own.block_size, own.heads, own.head_dim)
        return make(*sizes, scale.device, scale.dtype, own.block_size)

    def select(self) -> Tensor:
        own = self.indexer_config
        return select_routes(self.indexer, self.candidates, own.top_k, own.sink_blocks, "triton")

    @property
    def _pattern(self) -> Summarised:
        pools = self.layer == "C-KSA"
        return Summarised(CHUNK, self.scale.window_chunks, self.heads.group_size if pools else 1, mass_correction=pools)

    @cached_property
    def visibility(self) -> Visibility:
        if self.is_indexed:
            return sparse_visibility(self.view, self.indexer_config, self.select())
        return self._pattern.visibility(self.view)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """Query, key and value."""
        scale, n_keys = self.scale, self.scale.tokens
        if not self.is_indexed:
            n_keys = sum(self.view.reach(stream).size for stream in self._pattern.keys.streams)
        torch.manual_seed(0)
        sizes = [(scale.tokens, self.heads.query), *[(n_keys, self.heads.kv)] * 2]
        return tuple(
            torch.randn(*size, scale.dim, device=scale.device, dtype=scale.dtype, requires_grad=True) for size in sizes
        )

    @cached_property
    def grad(self) -> Tensor:
        return torch.randn_like(self.inputs[0])

    @property
    def softmax_scale(self) -> float:
        return self.scale.dim**-0.5

    def attend(self, *inputs: Tensor, deterministic: bool = False) -> Tensor:
        """Builds its plans on every call, as a layer does."""
        return attend(*inputs, self.visibility, self.softmax_scale, "triton", deterministic).out
