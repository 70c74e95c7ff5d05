"""The settings that were timed fastest, in one file per kind of GPU and version of Triton."""

import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path

import torch

_VERSION = 1  # of the kernels: raise it when a change to them outdates timings


def cache_file(device: torch.device) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (there may be no home)
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    name = re.sub(r"[^\w.]+", "-", f"{kind} triton {import_module('triton').__version__} v{_VERSION}")
    return Path(os.environ.get("SKSA_TUNING_DIR") or Path(home, "sksa_train")) / f"{name}.json"


def _read(path: Path) -> dict[str, list[int]]:
    """Tuning writes the file anew, so a missing or damaged one only means that nothing has been timed."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


@cache
def tuned_on(device: torch.device) -> dict[str, list[int]]:
    """By problem. The file is read once, so that another job's tuning changes nothing in this one."""
    return {} if device.type == "meta" else _read(cache_file(device))


def store(device: torch.device, tuned: Mapping[str, Sequence[int]]) -> None:
    """Add to the file. Readers see the old one or the new one, whole."""
    path = cache_file(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        new = Path(scratch, path.name)
        new.write_text(json.dumps(_read(path) | dict(tuned), sort_keys=True).replace("], ", "],\n ") + "\n")
        new.replace(path)
