"""Checking an export against its source, and storing the sample for ports to other engines.

Both sides get the weights as the export's dtype holds them, and compute in fp32: routes are then
repeatable and the tolerance is tight. Only one layer's weights are in memory at a time.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

from sksa_train.checkpoint.pieces import Piece
from sksa_train.errors import UserError
from sksa_train.hf.configuration_sksa import SksaConfig
from sksa_train.hf.modeling_sksa import SksaForCausalLM
from sksa_train.hf.sources import Source
from sksa_train.hf.stock_experts import Weights, break_ties_like, loaded, open_by_layer
from sksa_train.hf.write_config import is_stock
from sksa_train.model.config import ModelConfig
from sksa_train.model.decoder import CausalLM

SAMPLE = Path("verification", "sample.safetensors")
_LONGEST, _STORED_POSITIONS = 16384, 16
_TOLERANCE = 1e-3  # of the largest logit
Experts = dict[int, Tensor]  # per MoE layer, [rows, top_k]


def sample_length(config: ModelConfig) -> int:
    """Long enough that windows slide, meta entries are read and indexers must choose."""
    needs = [48]
    for layer in config.layer_specs:
        if layer.window_chunks is not None:
            needs.append((layer.window_chunks + layer.group_size) * config.chunk_size)
        if layer.indexer:
            needs.append(layer.indexer.first_position_with(layer.indexer.top_k + 1))
    return min(max(needs) * 4 // 3 + 3, config.max_position_embeddings, _LONGEST)


def _load_layers_on_demand(model: Any, read: Callable[[str, Weights], Weights], device: torch.device) -> None:
    names = {module: name for name, module in model.named_modules()}
    for module in (model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head):
        resting = module.state_dict()

        def load(module: nn.Module, _: Any, resting: Weights = resting) -> None:
            weights = {key: x.to(device, torch.float32) for key, x in read(names[module], resting).items()}
            module.load_state_dict(weights, assign=True)

        def unload(module: nn.Module, *_: Any, resting: Weights = resting) -> None:
            module.load_state_dict(resting, assign=True)

        module.register_forward_pre_hook(load)
        module.register_forward_hook(unload)


def _watch_experts(model: Any) -> Experts:
    """Filled by the next forward."""
    experts: Experts = {}
    for index in model.model.config.expert_layers:
        model.model.layers[index].register_forward_hook(
            lambda layer, inputs, out, index=index: experts.update({index: inputs[2].experts})
        )
    return experts


def _results(logits: Tensor, routes: dict[int, Tensor], experts: Experts, positions: Tensor) -> Weights:
    results = {"logits": logits} | {f"routes.{layer}": x[:, positions] for layer, x in routes.items()}
    results |= {f"experts.{layer}": x[None, positions].sort().values.int() for layer, x in experts.items()}
    return {name: x.cpu() for name, x in results.items()}


def _from_source(source: Source, dtype: torch.dtype, ids: Tensor, positions: Tensor) -> tuple[Weights, Experts]:
    def read(module: str, like: Weights) -> Weights:
        if module == "lm_head" and source.config.tie_word_embeddings:
            module = "model.embed_tokens"
        weights = {key: torch.empty(x.shape, dtype=dtype) for key, x in like.items()}
        source.fill(Piece.whole(f"{module}.{key}", x) for key, x in weights.items())
        return weights

    with torch.device("meta"):
        model = CausalLM(source.config)
    if source.config.has_summaries:
        (row,) = read("model", {"summary_embedding": model.model.summary_embedding}).values()
        model.model.summary_embedding = nn.Parameter(row.to(ids.device, torch.float32))
    _load_layers_on_demand(model, read, ids.device)
    experts = _watch_experts(model)
    hidden, routes = model.model.read(ids, return_routes=True)
    return _results(model.lm_head(hidden[0, positions])[None], routes, experts, positions), experts


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    were_shown = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            transformers.logging.enable_progress_bar()


def _from_export(folder: Path, stock: bool, source_experts: Experts, ids: Tensor, positions: Tensor) -> Weights:
    read: Callable[[str, Weights], Weights] = lambda _, mapped: mapped  # noqa: E731
    experts: Experts = {}
    if not stock:
        config = SksaConfig.from_dict(json.loads((folder / "config.json").read_bytes()))
        model = loaded(SksaForCausalLM, folder, config=config, dtype="auto")
        experts = _watch_experts(model)
    elif source_experts:
        model, read = open_by_layer(folder)
        break_ties_like(model, source_experts)
    else:
        model = loaded(transformers.AutoModelForCausalLM, folder, dtype="auto")
    if stock:
        model.model.rotary_emb.to(ids.device)
    _load_layers_on_demand(model, read, ids.device)
    out = model(ids, use_cache=False, logits_to_keep=positions, **({} if stock else {"return_routes": True}))
    return _results(out.logits, out.get("routes") or {}, experts, positions)


@torch.no_grad()
def verify_export(source: Source, folder: Path, dtype: torch.dtype) -> None:
    device, length = torch.device("cuda" if torch.cuda.is_available() else "cpu"), sample_length(source.config)
    ids = torch.randint(source.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    positions = torch.linspace(0, length - 1, _STORED_POSITIONS).round().long().unique()
    inputs = ids.to(device), positions.to(device)
    expected, experts = _from_source(source, dtype, *inputs)
    if not expected["logits"].isfinite().all():
        raise UserError(f"nothing was exported, because the logits are not finite with weights in {dtype}")
    with _no_progress_bars():
        actual = _from_export(folder, is_stock(source.config), experts, *inputs)
    error = float((actual["logits"] - expected["logits"]).abs().max())
    if not error <= _TOLERANCE * float(expected["logits"].abs().max()):
        raise UserError(f"nothing was exported, because the result's logits differ from the source's by {error:.2g}")
    for name in () if is_stock(source.config) else expected:
        if name != "logits" and not (name in actual and actual[name].equal(expected[name])):
            raise UserError(f"nothing was exported, because the result's {name} differ from the source's")
    (folder / SAMPLE.parent).mkdir()
    save_file(expected | {"input_ids": ids, "positions": positions}, folder / SAMPLE)
