"""The known families: which one reads a `config.json`, and as which one a model is exported."""

from dataclasses import fields, replace
from typing import Any

from sksa_train.errors import UserError
from sksa_train.families.deepseek_v3 import DeepseekV3, Glm4MoeLite
from sksa_train.families.deepseek_v32 import DeepseekV32, GlmMoeDsa
from sksa_train.families.family import Family, StockFamily
from sksa_train.families.gemma3 import Gemma3
from sksa_train.families.gpt_oss import GptOss
from sksa_train.families.keys.checks import Keys
from sksa_train.families.keys.rope import write_rope, yarn_slope
from sksa_train.families.ksa import Ksa
from sksa_train.families.llama import Llama
from sksa_train.families.mistral import Ministral, Mistral
from sksa_train.families.mixtral import Mixtral
from sksa_train.families.phi3 import Phi3
from sksa_train.families.qwen2 import Qwen2
from sksa_train.families.qwen3 import Qwen3
from sksa_train.families.qwen3_5 import Qwen35, Qwen35Moe
from sksa_train.families.qwen3_moe import Qwen3Moe
from sksa_train.families.sksa import Sksa
from sksa_train.families.smollm3 import SmolLM3
from sksa_train.model.attention.kinds import LayerSpec
from sksa_train.model.config import ModelConfig
from sksa_train.model.sections import RopeConfig

# A model that records no family is exported as the first of these that computes it.
STOCK_FAMILIES: tuple[StockFamily, ...] = (
    Qwen3(),
    Llama(),
    Qwen3Moe(),
    Mixtral(),
    Qwen2(),
    Phi3(),
    SmolLM3(),
    Gemma3(),
    Mistral(),
    Ministral(),
    DeepseekV3(),
    Glm4MoeLite(),
    DeepseekV32(),
    GlmMoeDsa(),
    Qwen35(),
    Qwen35Moe(),
    GptOss(),
)
FAMILIES: dict[str, Family] = {
    name: family for family in (*STOCK_FAMILIES, Sksa(), Ksa()) for name in (family.model_type, *family.aliases)
}
# For each multimodal type, the usual type of its language model.
WRAPPERS = {wrapper: family.model_type for family in STOCK_FAMILIES for wrapper in family.wrappers}

# These change no result of a stock model, or else its layers' specs hold what they say.
_NOT_COMPARED = (
    *("family", "max_position_embeddings", "sparse", "summary", "sksa", "dsa"),
    *("layers", "indexer_layers", "sliding_window", "recurrent_layers", "rope", "sliding_rope", "rope_layers", "moe"),
)


def family_of(file: Keys) -> Family:
    if not isinstance(model_type := file.get("model_type"), str) or model_type not in FAMILIES:
        raise UserError(f"model_type {model_type!r} is not supported; use one of {', '.join([*FAMILIES, *WRAPPERS])}")
    return FAMILIES[model_type]


def read_config(file: Keys) -> ModelConfig:
    return family_of(file).read_config(file)


def export_family(config: ModelConfig, int8: bool = False) -> Family:
    """The model's own family if that computes it, or else another stock one that does, or else our own type."""
    possible = (x for x in STOCK_FAMILIES if x.has_indexers == config.is_converted and (x.has_int8_form or not int8))
    candidates = sorted(possible, key=lambda family: family.model_type != config.family)
    return next((family for family in candidates if _computes(family, config)), FAMILIES[Sksa.model_type])


def is_stock(config: ModelConfig, int8: bool = False) -> bool:
    return isinstance(export_family(config, int8), StockFamily)


def _computes(family: StockFamily, config: ModelConfig) -> bool:
    """It does if transformers reads the same model from what the family writes. So no family lists what it lacks."""
    try:
        return _computation(read_config(family.write(config))) == _computation(config)
    except UserError:
        return False


def _computation(config: ModelConfig) -> dict[str, Any]:
    """What two configs have in common exactly if they compute the same."""
    values = {item.name: getattr(config, item.name) for item in fields(config) if item.name not in _NOT_COMPARED}
    values["layers"] = [
        (_keys_read(x, config), x.rope and _rotation(x.rope), x.has_experts) for x in config.layer_specs
    ]
    values["softmax_scale"] = _rounded(config.attention_scale)
    values["attention_output_bias"] = config.attention_bias and config.attention_output_bias
    values["deltanet"] = config.deltanet if "recurrent" in config.kinds else None
    if config.expert_layers:
        values["moe"] = replace(config.moe, layers=1)
    if len(config.expert_layers) == config.num_hidden_layers:
        del values["intermediate_size"], values["mlp_bias"]
    return values


def _rounded(value: float) -> float:
    """To about fp32's digits, since some families write a scale through other numbers."""
    return float(f"{value:.7g}")


def _rotation(rope: RopeConfig) -> dict[str, Any]:
    if rope.type == "yarn":
        rope = replace(rope, attention_factor=_rounded(rope.attention_factor or 1 + yarn_slope(rope.factor)))
    return write_rope(rope)


def _keys_read(layer: LayerSpec, config: ModelConfig) -> Any:
    """An indexer's training changes nothing here, nor does a rank that MLA's query latent overrules."""
    if layer.routed is None:
        return layer.pattern
    return replace(layer.routed, start="random", kl_on_sinks=True, query_rank=1), layer.reuses_routes, config.sparse
