"""Launching Triton kernels: where they can run, and with which tile sizes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from sksa_train.ops.plan.twin import ceil_div


class Settings(NamedTuple):
    rows: int  # query rows per program or step
    columns: int  # keys, or output channels, per program or step
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.warps, "num_stages": self.stages}


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    options: dict[str, Any]


# For 16-bit heads of up to 128. `teacher` and the `index_*` share a plan, and so their rows.
_WARP_GROUP_SETTINGS = {
    "span_forward": Settings(128, 64, 8, 3),
    "span_dq": Settings(128, 64, 8, 3),
    "span_dkv": Settings(32, 128, 8, 3),
    "sparse_forward": Settings(128, 64, 8, 3),
    "sparse_dq": Settings(128, 64, 8, 3),
    "sparse_dkv": Settings(32, 64, 4, 3),
    "index_scores": Settings(128, 128, 8, 3),
    "teacher": Settings(128, 128, 8, 2),
    "index_dq": Settings(128, 64, 8, 3),
    "index_dk": Settings(128, 128, 8, 3),
    "int8_product": Settings(128, 256, 8, 3),
    "int8_experts": Settings(128, 128, 8, 3),
}
# On sm_100 the wider int8 tile would spill registers as it is scaled.
_TENSOR_MEMORY_SETTINGS = _WARP_GROUP_SETTINGS | {"int8_product": Settings(128, 128, 8, 3)}
# Other GPUs keep a product's operands in registers, and may have only 99 KiB of shared memory.
_WARP_SETTINGS = {
    "span_forward": Settings(128, 64, 8, 2),
    "span_dq": Settings(128, 16, 8, 3),
    "span_dkv": Settings(32, 64, 8, 2),
    "sparse_forward": Settings(128, 32, 8, 3),
    "sparse_dq": Settings(128, 16, 8, 3),
    "sparse_dkv": Settings(32, 64, 8, 2),
    "index_scores": Settings(128, 64, 8, 2),
    "teacher": Settings(128, 64, 8, 2),
    "index_dq": Settings(128, 32, 8, 3),
    "index_dk": Settings(128, 64, 8, 2),
    "int8_product": Settings(128, 128, 8, 3),
    "int8_experts": Settings(128, 128, 8, 3),
}
_SHARING_ROWS = ("index_scores", "teacher", "index_dq", "index_dk")
TUNED_FOLDER = Path(__file__).with_name("tuned")
TUNED_VERSION = 1
_PROGRAMS = 2048  # enough waves, on some 132 multiprocessors, that the last one hardly counts

_recorded: list[Launch] | None = None
_assumed_arch = 90
_on_trial: Mapping[str, Settings] = {}


def check_runnable(device: torch.device, dtype: torch.dtype) -> None:
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"the Triton kernels take fp32, fp16 or bf16, not {dtype}")
    interpreted = triton.knobs.runtime.interpret
    if device.type not in ("cuda", "meta") and not interpreted:
        raise ValueError(
            "backend 'triton' needs a GPU; use backend 'torch', or set TRITON_INTERPRET=1 "
            "to run the kernels slowly on the CPU"
        )
    if interpreted and dtype == torch.bfloat16 and device.type != "meta":
        raise ValueError("Triton's interpreter computes bf16 wrongly; use fp32 or fp16")
    if (arch := architecture(device)) < 80:
        raise ValueError(f"the Triton kernels need compute capability 8.0 (Ampere) or later; this GPU has {arch / 10}")


def padded_dim(size: int) -> int:
    """A tile's width: a power of two that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


def programs_per_tile(n_tiles: int, most_steps: int) -> int:
    """How many programs take turns at a tile's steps. Its real number of steps is known only on the device."""
    return min(most_steps, ceil_div(_PROGRAMS, n_tiles))


def architecture(device: torch.device) -> int:
    """90 for compute capability 9.0."""
    if device.type != "cuda":
        return _assumed_arch
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def default_settings(arch: int) -> dict[str, Settings]:
    return {9: _WARP_GROUP_SETTINGS, 10: _TENSOR_MEMORY_SETTINGS}.get(arch // 10, _WARP_SETTINGS)


def tuned_file(folder: Path, arch: int) -> Path:
    return folder / f"sm_{arch}.json"


@cache
def tuned_settings(folder: Path, arch: int) -> dict[str, Settings]:
    """What `make gpu-check` found best on such a GPU, if it has run on one."""
    path, defaults = tuned_file(folder, arch), default_settings(arch)
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != TUNED_VERSION:
            raise ValueError(f"version {content['version']}, not {TUNED_VERSION}")
        found = {name: Settings(**values) for name, values in dict(content["settings"]).items()}
        for name, (rows, columns, warps, stages) in found.items():
            # Other sizes could run and be wrong: unions are padded for steps of up to 128.
            allowed_rows = (defaults[name].rows,) if name in _SHARING_ROWS else (16, 32, 64, 128)
            allowed_columns = (16, 32, 64, 128, 256) if name.startswith("int8") else (16, 32, 64, 128)
            allowed = rows in allowed_rows and columns in allowed_columns and warps in (4, 8) and stages in range(1, 9)
            if name not in defaults or not allowed or any(type(x) is not int for x in found[name]):
                raise ValueError(f"{name} cannot run as {found[name]}")
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} holds no usable settings ({error!r}); delete it or run `make gpu-check`") from None
    return found


def chosen_settings(name: str, device: torch.device) -> Settings:
    arch = architecture(device)
    return _on_trial.get(name) or tuned_settings(TUNED_FOLDER, arch).get(name, default_settings(arch)[name])


def settings_for(name: str, *operands: Tensor) -> Settings:
    """Tile sizes depend on the device, dtype and head size alone, never on a length."""
    device = operands[0].device
    row_bytes = max(padded_dim(x.shape[-1]) * x.element_size() for x in operands)
    in_fp32 = any(x.element_size() == 4 for x in operands)  # no tensor cores then
    shrink = max(row_bytes // 256, 1 + in_fp32)
    if shrink == 1:
        return chosen_settings(name, device)
    rows, columns, warps, _ = (_WARP_SETTINGS if in_fp32 else default_settings(architecture(device)))[name]
    return Settings(max(16, rows // shrink), max(16, columns // shrink), warps, 2)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run a kernel on its first argument's device. On the meta device there is nothing to run."""
    device = args[0].device
    options["enable_fp_fusion"] = True  # Triton 3.10 turns fused multiply-add off unless asked
    if _recorded is not None:
        _recorded.append(Launch(kernel, grid, args, options))
    if device.type != "meta":
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            kernel[grid](*args, **options)


@contextmanager
def recording(arch: int = 90) -> Iterator[list[Launch]]:
    """Collect launches, to compile them ahead of time for that architecture."""
    global _recorded, _assumed_arch
    _recorded, _assumed_arch = [], arch
    try:
        yield _recorded
    finally:
        _recorded, _assumed_arch = None, 90


@contextmanager
def trying(settings: Mapping[str, Settings]) -> Iterator[None]:
    """Use these in place of the tuned ones."""
    global _on_trial
    earlier, _on_trial = _on_trial, {**_on_trial, **settings}
    try:
        yield
    finally:
        _on_trial = earlier
