"""What vLLM calls in each of its processes, whatever it serves. So the model is imported only once an export is met."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig, PreTrainedConfig

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

SUPPORTED = "0.36"  # The cache's interfaces change from one release to the next.
_ARCHITECTURES = {"sksa": "SksaForCausalLM", "ksa": "KsaForCausalLM"}
_HYBRID = "SksaHybridForCausalLM"  # An export with recurrent layers is renamed to this.


def _is_supported() -> bool:
    return version("vllm").startswith(f"{SUPPORTED}.")


class _ExportConfig(PreTrainedConfig):
    """It stands for `SksaConfig`, which vLLM then takes from this package and not from the export's own code."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> PreTrainedConfig:
        if not _is_supported():
            raise RuntimeError(f"sksa-train serves its exports in vLLM {SUPPORTED}.x, and this is {version('vllm')}")
        from transformers import AutoModelForCausalLM

        from sksa_train.hf.remote_code.modeling_sksa import SksaConfig, SksaForCausalLM

        # Otherwise transformers would tie this class to the first export's code, which has only what that one needs.
        AutoModelForCausalLM.register(SksaConfig, SksaForCausalLM, exist_ok=True)
        return SksaConfig.from_dict(config_dict, **options)


class _Export:
    """vLLM shows its settings to such a class before it starts any worker."""

    @staticmethod
    def verify_and_update_model_config(settings: "ModelConfig") -> None:
        from sksa_train.serve.settings import adopt, model_config, rename

        if "recurrent" in model_config(settings).kinds:
            rename(settings, _HYBRID)
        adopt(settings)

    @staticmethod
    def verify_and_update_config(settings: "VllmConfig") -> None:
        from sksa_train.serve.settings import fill_in_defaults, refuse_unsupported

        refuse_unsupported(settings)
        fill_in_defaults(settings)


class _Qwen3:
    """Kuaishou's models, and early exports for their runtime, call themselves Qwen3, which would run and be wrong."""

    @staticmethod
    def verify_and_update_model_config(settings: "ModelConfig") -> None:
        if getattr(settings.hf_config, "use_summary_attention", False):
            from sksa_train.serve.settings import adopt, rename

            rename(settings, _ARCHITECTURES["ksa"])
            adopt(settings)

    @staticmethod
    def verify_and_update_config(settings: "VllmConfig") -> None:
        pass


def register() -> None:
    for model_type in _ARCHITECTURES:
        config_class = type("ExportConfig", (_ExportConfig,), {"model_type": model_type})
        AutoConfig.register(model_type, config_class, exist_ok=True)
    if not _is_supported():
        return
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    MODELS_CONFIG_MAP.setdefault("Qwen3ForCausalLM", _Qwen3)
    classes = dict.fromkeys(_ARCHITECTURES.values(), "model:ServedModel") | {_HYBRID: "hybrid:ServedHybridModel"}
    for architecture, served_by in classes.items():
        MODELS_CONFIG_MAP[architecture] = _Export
        if architecture not in ModelRegistry.get_supported_archs():
            ModelRegistry.register_model(architecture, f"sksa_train.serve.{served_by}")
