"""Writing a model as a Hugging Face folder."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from sksa_train.checkpoint.pieces import Piece
from sksa_train.errors import UserError
from sksa_train.families.ksa import Ksa
from sksa_train.families.registry import export_family
from sksa_train.hf.carried.files import GENERATION, SPECIAL_IDS, Carried
from sksa_train.hf.carried.origin import carried_by
from sksa_train.hf.carried.tokenizer import check_fits, files_of, under_model_type
from sksa_train.hf.export.config import export_obstacle, write_config, write_int8_config
from sksa_train.hf.export.model_card import model_card
from sksa_train.hf.export.runtimes import KSA, loadable_by
from sksa_train.hf.files.folder import CONFIG, json_bytes, write_files
from sksa_train.hf.files.hub import is_hub_model
from sksa_train.hf.files.tensor_names import EMBEDDING, HEAD, SUMMARY_EMBEDDING, stored_pieces
from sksa_train.hf.remote_code.shipping import ship_code
from sksa_train.hf.sources import CheckpointSource, Source, require_float, stored_shapes, stored_tensors
from sksa_train.model.config import ModelConfig

SHARD_BYTES = 2 * 2**30


class QuantizationReport(Protocol):
    def lines(self, with_origins: bool) -> Iterator[str]: ...


def export_model[Report: QuantizationReport](
    source: Source,
    out: Path,
    dtype: torch.dtype | None = None,
    tokenizer: Any = None,
    for_ksa: bool = False,
    verify: bool = True,
    quantizer: Callable[[Source, torch.dtype], tuple[Source, Report]] | None = None,
    swap_tokenizer: bool = False,
) -> Report | None:
    """The folder appears whole or not at all, and memory is bounded by one shard and one layer.

    A `quantizer` gives the int8 weights to write, and a report of what that changed. `tokenizer` is the source's
    own, unless the source carries none or `swap_tokenizer` is set.
    """
    check_export(source, out, tokenizer, for_ksa, quantizer is not None)
    out, dtype = out.resolve(), dtype or source.dtype
    carried = carried_by(source)
    if tokenizer is not None and (swap_tokenizer or not carried.tokenizer):
        carried = carried.with_tokenizer(tokenizer, files_of(tokenizer))
    carried = replace(carried, licence=carried.licence | _base_model(source))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as scratch:
            folder = Path(scratch) / "export"
            folder.mkdir()
            weights, report = quantizer(source, dtype) if quantizer else (source, None)
            _write_weights(weights, folder, dtype)
            _write_the_rest(source.config, carried, tokenizer, folder, dtype, for_ksa, verify, report)
            if verify:
                from sksa_train.hf.export.verify import verify_export  # transformers' models are slow to import

                verify_export(weights, folder, dtype)
            _settle(folder)
            folder.rename(out)
    except (OSError, SafetensorError) as error:
        raise UserError(f"nothing was exported to {out}: {error}") from None
    return report


def _base_model(source: Source) -> dict[str, str]:
    """Only a hub name: a path would mean nothing to others, and may be private."""
    state = source.checkpoint.state if isinstance(source, CheckpointSource) else {}
    name = state.get("identity", {}).get("init") or getattr(source, "name", None)
    return {"base_model": name} if name and is_hub_model(name) else {}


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
    if tokenizer is not None:
        check_fits(tokenizer, source.config.vocab_size)


def _write_the_rest(
    config: ModelConfig,
    carried: Carried,
    tokenizer: Any,
    folder: Path,
    dtype: torch.dtype,
    for_ksa: bool,
    verify: bool,
    int8: QuantizationReport | None,
) -> None:
    special = dict.fromkeys(SPECIAL_IDS) | carried.special_ids  # left out, a stock class would assume its own
    if isinstance(pad := special["pad_token_id"], int) and pad >= config.vocab_size:
        special["pad_token_id"] = None  # transformers' embedding refuses an id that it has no row for
    file = Ksa().write(config) if for_ksa else write_int8_config(config) if int8 else write_config(config)
    n_parameters = sum(torch.Size(shape).numel() for shape in stored_shapes(config).values())
    stored_as = str(dtype).removeprefix("torch.")
    figures = list(int8.lines(with_origins=False)) if int8 else None
    card = model_card(config, n_parameters, stored_as, for_ksa, verify, figures, carried.licence)
    tokenizer_files, choosing = under_model_type(carried.tokenizer, tokenizer, file["model_type"])
    written = {CONFIG: json_bytes(file | special | choosing | {"torch_dtype": stored_as}), "README.md": card.encode()}
    write_files(folder, {GENERATION: json_bytes({})} | carried.files | tokenizer_files | written)
    classes = file.get("auto_map", {})
    ship_code(folder, [classes["AutoConfig"]] if for_ksa else classes.values())


def _settle(folder: Path) -> None:
    """Every file is on disk before the folder gets its name, and as readable as the others."""
    mode = (folder / CONFIG).stat().st_mode
    for path in filter(Path.is_file, folder.rglob("*")):
        path.chmod(mode)
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _shards(tensors: dict[str, Tensor], in_files: Callable[[str, Tensor], Iterator[Piece]]) -> Iterator[list[str]]:
    """Tensors that the files join into one stay together."""
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        groups[next(in_files(name, tensor)).name].append(name)
    names: list[str] = []
    size = 0
    for group in groups.values():
        added = sum(tensors[name].nbytes for name in group)
        if names and size + added > SHARD_BYTES:
            yield names
            names, size = [], 0
        names += group
        size += added
    yield names


def _joined(pieces: Iterable[Piece]) -> dict[str, Tensor]:
    """A tensor that is one piece is not copied."""
    tensors: dict[str, Tensor] = {}
    for piece in pieces:
        if piece.data.shape == piece.shape:
            tensors[piece.name] = piece.data
            continue
        if piece.name not in tensors:
            tensors[piece.name] = piece.data.new_empty(piece.shape)
        tensors[piece.name][piece.slices] = piece.data
    return tensors


def _pieces_of(name: str, tensor: Tensor, vocab_size: int) -> Iterator[Piece]:
    yield Piece.whole(name, tensor[:vocab_size] if name in (EMBEDDING, HEAD) else tensor)
    if name == EMBEDDING and len(tensor) > vocab_size:
        yield Piece.whole(SUMMARY_EMBEDDING, tensor[vocab_size])


def _write_weights(source: Source, folder: Path, dtype: torch.dtype) -> None:
    stored, naming = stored_tensors(source.config, source.int8, dtype), export_family(source.config).namings[0]
    shapes = {name: tuple(x.shape) for name, x in stored.items()}

    def in_files(name: str, tensor: Tensor) -> Iterator[Piece]:
        return stored_pieces(Piece.whole(name, tensor), naming, shapes)

    shards = list(_shards(stored, in_files))
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        tensors = {name: torch.zeros_like(stored[name], device="cpu") for name in names}
        source.fill(piece for item in tensors.items() for piece in _pieces_of(*item, source.config.vocab_size))
        tensors = _joined(piece for name in names for piece in in_files(name, tensors.pop(name)))
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
        del tensors
    total = sum(x.nbytes for x in stored.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_bytes(json_bytes(index))
