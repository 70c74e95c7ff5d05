"""The known losses, in the order of the progress line."""

from typing import TYPE_CHECKING

from sksa_train.train.losses.balance import Balance
from sksa_train.train.losses.compression import Compression
from sksa_train.train.losses.distillation import AttentionDistillation, LogitDistillation
from sksa_train.train.losses.indexer_kl import IndexerKl
from sksa_train.train.losses.language import CrossEntropy
from sksa_train.train.losses.loss import Loss

if TYPE_CHECKING:
    from sksa_train.recipe.schema import LossWeights

CROSS_ENTROPY, INDEXER_KL = CrossEntropy(), IndexerKl()
LOSSES: tuple[Loss, ...] = (
    CROSS_ENTROPY,
    INDEXER_KL,
    LogitDistillation(),
    AttentionDistillation(),
    Compression(),
    Balance(),
)


def weighted_losses(weights: "LossWeights") -> dict[Loss, float]:
    """Those that a stage trains with."""
    return {loss: weight for loss in LOSSES if (weight := getattr(weights, loss.name))}
