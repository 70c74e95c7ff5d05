"""What one forward pass is asked to do, and what each layer notes down on the way."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from sksa_train.model.sequence.view import View
from sksa_train.ops.attention.function import Attended
from sksa_train.ops.precomputed import LossWithGradients


class RowSample(NamedTuple):
    """One row from each `stride` positions of a document, drawn from `seed`."""

    stride: int = 1
    seed: tuple[int, ...] = ()


EVERY_ROW = RowSample()


@dataclass(frozen=True)
class Pass:
    view: View
    backend: str = "auto"
    sparse: bool = True  # S-KSA and DSA layers attend to their routes, not to everything
    as_dense_model: bool = False  # distillation's teacher: no summary rows, no windows, no routes
    mix_coeff: float | None = None  # overrides the config's while it is annealed
    recompute: bool = False
    deterministic: bool = False  # rules out tuned settings, and every backward that adds with atomics
    kl: bool = False
    kl_sample: RowSample = EVERY_ROW  # the query rows that the KL covers
    diagnose: bool = False
    compress_loss: bool = False
    samples: Tensor | None = None  # asks for the balance loss. [samples, text rows]: 1 at a sample's real rows


@dataclass
class Notes:
    """One layer's, for one pass. Recompute reads them, so costly work runs once and cannot change."""

    routes: Tensor | None = None
    attended: Attended | None = None
    kl: LossWithGradients | None = None
    route_quality: Tensor | None = None
    ties: Tensor | None = None
    dense_output: Tensor | None = None  # the attention output of the teacher's pass, after `o_proj`
    experts: Tensor | None = None  # int64 [rows, top_k]
    dispatch: Any = None  # how rows get to those experts
    expert_load: Tensor | None = None  # [experts]: how many of this rank's real text rows chose each
    expert_shares: Tensor | None = None  # [samples, experts]: of a whole sample's choices


# Sums over this rank's real text rows, by name: "kl", "compress", "distill_attention", "balance".
Losses = dict[str, Tensor]
