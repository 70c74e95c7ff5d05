"""The served model of an export with recurrent layers. vLLM asks its class how large their states are."""

from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import (
    MambaStateCopyFuncCalculator,
    MambaStateDtypeCalculator,
    MambaStateShapeCalculator,
)
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid

from sksa_train.serve.model import ServedModel
from sksa_train.serve.recurrent import JOINED
from sksa_train.serve.settings import model_config


class ServedHybridModel(ServedModel, HasInnerState, IsHybrid):
    packed_modules_mapping: ClassVar = JOINED  # By this an int8 export's `ignore` reaches the joined projections.

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> Any:
        sizes = model_config(vllm_config.model_config).deltanet
        assert sizes
        heads = (sizes.key_heads, sizes.value_heads, sizes.key_dim, sizes.value_dim)
        tp = vllm_config.parallel_config.tensor_parallel_size
        return MambaStateShapeCalculator.gated_delta_net_state_shape(tp, *heads, sizes.conv_size)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> tuple[torch.dtype, ...]:
        cache = vllm_config.cache_config
        dtypes = (vllm_config.model_config.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype)
        return MambaStateDtypeCalculator.gated_delta_net_state_dtype(*dtypes)

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        return MambaStateCopyFuncCalculator.gated_delta_net_state_copy_func()
