"""Writing a model as a Hugging Face folder."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from sksa_train.checkpoint.pieces import Piece
from sksa_train.errors import UserError
from sksa_train.hf.model_card import model_card
from sksa_train.hf.quantization_report import Report
from sksa_train.hf.quantize import Samples, quantize
from sksa_train.hf.runtimes import KSA, loadable_by
from sksa_train.hf.shipping import ship_code
from sksa_train.hf.sources import (
    EMBEDDING,
    HEAD,
    SUMMARY_EMBEDDING,
    HuggingFaceSource,
    Source,
    require_float,
    stored_shapes,
    stored_tensors,
)
from sksa_train.hf.tensor_names import namings, stored_pieces
from sksa_train.hf.write_config import (
    export_obstacle,
    model_type,
    write_config,
    write_int8_config,
    write_ksa_config,
)

SHARD_BYTES = 2 * 2**30


def export_model(
    source: Source,
    out: Path,
    dtype: torch.dtype | None = None,
    tokenizer: Any = None,
    for_ksa: bool = False,
    verify: bool = True,
    int8_samples: Samples | None = None,
) -> Report | None:
    """The folder appears whole or not at all, and memory is bounded by one shard and one layer.

    With `int8_samples` the result is W8A8, and the report says what that changed.
    """
    check_export(source, out, tokenizer, for_ksa, int8_samples is not None)
    out, dtype = out.resolve(), dtype or source.dtype
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            folder = Path(scratch) / "export"
            folder.mkdir()
            weights, report = quantize(source, dtype, int8_samples) if int8_samples else (source, None)
            _write_weights(weights, folder, dtype)
            _write_the_rest(source, folder, str(dtype).removeprefix("torch."), tokenizer, for_ksa, verify, report)
            if verify:
                from sksa_train.hf.verify import verify_export  # transformers' models are slow to import

                verify_export(weights, folder, dtype)
            _settle(folder)
            folder.rename(out)
    except (OSError, SafetensorError) as error:
        raise UserError(f"nothing was exported to {out}: {error}") from None
    return report


def check_export(source: Source, out: Path, tokenizer: Any, for_ksa: bool, int8: bool) -> None:
    require_float(source, "the source", "exported or quantised again")
    if obstacle := export_obstacle(source.config):
        raise UserError(f"this model cannot be exported: {obstacle}")
    if for_ksa and (obstacle := loadable_by(source.config, int8)[KSA]):
        raise UserError(f"KSA's runtime cannot run this model: {obstacle}. Export it without --target ksa")
    out = out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists; remove it or name another folder")
    if out == Path.cwd() or out.is_mount():
        raise UserError(f"an export would take the place of {out} itself; name a new folder inside it")
    if tokenizer is not None and len(tokenizer) > (size := source.config.vocab_size):
        raise UserError(f"the tokenizer has {len(tokenizer)} tokens, but the model has {size}; use its own tokenizer")


def _write_the_rest(
    source: Source, folder: Path, dtype: str, tokenizer: Any, for_ksa: bool, verify: bool, int8: Report | None
) -> None:
    config, inherited = source.config, inherited_generation_config(source)
    stated = source.file if isinstance(source, HuggingFaceSource) else {}
    keys = (f"{kind}_token_id" for kind in ("bos", "eos", "pad"))
    special = {key: getattr(tokenizer, key) if tokenizer is not None else stated.get(key) for key in keys}
    file = (write_ksa_config if for_ksa else write_int8_config if int8 else write_config)(config)
    _write_json(folder / "config.json", file | special | {"torch_dtype": dtype})
    _write_json(folder / "generation_config.json", special | inherited)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if "auto_map" in file and not for_ksa:
        ship_code(folder, file["auto_map"])
    n_parameters = sum(torch.Size(shape).numel() for shape in stored_shapes(config).values())
    (folder / "README.md").write_text(model_card(config, n_parameters, dtype, for_ksa, verify, int8))


def inherited_generation_config(source: Source) -> dict[str, Any]:
    """A Hugging Face model keeps its stop tokens and sampling defaults."""
    if not isinstance(source, HuggingFaceSource):
        return {}
    from transformers.utils import cached_file

    path = cached_file(source.name, "generation_config.json", _raise_exceptions_for_missing_entries=False)
    try:
        stated = json.loads(Path(path).read_bytes()) if path else {}
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    return {key: value for key, value in stated.items() if value is not None and not key.startswith("_")}


def _settle(folder: Path) -> None:
    """Every file is on disk before the folder gets its name, and as readable as the others."""
    mode = (folder / "config.json").stat().st_mode
    for path in filter(Path.is_file, folder.rglob("*")):
        path.chmod(mode)
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def _shards(tensors: dict[str, Tensor]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, tensor in tensors.items():
        if names and size + tensor.nbytes > SHARD_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += tensor.nbytes
    yield names


def _pieces_of(name: str, tensor: Tensor, vocab_size: int) -> Iterator[Piece]:
    yield Piece.whole(name, tensor[:vocab_size] if name in (EMBEDDING, HEAD) else tensor)
    if name == EMBEDDING and len(tensor) > vocab_size:
        yield Piece.whole(SUMMARY_EMBEDDING, tensor[vocab_size])


def _write_weights(source: Source, folder: Path, dtype: torch.dtype) -> None:
    stored, naming = stored_tensors(source.config, source.int8, dtype), namings(model_type(source.config))[0]
    shards = list(_shards(stored))
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        tensors = {name: torch.zeros_like(stored[name], device="cpu") for name in names}
        source.fill(piece for item in tensors.items() for piece in _pieces_of(*item, source.config.vocab_size))
        tensors = {x.name: x.data for item in tensors.items() for x in stored_pieces(Piece.whole(*item), naming)}
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
        del tensors
    total = sum(x.nbytes for x in stored.values())
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map})
