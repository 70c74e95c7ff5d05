"""Weights that files hold as small numbers, with one scale for each block of them: FP8, as DeepSeek stores it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from sksa_train.errors import UserError

QUANTIZATION_KEY = "quantization_config"
_KEPT_KEYS = ("modules_to_not_convert", "ignored_layers")  # vLLM reads the second in place of the first.


@dataclass(frozen=True)
class BlockScales:
    """A weight is its e4m3 number times its block's scale. Blocks tile the last two dimensions, from the corner on."""

    block: tuple[int, int]
    suffix: ClassVar[str] = "_scale_inv"  # of a scale's name, after its weight's
    dtype: ClassVar[torch.dtype] = torch.float8_e4m3fn

    def grid(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of such a weight's scales."""
        return (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], self.block, strict=True)))

    def blocks_of(self, box: Sequence[slice]) -> tuple[slice, ...]:
        """The scales that a box of a weight needs."""
        pairs = zip(box[-2:], self.block, strict=True)
        return (*box[:-2], *(slice(x.start // step, -(-x.stop // step)) for x, step in pairs))

    def decode(self, numbers: Tensor, scales: Tensor, corner: Sequence[int] = (0, 0)) -> Tensor:
        """In fp32. `numbers` are a box that starts at `corner`, and `scales` those of its blocks."""
        return self._spread(scales, numbers.shape, corner).mul_(numbers.float())

    def encode(self, weight: Tensor, scales: Tensor) -> Tensor:
        """The inverse of `decode`, even after a rounding to bf16, which has four bits more than e4m3."""
        numbers = weight.new_empty(weight.shape, dtype=self.dtype)
        # A matrix at a time bounds the temporaries.
        for out, matrix, own in zip(*(x.view(-1, *x.shape[-2:]) for x in (numbers, weight, scales)), strict=True):
            out.copy_((matrix / self._spread(own, matrix.shape)).nan_to_num_(0))
        return numbers

    def _spread(self, scales: Tensor, shape: Sequence[int], corner: Sequence[int] = (0, 0)) -> Tensor:
        """Each number's scale, in fp32. Bytes are powers of two, by their biased exponents."""
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        for dim, size, start, step in zip((-2, -1), shape[-2:], corner[-2:], self.block, strict=True):
            scales = scales.index_select(dim, (torch.arange(size, device=scales.device) + start % step) // step)
        return scales


def block_scales_of(file: Mapping[str, Any]) -> BlockScales | None:
    """As a `config.json` states them."""
    stated = file.get(QUANTIZATION_KEY)
    if not isinstance(stated, Mapping) or stated.get("quant_method") != "fp8":
        return None
    block = stated.get("weight_block_size", (128, 128))
    if not (isinstance(block, list | tuple) and len(block) == 2 and all(type(x) is int and x > 0 for x in block)):
        raise UserError(f"{QUANTIZATION_KEY}.weight_block_size is {block!r}; only FP8 with blocks is supported")
    for key, value in (("fmt", "e4m3"), ("activation_scheme", "dynamic")):
        if stated.get(key, value) != value:
            raise UserError(f"{QUANTIZATION_KEY}.{key} is {stated[key]!r}; only {value!r} is supported")
    return BlockScales((block[0], block[1]))


def with_float_modules(stated: Mapping[str, Any], modules: Iterable[str]) -> dict[str, Any]:
    """That `quantization_config`, for files in which exactly these modules' matrices have no scales."""
    kept = sorted(modules)
    return {**stated, **{key: kept for key in _KEPT_KEYS if key == _KEPT_KEYS[0] or key in stated}}
