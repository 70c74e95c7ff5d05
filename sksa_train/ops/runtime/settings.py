"""Each kernel's tile sizes: the defaults, the alternatives worth timing, and the choice between them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from sksa_train.ops.runtime.tuning_cache import tuned_on


class Settings(NamedTuple):
    rows: int  # query rows per program or step
    columns: int  # keys, or output channels, per program or step
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.warps, "num_stages": self.stages}


# In place of a backward's settings: run the `*_dq` and `*_dkv` kernels, which use seven products and no atomics.
TWO_PASSES = Settings(0, 0, 0, 0)

# For 16-bit heads of up to 128: the default, then the others in the order in which they are tried.
# `teacher` and the `index_*` share a plan, and so their rows. No step is wider than the unions' padding of 128.
_Table = dict[str, list[tuple[int, ...]]]
_WARP_GROUPS: _Table = {
    "span_forward": [(128, 64, 8, 3), (128, 128, 8, 3), (128, 64, 4, 2)],
    "span_backward": [(128, 32, 8, 3), TWO_PASSES, (128, 64, 8, 2)],
    "span_dq": [(128, 64, 8, 3)],
    "span_dkv": [(32, 128, 8, 3)],
    "sparse_forward": [(128, 64, 8, 3), (64, 64, 4, 2), (128, 128, 8, 2)],
    "sparse_backward": [(128, 32, 8, 3), TWO_PASSES, (128, 64, 8, 2), (128, 64, 8, 3)],
    "sparse_dq": [(128, 64, 8, 3)],
    "sparse_dkv": [(32, 64, 4, 3)],
    "index_scores": [(128, 128, 8, 3), (128, 64, 4, 3)],
    "teacher": [(128, 128, 8, 2), (128, 128, 8, 3), (128, 64, 8, 3)],
    "index_dq": [(128, 64, 8, 3), (128, 128, 8, 2)],
    "index_dk": [(128, 128, 8, 3), (128, 64, 4, 3)],
    "int8_product": [(128, 256, 8, 3), (128, 128, 4, 4), (128, 128, 8, 4)],
    "int8_experts": [(128, 128, 8, 3), (64, 128, 4, 4), (128, 256, 8, 3)],
    "latent_forward": [(64, 64, 8, 2), (64, 32, 8, 3), (32, 32, 4, 3)],
    "latent_weights": [(128, 128, 8, 3), (128, 64, 4, 4)],
    "latent_gradients": [(128, 64, 8, 3), (128, 64, 8, 2), (128, 32, 4, 3)],
    "latent_teacher": [(64, 64, 4, 2), (64, 32, 4, 3)],
}
# Heads of up to 64 leave the registers for longer steps.
_NARROW_BACKWARD: list[tuple[int, ...]] = [(128, 64, 8, 3), TWO_PASSES, (128, 32, 4, 3)]
# On sm_100 the wider int8 tile would spill registers as it is scaled.
_TENSOR_MEMORY: _Table = _WARP_GROUPS | {"int8_product": [(128, 128, 8, 3), (128, 128, 4, 4)]}
# Other GPUs keep a product's operands in registers, and may have only 99 KiB of shared memory.
_WARPS: _Table = {
    "span_forward": [(128, 64, 8, 2), (128, 64, 4, 3), (128, 32, 4, 3)],
    "span_backward": [(64, 32, 8, 2), TWO_PASSES, (128, 32, 8, 2), (64, 64, 8, 2)],
    "span_dq": [(128, 16, 8, 3)],
    "span_dkv": [(32, 64, 8, 2)],
    "sparse_forward": [(128, 32, 8, 3), (64, 64, 4, 2), (128, 64, 8, 2)],
    "sparse_backward": [(64, 32, 8, 2), TWO_PASSES, (128, 32, 8, 2), (64, 64, 8, 2)],
    "sparse_dq": [(128, 16, 8, 3)],
    "sparse_dkv": [(32, 64, 8, 2)],
    "index_scores": [(128, 64, 8, 2), (128, 128, 8, 2)],
    "teacher": [(128, 64, 8, 2), (128, 128, 8, 2)],
    "index_dq": [(128, 32, 8, 3), (128, 64, 8, 2)],
    "index_dk": [(128, 64, 8, 2), (128, 128, 8, 2)],
    "int8_product": [(128, 128, 8, 3), (128, 256, 8, 3)],
    "int8_experts": [(128, 128, 8, 3), (64, 128, 4, 4)],
    "latent_forward": [(32, 32, 8, 2), (16, 32, 4, 2)],
    "latent_weights": [(64, 64, 4, 3)],
    "latent_gradients": [(64, 32, 8, 3)],
    "latent_teacher": [(32, 32, 4, 2), (16, 32, 4, 2)],
}

_assumed_arch = 90
_on_trial: Mapping[str, Settings] = {}
_asked: dict[str, list[Settings]] | None = None


def padded_dim(size: int) -> int:
    """A tile's width: a power of two that `tl.dot` accepts."""
    return max(16, 1 << (size - 1).bit_length())


def architecture(device: torch.device) -> int:
    """90 for compute capability 9.0."""
    if device.type != "cuda":
        return _assumed_arch
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def candidates(name: str, *operands: Tensor) -> list[Settings]:
    """The default first. Tiles are halved for fp32, and again for heads above 128."""
    table = {9: _WARP_GROUPS, 10: _TENSOR_MEMORY}.get(architecture(operands[0].device) // 10, _WARPS)
    row_bytes = max(padded_dim(x.shape[-1]) * x.element_size() for x in operands)
    in_fp32 = any(x.element_size() == 4 for x in operands)  # no tensor cores then
    if name.startswith("latent"):
        return _for_latent(name, [Settings(*x) for x in (_WARPS if in_fp32 else table)[name]], *operands)
    if table is _WARP_GROUPS and row_bytes <= 128:
        table = table | dict.fromkeys(("span_backward", "sparse_backward"), _NARROW_BACKWARD)
    shrink = 1 if name.startswith("int8") else max(row_bytes // 256, 1 + in_fp32)
    listed = [Settings(*x) for x in (_WARPS if in_fp32 else table)[name]]
    if shrink == 1:
        return listed
    smaller = (
        x if x == TWO_PASSES else Settings(max(16, x.rows // shrink), max(16, x.columns // shrink), x.warps, 2)
        for x in listed
    )
    return list(dict.fromkeys(smaller))


def _for_latent(name: str, listed: list[Settings], query: Tensor, value: Tensor | None = None) -> list[Settings]:
    """Rows are one token's heads. Shared memory goes up in fp32, and with a value that lies apart from its key."""
    fitted = (x._replace(rows=min(x.rows, padded_dim(query.shape[1]))) for x in listed)
    holds_whole_keys = name in ("latent_forward", "latent_teacher")
    if query.element_size() == 4:
        rows, columns = (16, 16) if holds_whole_keys and query.shape[2] > 128 else (32, 32)
        fitted = (x._replace(rows=min(x.rows, rows), columns=columns, stages=1) for x in fitted)
    elif value is not None:
        fitted = (x._replace(columns=x.columns // 2) for x in fitted)
    return list(dict.fromkeys(fitted))


def settings_for(name: str, *operands: Tensor, variant: tuple[int, ...] = (), deterministic: bool = False) -> Settings:
    """What was timed fastest on this kind of GPU, or else the default.

    The choice depends on the operands' dtype and widths and on `variant`, never on a length.
    """
    listed = candidates(name, *operands)
    if deterministic:
        return TWO_PASSES if TWO_PASSES in listed else listed[0]
    widths = () if name.startswith("int8") else (x.shape[-1] for x in operands)
    problem = " ".join(map(str, (name, operands[0].dtype, *widths, *variant)))
    if _asked is not None:
        _asked[problem] = listed
    if trial := _on_trial.get(problem) or _on_trial.get(name):
        return trial
    # Anything else in the cache could run and be wrong, so it counts as not timed.
    tuned = tuned_on(operands[0].device).get(problem)
    return next((x for x in listed if list(x) == tuned), listed[0])


@contextmanager
def trying(settings: Mapping[str, Settings]) -> Iterator[None]:
    """Use these, by problem or by the kernel's name, in place of the tuned ones."""
    global _on_trial
    earlier, _on_trial = _on_trial, {**_on_trial, **settings}
    try:
        yield
    finally:
        _on_trial = earlier


@contextmanager
def noting_problems() -> Iterator[dict[str, list[Settings]]]:
    """Collect the problems that the kernels ask settings for, with the candidates of each."""
    global _asked
    _asked = {}
    try:
        yield _asked
    finally:
        _asked = None


@contextmanager
def assuming(arch: int) -> Iterator[None]:
    """Choose for that architecture where tensors are on no GPU."""
    global _assumed_arch
    earlier, _assumed_arch = _assumed_arch, arch
    try:
        yield
    finally:
        _assumed_arch = earlier
