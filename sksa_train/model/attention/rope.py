"""Rotary position embeddings. Angles and the rotation are fp32 whatever the model's dtype."""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sksa_train.model.sections import RopeConfig
from sksa_train.model.sequence.view import Subset, View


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


class Rotary(NamedTuple):
    """One layer's RoPE at the positions of a view's rows. An item of `unit` tokens has its last token's position."""

    view: View
    rope: RopeConfig
    head_dim: int

    def angles(self, unit: int = 1) -> Angles | None:
        """For attention heads."""
        return self._angles(self.head_dim, unit, scaled=True)

    def index_angles(self, width: int, unit: int, rows: Subset) -> Angles | None:
        """For `width` dimensions of an indexer's heads, in some of the items. They get no attention factor."""
        angles = self._angles(width, unit, scaled=False)
        return angles and Angles(*(x[rows.on_device] for x in angles))

    def _angles(self, width: int, unit: int, scaled: bool) -> Angles | None:
        view, rope = self.view, self.rope
        if not width:
            return None

        def make() -> Angles:
            per_position = view.tensor(frequencies(rope, width).numpy(), torch.float32)
            angle = view.tensor(view.last_positions(unit), torch.float32)[:, None, None] * per_position
            factor = attention_factor(rope) if scaled else 1.0
            return Angles(angle.cos() * factor, angle.sin() * factor)

        return view.cached(("angles", rope, width, unit, scaled), make)


def rotate(x: Tensor, angles: Angles | None, interleaved: bool = False) -> Tensor:
    """Turn the first `width` dimensions of x [rows, heads, d] in pairs (i, i + width / 2), or else (2i, 2i + 1)."""
    if angles is None:
        return x
    if (width := 2 * angles.cos.shape[-1]) < x.shape[-1]:
        first, rest = x.split([width, x.shape[-1] - width], -1)
        return torch.cat([rotate(first, angles, interleaved), rest], -1)
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)
    turned = (torch.addcmul(a * angles.cos, b, angles.sin, value=-1), torch.addcmul(b * angles.cos, a, angles.sin))
    return (torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)).to(x.dtype)
