"""What one forward pass is asked to do, and what each layer works out on the way."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from sksa_train.model.sequence.view import View
from sksa_train.ops.attention.function import Attended, SharedPlan
from sksa_train.ops.precomputed import LossWithGradients
from sksa_train.ops.visibility import Indexer

if TYPE_CHECKING:
    from sksa_train.model.attention.patterns.pattern import AttentionInputs

# One layer's losses by name. Each is a sum over this rank's real text rows.
Losses = dict[str, Tensor]


class RowSample(NamedTuple):
    """One row from each `stride` positions of a document, drawn from `seed`."""

    stride: int = 1
    seed: tuple[int, ...] = ()


EVERY_ROW = RowSample()


class LayerLoss:
    """A loss that is taken inside layers, where recompute can repeat it. A method returns None where it adds none."""

    name: str

    def after_attention(self, inputs: "AttentionInputs", heads: Tensor, output: Tensor) -> Tensor | None:
        """`heads` [text rows, H, d] is the attention's result, and `output` [rows, E] is the whole block's."""
        return None

    def after_routing(self, probabilities: Tensor, context: "ForwardContext", state: "LayerState") -> Tensor | None:
        """`probabilities` [rows, experts] are the router's, in fp32."""
        return None


@dataclass(frozen=True)
class ForwardContext:
    view: View
    backend: str = "auto"
    sparse: bool = True  # S-KSA and DSA layers attend to their routes, not to everything.
    as_dense_model: bool = False  # Run as before the conversion, with no summary rows and no routes.
    mix_coeff: float | None = None  # This overrides the config's while that is annealed.
    recompute: bool = False
    deterministic: bool = False  # This rules out tuned settings, and every backward that adds with atomics.
    kl: bool = False  # Each layer with routes gives its loss "kl".
    kl_sample: RowSample = EVERY_ROW  # These are the query rows that the KL covers.
    diagnose: bool = False  # Each layer with routes measures them.
    keep_inputs: bool = False  # Each layer's state gets its input.
    layer_losses: tuple[LayerLoss, ...] = ()


@dataclass
class SharedRoutes:
    """What a layer with an indexer hands on, in one pass, to the layers that reuse its routes."""

    routes: Tensor | None = None
    plan: SharedPlan | None = field(default_factory=SharedPlan)
    indexer: Indexer | None = None  # its outputs, with the queries that the pass needs
    on_all_rows: Indexer | None = None  # the same with every query, where routes are measured
    kl_gradients: tuple[Tensor, ...] = ()  # of those outputs, summed over the layers so far
    is_open: bool = True

    def close(self) -> None:
        """After the last of those layers. Recompute needs none of this, so it need not stay until backward."""
        self.routes = self.plan = self.indexer = self.on_all_rows = None
        self.kl_gradients, self.is_open = (), False


@dataclass
class LayerState:
    """One layer's results in one pass. Recompute reads them back, so costly work runs once and cannot change."""

    routes: Tensor | None = None  # int32 [text rows, top_k]: the blocks that each row attends to
    input: Tensor | None = None  # [text rows, E]
    shared: SharedRoutes | None = None  # one object for all the layers that have the same routes
    attended: Attended | None = None
    kl: LossWithGradients | None = None
    route_quality: Tensor | None = None  # the fields of `RouteQuality`
    ties: Tensor | None = None  # the fields of `Ties`
    dense_output: Tensor | None = None  # [text rows, E]: the attention block's output in the dense model's pass
    experts: Tensor | None = None  # int64 [rows, top_k]
    dispatch: Any = None  # how rows get to those experts
    for_losses: dict[str, Tensor] = field(default_factory=dict)  # whatever a `LayerLoss` needs again in recompute
