"""What quantising changed, as the command and the model card state it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

RANDOM_IDS = "random ids"  # the origin of a sample that is no text
_LISTED_EXPERTS = 8


class Sample(NamedTuple):
    ids: Tensor  # [B, T]
    origin: str

    def describe(self, with_origin: bool) -> str:
        origin = f" of {self.origin}" if with_origin or self.origin == RANDOM_IDS else ""
        return f"{len(self.ids)} x {self.ids.shape[1]} tokens{origin}"


class Changed(NamedTuple):
    changed: int
    total: int

    def __str__(self) -> str:
        if not self.total:
            return "not measured, since the sample is too short to need a choice"
        return f"{self.changed:,} of {self.total:,} ({self.changed / self.total:.2%})"


@dataclass(frozen=True)
class Report:
    """Pairs are before and after."""

    calibration: Sample | None
    held_out: Sample
    n_bytes: tuple[int, int]
    perplexity: tuple[float, float]
    blocks: Changed | None
    experts: Changed | None
    unseen_experts: dict[int, list[int]]

    def lines(self, with_origins: bool = True) -> Iterator[str]:
        """Origins hold the user's paths, which a model card should not publish."""
        before, after = self.n_bytes
        yield f"size: {_size(before)} -> {_size(after)} ({_size(before - after)} saved, {1 - after / before:.0%})"
        yield f"smoothing: {f'calibrated on {self.calibration.describe(with_origins)}' if self.calibration else 'none'}"
        yield f"measured on: {self.held_out.describe(with_origins)}"
        old, new = self.perplexity
        yield f"perplexity: {old:.3f} -> {new:.3f} ({new / old - 1:+.2%})"
        if self.blocks:
            yield f"selected blocks changed: {self.blocks}"
        if self.experts:
            yield f"selected experts changed: {self.experts}"

    def warning(self) -> str | None:
        unseen = [f"{expert} in layer {layer}" for layer, experts in self.unseen_experts.items() for expert in experts]
        if not unseen:
            return None
        listed = ", ".join(unseen[:_LISTED_EXPERTS]) + ", ..." * (len(unseen) > _LISTED_EXPERTS)
        return (
            f"{len(unseen)} expert(s) got no calibration token ({listed}), and are smoothed for other experts' tokens; "
            "if the model will use them, name more varied text with --calibration"
        )


def _size(n_bytes: int) -> str:
    power = min(3, max(1, (abs(n_bytes).bit_length() - 1) // 10))
    return f"{n_bytes / 1024**power:.1f} {' KMG'[power]}iB"
