"""A model's files, in a folder or on the hub, and the small ones that say what the model is."""

import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sksa_train.errors import UserError
from sksa_train.families.keys.versions import VERSION_KEY
from sksa_train.families.ksa import Ksa
from sksa_train.families.sksa import Sksa

CONFIG = "config.json"
Files = dict[str, bytes]  # by path within a folder
_MODEL_CLASSES = ("AutoConfig", "AutoModel", "AutoModelForCausalLM")
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


def locate(name: str, patterns: Sequence[str], optional: bool = False) -> Path:
    """The folder itself, or the cache's once the files that match are in it."""
    if Path(name).is_dir():
        return Path(name)
    from sksa_train.hf.files.hub import fetch

    return fetch(name, patterns, optional)


def read_files(name: str, patterns: Sequence[str]) -> Files:
    folder = locate(name, patterns, optional=True)
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
    try:
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    except OSError as error:
        raise UserError(f"cannot read {error.filename} ({error.strerror})") from None


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def json_object(content: bytes, name: str | Path) -> dict[str, Any]:
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise UserError(f"{name} must hold a JSON object")
    return parsed


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json_object(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror})") from None


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, sort_keys=True) + "\n").encode()


def read_config_file(folder: Path) -> dict[str, Any]:
    """`config.json`, or the one that it names for this release of transformers."""
    file = read_json(folder / CONFIG)
    if isinstance(others := file.get("configuration_files"), list):
        from transformers.configuration_utils import get_configuration_file

        return read_json(folder / get_configuration_file([str(other) for other in others]))
    return file


def refuse_adapter(name: str, folder: Path) -> None:
    if found := [file for file in _ADAPTER if (folder / file).exists()]:
        raise UserError(
            f"{name} holds an adapter ({', '.join(found)}), which would be left out. Merge it into the weights with "
            "PEFT's merge_and_unload() and save that to a new folder, or remove those files if it is merged already"
        )


def refuse_own_code(name: str, file: Mapping[str, Any], published: Sequence[str]) -> None:
    """It may compute anything, and is never run here. KSA's code, ours and the family's `published` code are known."""
    if (Path(name) / "custom_generate").is_dir():
        raise UserError(f"{name} decodes with code of its own, in custom_generate; remove that to decode as usual")
    if file["model_type"] in (Sksa.model_type, Ksa.model_type) or {"use_summary_attention", VERSION_KEY} & file.keys():
        return
    named = file["auto_map"] if isinstance(file.get("auto_map"), dict) else {}
    classes = [str(named[key]) for key in _MODEL_CLASSES if key in named]
    if classes and all(entry.rpartition("--")[2] in published for entry in classes):
        warnings.warn(f"{name}: its own code is not run, and is taken to be a stock {file['model_type']}", stacklevel=1)
        return
    for module in (f"{entry.rpartition('.')[0]}.py" for entry in classes):
        if "--" in module or (locate(name, [module]) / module).exists():  # `--` follows another repository's name
            raise UserError(
                f"{name}/{CONFIG}: auto_map names {module}, which is the model's own code; "
                f"remove auto_map if that computes a stock {file['model_type']}"
            )
