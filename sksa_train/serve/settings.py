"""vLLM's settings for an export: the defaults that differ from its own, and what is refused."""

from collections.abc import Iterator

import torch
from vllm.config import ModelConfig as ModelSettings
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from sksa_train.families.gpt_oss import GptOss
from sksa_train.families.qwen3_5 import Qwen35
from sksa_train.families.registry import read_config
from sksa_train.hf.files.block_scales import QUANTIZATION_KEY
from sksa_train.hf.remote_code.configuration_sksa import SksaConfig
from sksa_train.model.config import ModelConfig


def model_config(settings: ModelSettings) -> ModelConfig:
    """Of the export, with any `--hf-overrides`."""
    return read_config(settings.hf_config.to_dict())


def rename(settings: ModelSettings, architecture: str) -> None:
    """Have vLLM take a model for one of ours, after it has resolved it as a stock one."""
    keys = settings.hf_config.to_dict() | {"architectures": [architecture]}
    if (config := model_config(settings)).deltanet:  # vLLM chooses its recurrent kernels by these.
        keys |= {key: x for key, x in Qwen35().write_options(config).items() if key.endswith("head_dim")}
    settings.hf_config = settings.hf_text_config = SksaConfig.from_dict(keys)
    if QUANTIZATION_KEY in keys:  # `SksaConfig` hides it from transformers.
        setattr(settings.hf_config, QUANTIZATION_KEY, keys[QUANTIZATION_KEY])
    settings.model_arch_config = settings.get_model_arch_config()
    settings._model_info, settings._architecture = settings.registry.inspect_model_cls([architecture], settings)


def adopt(settings: ModelSettings) -> None:
    config = model_config(settings)
    if settings.hf_config.block_scales()[0]:  # They are decoded as they load, so vLLM's layers must not expect any.
        vars(settings.hf_config).pop(QUANTIZATION_KEY, None)
        settings.model_arch_config = settings.get_model_arch_config()
    if config.family == GptOss.model_type:  # By this vLLM writes and parses chats in that family's format, Harmony.
        settings.hf_config.model_type = GptOss.model_type
    if config.expert_layers and not config.moe.is_plain and current_platform.is_cuda():
        # Elsewhere PyTorch's grouped product copies its offsets to the host, which no CUDA graph can hold.
        has_kernel = settings.dtype == torch.bfloat16 and current_platform.get_device_capability().major in (9, 10)
        settings.enforce_eager |= not has_kernel
    if settings.original_max_model_len in (None, -1):
        # vLLM would multiply the length by a linear RoPE's factor. And a cached prefix must not depend on what follows
        # it, so LongRoPE's factors are those of `max_model_len`: as for vLLM's own Phi-3, by default the short ones.
        settings.max_model_len = min(settings.max_model_len, config.max_position_embeddings, *config.longrope_switches)


def fill_in_defaults(settings: VllmConfig) -> None:
    """Those that vLLM has for the stock model of the export's family."""
    if settings.model_config.is_hybrid and settings.cache_config.mamba_ssm_cache_dtype == "auto":
        settings.cache_config.mamba_ssm_cache_dtype = "float32"  # It would round the states after every step.
    if model_config(settings.model_config).family == GptOss.model_type:
        outputs = settings.structured_outputs_config
        outputs.reasoning_parser = outputs.reasoning_parser or "openai_gptoss"


def refuse_unsupported(settings: VllmConfig) -> None:
    if unsupported := list(_unsupported(settings)):
        raise ValueError(f"an export of sksa-train cannot be served with {', or with '.join(unsupported)}")


def _unsupported(settings: VllmConfig) -> Iterator[str]:
    model, parallel, config = settings.model_config, settings.parallel_config, model_config(settings.model_config)
    asked = {
        "speculative decoding (--speculative-config)": settings.speculative_config,
        "pipeline parallelism (--pipeline-parallel-size)": parallel.pipeline_parallel_size > 1,
        "context parallelism (--decode-context-parallel-size)": parallel.decode_context_parallel_size > 1,
        "context parallelism (--prefill-context-parallel-size)": parallel.prefill_context_parallel_size > 1,
        "micro-batches (--enable-dbo)": parallel.use_ubatching,
        # Ranks would exchange rows by their counts of tokens, which leave out the summary rows.
        "expert parallelism (--enable-expert-parallel)": parallel.enable_expert_parallel,
        "experts and data parallelism (--data-parallel-size)": config.expert_layers and parallel.data_parallel_size > 1,
        "a quantised cache (--kv-cache-dtype)": settings.cache_config.cache_dtype != "auto",
        "cache transfer (--kv-transfer-config)": settings.kv_transfer_config,
        "cache offloading (--kv-offloading-size)": settings.cache_config.kv_offloading_size,
        "adapters (--enable-lora); merge them into the export": settings.lora_config,
        "embeddings as input (--enable-prompt-embeds)": model.enable_prompt_embeds,
        "ReplaySSM (--use-replayssm)": settings.cache_config.use_replayssm,
        "pooling (--runner pooling)": model.runner_type == "pooling",
    }
    yield from (feature for feature, is_asked in asked.items() if is_asked)
    if config.num_key_value_heads % (tp := parallel.tensor_parallel_size):
        yield f"--tensor-parallel-size {tp}, which must divide its {config.num_key_value_heads} key heads"
