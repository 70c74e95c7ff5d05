"""Recurrent layers in vLLM: its own Gated DeltaNet, with its kernels and its cache of states, in place of ours."""

from collections.abc import Iterator
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from sksa_train.families.qwen3_5 import Qwen35
from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext, LayerState, Losses

# vLLM joins these, and names each by its place among them.
JOINED = {
    "in_proj_qkvz": ["in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
}
_CONVOLUTIONS = ("conv_q", "conv_k", "conv_v")


class ServedDeltaNet(nn.Module):
    def __init__(self, settings: VllmConfig, config: ModelConfig, layer: int) -> None:
        super().__init__()
        common = {"hidden_size": config.hidden_size, "hidden_act": "silu", "rms_norm_eps": config.rms_norm_eps}
        keys = SimpleNamespace(**common, **Qwen35().write_options(config))
        self.theirs = QwenGatedDeltaNetAttention(keys, settings, f"model.layers.{layer}.linear_attn")
        self._waiting: dict[str, Tensor] = {}

    def forward(self, x: Tensor, context: ForwardContext, state: LayerState) -> tuple[Tensor, Losses]:
        return self.theirs(x), Losses()

    def load(self, name: str, tensor: Tensor) -> Iterator[nn.Parameter]:
        """From a tensor of an export, by its name within the block. Yields a parameter once all of it is filled."""
        module, _, own_name = name.partition(".")
        groups = JOINED | {"conv1d": list(_CONVOLUTIONS)}
        if (joined := next((key for key, members in groups.items() if module in members), None)) is None:
            parts, parameter = [tensor], self.theirs.get_parameter(name)
        else:
            self._waiting[name] = tensor
            if not all(f"{member}.{own_name}" in self._waiting for member in groups[joined]):
                return
            parts = [self._waiting.pop(f"{member}.{own_name}") for member in groups[joined]]
            parameter = self.theirs.get_parameter(f"{joined}.{own_name}")
        getattr(parameter, "weight_loader", default_weight_loader)(parameter, torch.cat(parts))
        yield parameter
