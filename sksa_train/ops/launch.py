"""Launching Triton kernels: where they can run, and with which tile sizes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor


class Settings(NamedTuple):
    rows: int  # query rows per program or step
    columns: int  # keys per program or step
    warps: int
    stages: int


class Launch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]


# For 16-bit heads of up to 128, on a device with at least 160 KiB of shared memory per block.
# The two query-tile attention kernels share a plan, so they share rows and columns; so do the KL
# kernels share rows.
DEFAULT_SETTINGS = {
    "attention_forward": Settings(128, 64, 8, 3),
    "attention_dq": Settings(128, 64, 8, 3),
    "attention_dkv": Settings(32, 64, 4, 3),
    "index_scores": Settings(128, 128, 8, 3),
    "teacher": Settings(128, 128, 8, 2),
    "index_dq": Settings(128, 64, 8, 3),
    "index_dk": Settings(128, 128, 8, 3),
}
_ROOMY_SHARED_MEMORY = 160 * 1024

_recorded: list[Launch] | None = None
_assumed_shared_memory = _ROOMY_SHARED_MEMORY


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


def padded_dim(size: int) -> int:
    """A tile's width: a power of two that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


@cache
def _shared_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def settings_for(name: str, *operands: Tensor) -> Settings:
    """Tile sizes depend on the device, dtype and head size alone, never on a length."""
    rows, columns, warps, stages = DEFAULT_SETTINGS[name]
    device = operands[0].device
    shared = _shared_memory(device) if device.type == "cuda" else _assumed_shared_memory
    row_bytes = max(padded_dim(x.shape[-1]) * x.element_size() for x in operands)
    shrink = max(1, row_bytes // 256, *(x.element_size() // 2 for x in operands))
    if shared < _ROOMY_SHARED_MEMORY:
        stages, columns = 2, min(columns, 64)
    if shrink > 1:
        rows, columns, stages = max(16, rows // shrink), max(16, columns // shrink), 2
    return Settings(rows, columns, warps, stages)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run a kernel on its first argument's device. On the meta device there is nothing to run."""
    device = args[0].device
    if _recorded is not None:
        _recorded.append(Launch(kernel, args, options))
    if device.type != "meta":
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            kernel[grid](*args, **options)


@contextmanager
def recording(shared_memory: int = _ROOMY_SHARED_MEMORY) -> Iterator[list[Launch]]:
    """Collect launches, to compile them ahead of time for a device with that much shared memory."""
    global _recorded, _assumed_shared_memory
    _recorded, _assumed_shared_memory = [], shared_memory
    try:
        yield _recorded
    finally:
        _recorded, _assumed_shared_memory = None, _ROOMY_SHARED_MEMORY
