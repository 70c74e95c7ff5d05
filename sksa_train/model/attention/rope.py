"""Rotary position embeddings. Angles and the rotation are fp32 whatever the model's dtype."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sksa_train.model.sections import RopeConfig
from sksa_train.model.sequence.view import Subset, View


class Angles(NamedTuple):
    cos: Tensor  # [rows, 1, width / 2]
    sin: Tensor


# From a scaled RoPE, a width and whether LongRoPE's long factors apply, to the radians per position of each of the
# width / 2 pairs, and the factor for queries and keys.
ScaledFrequencies = Callable[[RopeConfig, int, bool], tuple[Tensor, float]]


@cache
def _plain_frequencies(theta: float, width: int) -> Tensor:
    return 1.0 / theta ** (2 * torch.arange(width // 2, dtype=torch.float32, device="cpu") / width)


class Rotary(NamedTuple):
    """One layer's RoPE at the positions of a view's rows. An item of `unit` tokens has its last token's position."""

    view: View
    rope: RopeConfig | None
    head_dim: int
    scaled_frequencies: ScaledFrequencies | None = None

    def angles(self, unit: int = 1) -> Angles | None:
        """For attention heads. A layer without RoPE has none."""
        return self._angles(self.rope.width(self.head_dim) if self.rope else 0, unit, scaled=True)

    def index_angles(self, width: int, unit: int, rows: Subset, scaled: bool = False) -> Angles | None:
        """For `width` dimensions of an indexer's heads, in some of the items. If `scaled`, by the attention factor."""
        angles = self._angles(width, unit, scaled)
        return angles and Angles(*(x[rows.on_device] for x in angles))

    def _angles(self, width: int, unit: int, scaled: bool) -> Angles | None:
        view, rope = self.view, self.rope
        if not rope or not width:
            return None

        def make() -> Angles:
            per_position, factor = self._frequencies(rope, width, unit)
            angle = view.tensor(view.last_positions(unit), torch.float32)[:, None, None] * per_position
            factor = factor if scaled else 1.0
            return Angles(angle.cos() * factor, angle.sin() * factor)

        return view.cached(("angles", rope, width, unit, scaled), make)

    def _frequencies(self, rope: RopeConfig, width: int, unit: int) -> tuple[Tensor, float]:
        """[width / 2], or under LongRoPE [items, 1, width / 2], and the attention factor."""
        view = self.view
        if rope.type == "default":
            return view.tensor(_plain_frequencies(rope.theta, width).numpy(), torch.float32), 1.0
        if self.scaled_frequencies is None:
            raise ValueError(f"{rope.type} RoPE needs a model whose factory was given `scaled_frequencies`")
        short, factor = self.scaled_frequencies(rope, width, False)
        if rope.type != "longrope":
            return view.tensor(short.numpy(), torch.float32), factor
        # The factors follow each document's whole length, so that neither packing nor sharding changes them.
        both = view.tensor(torch.stack([short, self.scaled_frequencies(rope, width, True)[0]]).numpy(), torch.float32)
        length = view.whole_length_of_items(unit)
        return both[view.tensor(length > rope.original_max_position_embeddings, torch.int64), None], factor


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
