"""Next-token cross-entropy."""

from typing import Any

from torch import Tensor

from sksa_train.model.config import ModelConfig
from sksa_train.ops.lm_loss import VocabularyLosses
from sksa_train.train.losses.loss import Forward, HeadLoss


class CrossEntropy(HeadLoss):
    name, shown_as = "lm", "lm {:.4f}"

    def is_watched(self, config: ModelConfig) -> bool:
        return True

    def head_options(self, weight: float, forward: Forward) -> dict[str, Any]:
        return {"cross_entropy_weight": weight}

    def total(self, result: VocabularyLosses) -> Tensor:
        return result.cross_entropy.sum()
