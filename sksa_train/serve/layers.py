"""vLLM's tensor-parallel and quantised layers, and the factory that builds our model from them."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from sksa_train.families.frequencies import scaled_frequencies
from sksa_train.model.config import ModelConfig
from sksa_train.model.context import LayerState
from sksa_train.model.feed_forward.experts import Experts
from sksa_train.model.layers.factory import Factory
from sksa_train.model.layers.int8 import Int8Arithmetic, Int8Experts
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.model.sections import MoeConfig


class _TensorParallelGroup(TensorParallel):
    """`sum` has nothing to do, as vLLM's layers add up their own results."""

    def __init__(self) -> None:
        self.group = get_tp_group()
        self.size, self.rank = self.group.world_size, self.group.rank_in_group

    def gather(self, x: Tensor, dim: int) -> Tensor:
        return self.group.all_gather(x.contiguous(), dim)


def _as_chosen(gating_output: Tensor, topk: int, **_: Any) -> Any:
    return gating_output.topk(topk)


class FusedExperts(nn.Module):
    """Our router has chosen. vLLM's is handed the weights, which are 0 for every other expert."""

    def __init__(self, settings: VllmConfig, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.count, self.most_rows = config.moe.experts, settings.scheduler_config.max_num_batched_tokens
        self.fused = FusedMoEFactory(
            num_experts=self.count,
            top_k=config.moe.top_k,
            hidden_size=config.hidden_size,
            intermediate_size=config.moe.intermediate_size,
            renormalize=False,
            custom_routing_function=_as_chosen,
            quant_config=settings.quant_config,
            prefix=f"model.layers.{layer}.mlp.experts",
        )

    def forward(self, x: Tensor, weights: Tensor, state: LayerState) -> Tensor:
        assert state.experts is not None
        by_expert = weights.new_zeros(len(x), self.count).scatter_(1, state.experts, weights)
        # vLLM sizes its buffers for tokens, and summary rows come on top of those.
        parts = zip(x.split(self.most_rows), by_expert.split(self.most_rows), strict=True)
        outs = [self.fused(hidden_states=rows, router_logits=chosen) for rows, chosen in parts]
        return outs[0] if len(outs) == 1 else torch.cat(outs)

    def load(self, name: str, stacked: Tensor) -> Iterator[nn.Parameter]:
        """From a tensor of an export, such as `gate_up_proj` or `down_proj_scale`. Yields what it has filled."""
        projection, is_scale, _ = name.partition("_scale")
        parts = {"down": stacked} if projection == "down_proj" else {"gate": stacked[:, 0], "up": stacked[:, 1]}
        owner = self.fused.routed_experts
        named = (
            (f"{expert}.{part}_proj.weight{is_scale}", matrix)
            for part, matrices in parts.items()
            for expert, matrix in enumerate(matrices)
        )
        yield from (getattr(owner, filled) for filled in owner.load_weights(named))


class _OwnExperts(Experts):
    """For gpt-oss's, which each of vLLM's kernels wants laid out in another way. Like those, it sums over the ranks."""

    def forward(self, x: Tensor, weights: Tensor, state: LayerState) -> Tensor:
        return get_tp_group().all_reduce(super().forward(x, weights, state))


class _OwnInt8Experts(Int8Experts):
    def forward(self, x: Any, weights: Tensor, state: LayerState) -> Tensor:
        return get_tp_group().all_reduce(super().forward(Int8Arithmetic().operand(x, "auto"), weights, state))


class ServingFactory(Factory):
    """An int8 export's layers round their own inputs, so the arithmetic between them stays in floating point."""

    def __init__(self, settings: VllmConfig, config: ModelConfig) -> None:
        super().__init__(scaled_frequencies)
        self.settings, self.config, self.tp = settings, config, _TensorParallelGroup()
        self._expert_layers, self._numbers = iter(config.expert_layers), count()
        self.delta_net = self._recurrent_block

    def _options(self, bias: bool, quantized: bool = True) -> dict[str, Any]:
        quantization = self.settings.quant_config if quantized else None
        name = f"model.projection_{next(self._numbers)}"
        return {"bias": bias, "return_bias": False, "quant_config": quantization, "prefix": name}

    def new_column(self, n_in: int, n_out: int, bias: bool, quantized: bool) -> nn.Module:
        return ColumnParallelLinear(n_in, n_out, **self._options(bias, quantized))

    def new_row(self, n_in: int, n_out: int, bias: bool) -> nn.Module:
        return RowParallelLinear(n_in, n_out, **self._options(bias))

    def new_whole(self, n_in: int, n_out: int, bias: bool) -> nn.Module:
        return ReplicatedLinear(n_in, n_out, **self._options(bias))

    def new_embedding(self, vocab_size: int, width: int) -> nn.Module:
        return VocabParallelEmbedding(vocab_size, width)

    def new_experts(self, moe: MoeConfig, hidden_size: int) -> nn.Module:
        layer = next(self._expert_layers)
        if moe.is_plain:
            return FusedExperts(self.settings, self.config, layer)
        return (_OwnInt8Experts if self.settings.quant_config else _OwnExperts)(moe, hidden_size, self.tp)

    def _recurrent_block(self, config: ModelConfig, layer: int, _: Factory) -> nn.Module:
        from sksa_train.serve.recurrent import ServedDeltaNet  # It brings many kernels, which others need not import.

        return ServedDeltaNet(self.settings, config, layer)
