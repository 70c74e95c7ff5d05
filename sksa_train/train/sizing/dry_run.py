"""A stage's real forward and backward on the meta device, where tensors have sizes and no values.

The operators take their Triton path there, with its real scratch buffers, and skip the launches.
Without values there is no routing, so experts are taken to be evenly loaded.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext
from sksa_train.model.decoder import CausalLM
from sksa_train.model.roles import tensors_with_roles
from sksa_train.model.tensors import tensor_specs
from sksa_train.parallel.mesh import Mesh
from sksa_train.recipe.schema import Recipe
from sksa_train.train.batches import Counts, Pack
from sksa_train.train.losses.objective import Objective, Request
from sksa_train.train.planning.job import StagePlan
from sksa_train.train.sizing.allocations import Allocations
from sksa_train.train.sizing.silent_mesh import Collective, silent_mesh
from sksa_train.train.stage_model import context_for, stage_model


class MicroBatch:
    """Documents of given lengths, ready for a stage's forward and backward on one rank."""

    def __init__(
        self, recipe: Recipe, stage: StagePlan, mesh: Mesh, dtype: torch.dtype, lengths: Sequence[int], **options: Any
    ) -> None:
        self.lm = stage_model(stage, mesh, dtype)
        for parameter in self.lm.parameters():
            if parameter.requires_grad:
                # ZeRO takes each gradient away as it arrives.
                parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
        tokens = np.zeros(sum(lengths), np.int64)
        self.stage, self.pack = stage, Pack(np.array(lengths), tokens, tokens)
        self.context: ForwardContext = context_for(recipe, stage, stage.first_step, self.pack, mesh, **options)

    def train(self, measure_lm: bool = True) -> None:
        n = len(self.pack.tokens)
        counts = Counts(n, n, dict.fromkeys(self.stage.config.routed_layers, n))
        Objective(self.lm)(self.pack, Request(self.context, self.stage.spec.losses, counts, measure_lm), {}).backward()


class Footprint(NamedTuple):
    """Of one micro-batch on the busiest rank."""

    activations: int  # bytes at their peak, with scratch
    sent: dict[str, float]  # bytes, by group


class WeightCounts(NamedTuple):
    """Elements in a tensor-parallel slice."""

    parameters: int
    trained: int


def count_weights(stage: StagePlan, tp: int) -> tuple[WeightCounts, WeightCounts]:
    """Those outside the experts, and those of all experts."""
    config, copies = _one_layer_of_each_kind(stage.config)
    with silent_mesh(tp, 1) as (mesh, _):
        lm = stage_model(replace(stage, config=config), mesh, torch.float32)
    specs, sizes = tensor_specs(config), np.zeros((2, 2), np.int64)
    for name, tensor, role in tensors_with_roles(lm):
        size = tensor.numel() * copies.get(specs[name].layer, 1)
        sizes[int(role.per_expert)] += size, size * tensor.requires_grad
    shared, experts = sizes.tolist()
    return WeightCounts(*shared), WeightCounts(*experts)


def dry_run(recipe: Recipe, stage: StagePlan, tp: int, cp: int, dtype: torch.dtype, ep: int = 1) -> Footprint:
    """On full-length documents. One layer of each kind runs, and stands for the others like it."""
    config, copies = _one_layer_of_each_kind(stage.config)
    shallow = replace(stage, config=config)
    # Rank 0 holds a document's last segment, so it reads the most keys.
    with silent_mesh(tp, cp, ep=ep) as (mesh, trace):
        batch = MicroBatch(recipe, shallow, mesh, dtype, [stage.seq_len] * recipe.micro_batch_size, backend="auto")
        layers = _ByLayer(batch.lm, trace)
        with layers.memory:
            batch.train()
        layers.enter(None)

    # What outlives backward is the view's, and all layers share it.
    kept = [found for storage, found in layers.after_forward.items() if storage not in layers.memory.live]
    activations = layers.memory.peak + sum(size * (copies.get(owner, 1) - 1) for size, owner in kept)
    sent = dict.fromkeys(("tp", "cp", "ep"), 0.0)
    for collective, owner in zip(trace, layers.senders, strict=True):
        sent[collective.group] += collective.sent * copies.get(owner, 1)
    return Footprint(activations, sent)


def _one_layer_of_each_kind(config: ModelConfig) -> tuple[ModelConfig, dict[Any, int]]:
    """That model, and how many layers each of its own stands for."""
    layers = Counter(config.layer_specs)
    return config.with_only_layers([*map(config.layer_specs.index, layers)]), dict(enumerate(layers.values()))


class _ByLayer:
    """Says which layer made each allocation and each collective, in forward and in backward."""

    def __init__(self, lm: CausalLM, trace: list[Collective]) -> None:
        self.memory, self.trace = Allocations(), trace
        self.senders: list[Any] = []
        self.after_forward: dict[Any, Any] = {}
        for index, layer in enumerate(lm.model.layers):
            layer.register_forward_pre_hook(lambda *_, index=index: self.enter(index))
            layer.register_forward_hook(partial(self._leave_layer, index))
        lm.model.norm.register_forward_pre_hook(self._leave_last_layer)

    def enter(self, layer: int | None) -> None:
        self.senders += [self.memory.owner] * (len(self.trace) - len(self.senders))
        self.memory.owner = layer

    def _leave_layer(self, index: int, layer: Any, inputs: Any, outputs: tuple[Tensor, dict[str, Tensor]]) -> None:
        for output in (outputs[0], *outputs[1].values()):
            if output.requires_grad:
                output.register_hook(lambda _: self.enter(index))

    def _leave_last_layer(self, *_: Any) -> None:
        self.enter(None)
        self.after_forward = dict(self.memory.live)
