"""W8A8 for vLLM's linear and expert layers: each row is rounded to int8 by its largest value, as on a GPU."""

from functools import cache

import torch
from vllm.model_executor.kernels.linear import register_linear_kernel
from vllm.model_executor.kernels.linear.int8.base import Int8LinearKernel
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.platforms import PlatformEnum

from vllm_test_platform.operators import mix_experts


def product(x, weight, weight_scale):
    scale = x.float().abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    rounded = (x / scale).round().to(torch.int8)
    return (torch._int_mm(rounded, weight.T) * scale * weight_scale.flatten()).to(x.dtype)


class TorchInt8Linear(Int8LinearKernel):
    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    @classmethod
    def can_implement(cls, config):
        return config.is_channelwise and config.input_symmetric and not config.is_static_input_scheme, "not our W8A8"

    def process_weights_after_loading(self, layer):
        pass

    def apply_weights(self, layer, x, bias=None):
        out = product(x, *self._get_layer_params(layer)[:2])
        return out if bias is None else out + bias


class TorchInt8Experts(cpu_moe.CPUExpertsInt8):
    @staticmethod
    def _supports_current_device():
        return True

    is_supported_config = staticmethod(FusedMoEExperts.is_supported_config)  # Any width will do.

    def process_weights_after_loading(self, layer):
        pass

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, *_, **__):
        first, second = (
            lambda expert, rows, w=w, scale=scale: product(rows, w[expert], scale[expert])
            for w, scale in ((w1, self.w1_scale), (w2, self.w2_scale))
        )
        output.copy_(mix_experts(hidden_states, topk_weights, topk_ids, first, second))


@cache
def register_kernels():
    register_linear_kernel(TorchInt8Linear, PlatformEnum.CPU, "int8")
    cpu_moe.CPUExpertsInt8 = TorchInt8Experts  # vLLM has no registry for these.
