"""A stock MoE export in transformers' own classes, for checking it.

transformers stacks each layer's experts as it loads them, which would put the whole model in memory.
So it is handed one layer's tensors at a time.
"""

import copy
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from sksa_train.errors import UserError
from sksa_train.hf.layerwise import NamedTensors

_TIE = 1e-4  # of the largest router logit


def loaded(model_class: Any, folder: Path | None, **options: Any) -> Any:
    """`from_pretrained`, with no tensor missing or left over."""
    model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    _refuse(report)
    return model


def _refuse(report: dict[str, Any]) -> None:
    if faults := {kind: names for kind, names in report.items() if names}:
        raise UserError(f"nothing was exported, because transformers found {faults} in the result")


def open_by_layer(folder: Path) -> tuple[Any, Callable[[str, NamedTensors], NamedTensors]]:
    """The model without weights, and a reader of one module's."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):  # its grouped products would refuse sizes that are not aligned
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    files = json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"]

    def read(module: str, like: NamedTensors) -> NamedTensors:
        prefix = "model.embed_tokens." if module == "lm_head" and config.tie_word_embeddings else f"{module}."
        names = [name for name in files if name.startswith(prefix)]
        weights: NamedTensors = {}
        for file in {files[name] for name in names}:
            with safe_open(folder / file, "pt") as tensors:
                weights |= {x.removeprefix(prefix): tensors.get_tensor(x) for x in names if files[x] == file}
        if "mlp.gate.weight" in like:
            weights = _stacked(model.model, weights)
        _refuse({"missing_keys": like.keys() - weights.keys(), "unexpected_keys": weights.keys() - like.keys()})
        return weights

    return model.eval(), read


def _stacked(decoder: Any, layer: NamedTensors) -> NamedTensors:
    config = copy.deepcopy(decoder.config)
    config.update({"num_hidden_layers": 1, "mlp_only_layers": [], "vocab_size": 1, "pad_token_id": None})
    row = torch.zeros(config.hidden_size)
    weights = {f"layers.0.{name}": x for name, x in layer.items()}
    weights |= {"embed_tokens.weight": row[None], "norm.weight": row}
    return loaded(type(decoder), None, config=config, state_dict=weights, dtype=torch.float32).layers[0].state_dict()


def break_ties_like(model: Any, experts: dict[int, Tensor]) -> None:
    """Among experts that score the same up to rounding, the routers take these: [rows, top_k] per layer.

    A deep model makes thousands of choices, and one that rounding turns would fail a true export.
    """

    def choose(wanted: Tensor, router: Any, inputs: Any, out: tuple[Tensor, Tensor, Tensor]) -> Any:
        logits, weights, chosen = out
        if wanted.shape != chosen.shape:
            return out
        scores, order = logits.gather(1, wanted).sort(descending=True)
        tied = (logits.gather(1, chosen) - scores).abs().amax(1, keepdim=True) <= _TIE * logits.abs().max()
        return logits, weights, torch.where(tied, wanted.gather(1, order), chosen)

    for index, layer in enumerate(model.model.layers):
        if index in experts and hasattr(layer.mlp, "gate"):
            layer.mlp.gate.register_forward_hook(partial(choose, experts[index].long()))
