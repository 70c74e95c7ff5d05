"""Copying the model's own source files into an export, flattened as `trust_remote_code` needs them."""

import re
from collections.abc import Mapping
from pathlib import Path

AUTO_MAP = {"AutoConfig": "configuration_sksa.SksaConfig", "AutoModelForCausalLM": "modeling_sksa.SksaForCausalLM"}
_PACKAGE = Path(__file__).parents[1]
_OWN_IMPORT = re.compile(r"^( *)from sksa_train\.([\w.]+) import", re.MULTILINE)
_TRITON_IMPORTS = re.compile(r"(?:^(?:import|from) triton\b.*\n)+", re.MULTILINE)


def _flat_name(module: str) -> str:
    return module.removeprefix("hf.") if module.endswith("_sksa") else "sksa_" + module.replace(".", "_")


def _hidden_from_transformers(imports: re.Match[str]) -> str:
    lines = "".join(f"    {line}\n" for line in imports[0].splitlines())
    return f"try:  # outside a try, transformers would demand it on a CPU too\n{lines}except ImportError:\n    raise\n"


def ship_code(folder: Path, auto_map: Mapping[str, str]) -> None:
    """The wrapper that `auto_map` names, and all that it imports. Nothing but import statements changes."""
    waiting, shipped = {f"hf.{name.partition('.')[0]}" for name in auto_map.values()}, set()
    while waiting:
        module = waiting.pop()
        shipped.add(module)
        text = _PACKAGE.joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8")
        waiting |= {found[2] for found in _OWN_IMPORT.finditer(text)} - shipped
        text = _OWN_IMPORT.sub(lambda found: f"{found[1]}from .{_flat_name(found[2])} import", text)
        (folder / f"{_flat_name(module)}.py").write_text(_TRITON_IMPORTS.sub(_hidden_from_transformers, text), "utf-8")
