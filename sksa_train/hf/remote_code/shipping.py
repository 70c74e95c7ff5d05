"""Copying the model's own source files into an export, flattened as `trust_remote_code` needs them."""

import re
from collections.abc import Iterable
from pathlib import Path

_WRAPPERS = "hf.remote_code."  # An `auto_map` names these modules, so they keep their own names.
_PACKAGE = Path(__file__).parents[2]
_OWN_IMPORT = re.compile(r"^( *)from sksa_train\.([\w.]+) import", re.MULTILINE)
_TRITON_IMPORTS = re.compile(r"(?:^(?:import|from) triton\b.*\n)+", re.MULTILINE)


def _flat_name(module: str) -> str:
    return module.removeprefix(_WRAPPERS) if module.startswith(_WRAPPERS) else "sksa_" + module.replace(".", "_")


def _source_text(module: str) -> str:
    path = _PACKAGE.joinpath(*module.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")


def _hidden_from_transformers(imports: re.Match[str]) -> str:
    lines = "".join(f"    {line}\n" for line in imports[0].splitlines())
    return f"try:  # outside a try, transformers would demand it on a CPU too\n{lines}except ImportError:\n    raise\n"


def ship_code(folder: Path, classes: Iterable[str]) -> None:
    """The wrappers that an `auto_map` names, and all that they import. Nothing but import statements changes."""
    waiting, shipped = {_WRAPPERS + name.partition(".")[0] for name in classes}, set()
    while waiting:
        module = waiting.pop()
        shipped.add(module)
        text = _source_text(module)
        waiting |= {found[2] for found in _OWN_IMPORT.finditer(text)} - shipped
        text = _OWN_IMPORT.sub(lambda found: f"{found[1]}from .{_flat_name(found[2])} import", text)
        (folder / f"{_flat_name(module)}.py").write_text(_TRITON_IMPORTS.sub(_hidden_from_transformers, text), "utf-8")
