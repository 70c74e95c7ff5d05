"""The source files that an export carries, flattened."""

import ast
import importlib
import sys
from pathlib import Path

import sksa_train
from sksa_train.families.sksa import AUTO_MAP
from sksa_train.hf.remote_code.shipping import _flat_name, ship_code

PACKAGE = Path(sksa_train.__file__).parent


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." * node.level + (node.module or "")


def test_no_two_modules_get_one_flat_name():
    modules = [".".join(path.relative_to(PACKAGE).with_suffix("").parts) for path in PACKAGE.rglob("*.py")]
    assert len(set(map(_flat_name, modules))) == len(modules)


def test_every_shipped_file_imports_from_the_others_alone(tmp_path, monkeypatch):
    """Kernels too, which a CPU never reaches through the model."""
    (folder := tmp_path / "flattened").mkdir()
    ship_code(folder, AUTO_MAP.values())
    shipped = {path.stem for path in folder.iterdir()}
    assert {"sksa_ops_attention_function", "sksa_ops_attention_kernels", "sksa_ops_int8_kernels"} <= shipped
    for path in folder.iterdir():
        for module in imported_modules(path):
            assert not module.startswith("sksa_train") and (module[0] != "." or module[1:] in shipped), (path, module)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        for name in shipped:
            importlib.import_module(f"flattened.{name}")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "flattened"]:
            del sys.modules[name]
