"""An export's `config.json`, and the models that the format cannot hold."""

from typing import Any

from sksa_train.families.keys.versions import EXPERTS_AND_INT8_VERSION, VERSION_KEY
from sksa_train.families.registry import export_family, is_stock
from sksa_train.hf.files.int8_config import QUANTIZATION_KEY, write_quantization
from sksa_train.hf.files.tensor_names import EMBEDDING, HEAD, named_shapes
from sksa_train.hf.sources import stored_shapes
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


def write_int8_config(config: ModelConfig) -> dict[str, Any]:
    """`ignore` names each projection that has no scale, as the files do. A tied head is one, though not stored."""
    family = export_family(config)
    shapes = named_shapes(stored_shapes(config, int8=True), family.namings[0])
    matrices = {name for name, shape in shapes.items() if name.endswith(".weight") and len(shape) == 2}
    kept = {name for name in matrices - {EMBEDDING} | {HEAD} if f"{name}_scale" not in shapes}
    file = family.write(config)
    file[QUANTIZATION_KEY] = write_quantization(name.removesuffix(".weight") for name in kept)
    file[VERSION_KEY] = max(file[VERSION_KEY], EXPERTS_AND_INT8_VERSION)
    if config.expert_layers and is_stock(config):
        file["auto_map"] = {"AutoModelForCausalLM": f"stock_int8_sksa.Int8{family.architecture}"}
    return file
