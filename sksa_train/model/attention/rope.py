"""Rotary position embeddings. Angles and the rotation are fp32 whatever the model's dtype."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sksa_train.model.config import RopeConfig
from sksa_train.model.sequence.view import View


class Angles(NamedTuple):
    cos: Tensor  # [rows, 1, width / 2]
    sin: Tensor


@cache
def frequencies(rope: RopeConfig, width: int) -> Tensor:
    """Radians per position for each of the width / 2 pairs."""
    pair = torch.arange(width // 2, dtype=torch.float32, device="cpu")
    plain = 1.0 / rope.theta ** (2 * pair / width)
    if rope.type in ("default", "linear"):
        return plain / rope.factor
    assert rope.original_max_position_embeddings
    turns_per_radian = rope.original_max_position_embeddings / (2 * math.pi)
    if rope.type == "llama3":
        kept = (plain * turns_per_radian - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    else:
        lo, hi = (width / 2 * math.log(turns_per_radian / n, rope.theta) for n in (rope.beta_fast, rope.beta_slow))
        if rope.truncate:
            lo, hi = math.floor(lo), math.ceil(hi)
        lo, hi = max(lo, 0), min(hi, width - 1)
        kept = 1 - (pair - lo) / ((hi - lo) or 1e-3)
    kept = kept.clamp(0, 1)
    return plain / rope.factor * (1 - kept) + plain * kept


def attention_factor(rope: RopeConfig) -> float:
    if rope.type != "yarn":
        return 1.0
    return 1 + 0.1 * math.log(rope.factor) if rope.attention_factor is None else rope.attention_factor


def angles_for(view: View, rope: RopeConfig, width: int, unit: int = 1, scaled: bool = True) -> Angles:
    """For the items of `unit` tokens that the view produces, each at its last token's position."""

    def make() -> Angles:
        per_position = view.tensor(frequencies(rope, width).numpy(), torch.float32)
        angle = view.tensor(view.last_positions(unit), torch.float32)[:, None, None] * per_position
        factor = attention_factor(rope) if scaled else 1.0
        return Angles(angle.cos() * factor, angle.sin() * factor)

    return view.cached(("angles", rope, width, unit, scaled), make)


def rotate(x: Tensor, angles: Angles, interleaved: bool = False) -> Tensor:
    """Turn the pairs (i, i + width / 2) of x [rows, heads, width], or else (2i, 2i + 1)."""
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)
    turned = (torch.addcmul(a * angles.cos, b, angles.sin, value=-1), torch.addcmul(b * angles.cos, a, angles.sin))
    return (torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)).to(x.dtype)
