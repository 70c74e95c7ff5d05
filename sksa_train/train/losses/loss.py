"""What a loss is: one object, which the objective, the checks of a recipe, the FLOP count and the log all ask."""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext, LayerLoss, LayerState
from sksa_train.ops.lm_loss import VocabularyLosses

if TYPE_CHECKING:  # They would import pydantic, which the GPU check does without.
    from sksa_train.recipe.schema import Stage
    from sksa_train.train.batches import Counts, Pack
    from sksa_train.train.planning.job import StagePlan


class Onset(NamedTuple):
    """The first position in a document whose row gives a gradient."""

    position: float  # infinite if no length would do
    cause: str = ""  # why earlier rows give none
    fix: str = ""  # what would help besides more length


class DensePass(NamedTuple):
    """What the same weights gave on the same text, run as the model was before its conversion."""

    hidden: Tensor  # [text rows, E]
    states: list[LayerState]


class Forward(NamedTuple):
    """A micro-batch, just before the model runs on it."""

    pack: "Pack"
    states: list[LayerState]
    teacher: DensePass | None


class Loss(LayerLoss):
    """Its `name` is its field of the recipe's `LossWeights`. It is taken in layers, or else it is a `HeadLoss`."""

    shown_as: ClassVar[str]  # its format in the progress line
    trains_indexers: ClassVar[bool] = False  # A loss reaches either the indexers or all the rest.
    needs_teacher: ClassVar[bool] = False  # It compares the model with a `DensePass`.

    def lacks(self, config: ModelConfig) -> str | None:
        """What it needs that this model does not have, and where to add it."""
        return None

    def is_watched(self, config: ModelConfig) -> bool:
        """Whether a logged step measures it even though its weight is 0."""
        return False

    def onset(self, spec: "Stage", config: ModelConfig) -> Onset:
        return Onset(0)

    def flops(self, stage: "StagePlan", position: np.ndarray) -> np.ndarray | float:
        """The arithmetic that it adds for the row at each position."""
        return 0.0

    def prepare(self, context: ForwardContext, forward: Forward) -> dict[str, Any]:
        """Put what its hooks need into the layers' states, and return any changes to the context."""
        return {}

    def counted_rows(self, counts: "Counts", layer: int) -> int:
        """The denominator of a layer's sum: the rows of the whole step that this loss covers."""
        return counts.tokens


class HeadLoss(Loss):
    """A loss on the logits. One pass over the vocabulary computes all of them, and each is a mean over targets."""

    def head_options(self, weight: float, forward: Forward) -> dict[str, Any]:
        """Its arguments of `vocabulary_losses`."""
        raise NotImplementedError

    def total(self, result: VocabularyLosses) -> Tensor:
        raise NotImplementedError


def capped_mse(student: Tensor, teacher: Tensor, context: ForwardContext) -> Tensor:
    """The mean over each text row's elements of a squared error that is capped at 0.1, summed over real rows."""
    view = context.view
    per_row = (student.float() - teacher.float()).square().clamp(max=0.1).flatten(1).mean(1)
    return per_row @ view.cached("real rows", lambda: view.tensor(view.is_real, per_row.dtype))
