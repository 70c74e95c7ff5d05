"""Copying the model's own source files into an export, flattened as `trust_remote_code` needs them."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from sksa_train.families.sksa import Sksa
from sksa_train.hf.files.int8_config import is_int8
from sksa_train.model.config import ModelConfig

_WRAPPERS = "hf.remote_code."  # An `auto_map` names these modules, so they keep their own names.
_CONFIGURATION = _WRAPPERS + "configuration_sksa"
_PACKAGE = Path(__file__).parents[2]
_OWN_IMPORT = re.compile(r"^( *)from sksa_train\.([\w.]+) import (.*)", re.MULTILINE)
_TRITON_IMPORTS = re.compile(r"(?:^(?:import|from) triton\b.*\n)+", re.MULTILINE)


def _flat_name(module: str) -> str:
    return module.removeprefix(_WRAPPERS) if module.startswith(_WRAPPERS) else "sksa_" + module.replace(".", "_")


def _source_text(module: str) -> str:
    path = _PACKAGE.joinpath(*module.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")


def _hidden_from_transformers(imports: re.Match[str]) -> str:
    lines = "".join(f"    {line}\n" for line in imports[0].splitlines())
    return f"try:  # outside a try, transformers would demand it on a CPU too\n{lines}except ImportError:\n    raise\n"


def _rewritten(unneeded: Collection[str], found: re.Match[str]) -> str:
    indent, module, names = found.groups()
    if module in unneeded:
        return f"{indent}{names.replace(',', ' =')} = None  # This model needs no {module}."
    return f"{indent}from .{_flat_name(module)} import {names}"


def unneeded_modules(config: ModelConfig, file: Mapping[str, Any]) -> set[str]:
    """For the export with this `config.json`. No override can make it need one, since each goes with weights."""
    needs = {
        ("families.registry",): file["model_type"] != Sksa.model_type,
        ("model.attention.mla", "ops.latent.launcher"): config.mla,
        ("model.delta_net", "families.recurrence"): "recurrent" in config.kinds,
        ("model.feed_forward.experts", "model.feed_forward.router"): config.expert_layers,
        ("model.layers.int8",): is_int8(file),
    }
    return {module for modules, is_needed in needs.items() if not is_needed for module in modules}


def ship_code(folder: Path, classes: Iterable[str], unneeded: Collection[str] = ()) -> None:
    """The wrappers that an `auto_map` names, and what they import. Nothing but import statements changes."""
    waiting, seen = {_WRAPPERS + name.partition(".")[0] for name in classes}, set(unneeded)
    while waiting:
        module = waiting.pop()
        seen.add(module)
        text = _source_text(module)
        waiting |= {found[2] for found in _OWN_IMPORT.finditer(text)} - seen
        text = _OWN_IMPORT.sub(partial(_rewritten, unneeded), text)
        # transformers ties a model class to its config's class, which two exports share if that file is the same.
        text += f"\n# Left out of this export: {', '.join(sorted(unneeded))}.\n" * (module == _CONFIGURATION)
        (folder / f"{_flat_name(module)}.py").write_text(_TRITON_IMPORTS.sub(_hidden_from_transformers, text), "utf-8")
