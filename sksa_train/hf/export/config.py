"""An export's `config.json`, and the models that the format cannot hold."""

from collections.abc import Mapping, Sequence
from typing import Any

from sksa_train.families.keys.versions import EXPERTS_AND_INT8_VERSION, VERSION_KEY
from sksa_train.families.registry import export_family, is_stock
from sksa_train.hf.files.block_scales import QUANTIZATION_KEY
from sksa_train.hf.files.int8_config import write_quantization
from sksa_train.hf.files.tensor_names import float_modules
from sksa_train.model.config import ModelConfig


def export_obstacle(config: ModelConfig) -> str | None:
    """Why the format cannot hold this model, with the fix."""
    if config.summary.mix_coeff:
        return (
            f"model.summary.mix_coeff is {config.summary.mix_coeff:g}, so summary rows still have projections of "
            "their own; add a stage with `anneal_steps` to bring it to 0"
        )
    if "sksa" in config.kinds and config.chunk_size != 8:
        return f"model.summary.chunk_size is {config.chunk_size}, and the S-KSA format needs 8"
    if "sksa" in config.kinds and config.sksa.sink_tokens and config.sksa.budget < 8:
        return f"model.sksa.budget is {config.sksa.budget}, and with sinks the S-KSA format needs at least 8"
    return None


def write_config(config: ModelConfig) -> dict[str, Any]:
    return export_family(config).write(config)


def write_int8_config(config: ModelConfig, shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """`shapes` are those of the files' tensors, by which `ignore` names each projection that has no scale."""
    family = export_family(config, int8=True)
    file: dict[str, Any] = family.write(config) | {
        QUANTIZATION_KEY: write_quantization(float_modules(shapes, "_scale"))
    }
    file[VERSION_KEY] = max(file[VERSION_KEY], EXPERTS_AND_INT8_VERSION)
    if config.expert_layers and is_stock(config, int8=True):
        file["auto_map"] = {"AutoModelForCausalLM": f"stock_int8_sksa.Int8{family.architecture}"}
    return file
