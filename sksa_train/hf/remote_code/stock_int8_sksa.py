"""The runtime of a stock int8 model with experts, which transformers' own classes cannot load.

The export's config and tensors stay stock, for serving engines. Its `auto_map` names only a class of this file.
"""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import ConversionOps, MergeModulelist, WeightConverter, WeightRenaming

from sksa_train.families.registry import FAMILIES, STOCK_FAMILIES
from sksa_train.hf.remote_code.configuration_sksa import SksaConfig
from sksa_train.hf.remote_code.modeling_sksa import SksaForCausalLM


class _StackGateAndUp(ConversionOps):
    def convert(
        self, input_dict: dict[str, list[Tensor]], source_patterns: list[str], target_patterns: list[str], **_: Any
    ) -> dict[str, Tensor]:
        pairs = zip(*(input_dict[pattern] for pattern in source_patterns), strict=True)
        return {target_patterns[0]: torch.stack([x for pair in pairs for x in pair]).unflatten(0, (-1, 2))}


class _StockInt8(SksaForCausalLM):
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        naming = FAMILIES[cls.config_class.model_type].namings[0]
        assert naming.per_expert
        conversions = [WeightRenaming(f".{stored}.", f".{ours}.") for ours, stored in naming.renamed.items()]
        for suffix in ("_scale", ""):  # the first pattern that matches wins
            gate, up, down = (f".experts.*.{name}.weight{suffix}" for name in naming.per_expert)
            conversions.append(WeightConverter([gate, up], f".experts.gate_up_proj{suffix}", [_StackGateAndUp()]))
            conversions.append(WeightConverter([down], f".experts.down_proj{suffix}", [MergeModulelist()]))
        register_checkpoint_conversion_mapping(cls.__name__, conversions, overwrite=True)

    @classmethod
    def from_pretrained(cls, *args: Any, config: Any, **options: Any) -> Any:
        return super().from_pretrained(*args, config=SksaConfig.from_dict(config.to_dict()), **options)

    def save_pretrained(self, *args: Any, **options: Any) -> None:
        raise ValueError("a stock int8 model with experts cannot be saved again; copy its folder")


def __getattr__(name: str) -> type:
    """Int8MixtralForCausalLM and its like, made when asked for, since transformers imports each config on demand."""
    for family in STOCK_FAMILIES:
        if name == f"Int8{family.architecture}":
            attributes = {"config_class": getattr(transformers, family.config_class), "__module__": __name__}
            return globals().setdefault(name, type(name, (_StockInt8,), attributes))
    raise AttributeError(name)
