"""The loss that pulls each C-KSA layer's attention towards that of the same layer without pooling."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from sksa_train.model.attention.patterns.pattern import AttentionInputs, KeyPattern
from sksa_train.model.attention.patterns.summarised import Summarised
from sksa_train.model.config import ModelConfig
from sksa_train.train.losses.loss import Loss, Onset, capped_mse

if TYPE_CHECKING:
    from sksa_train.recipe.schema import Stage
    from sksa_train.train.planning.job import StagePlan


class Compression(Loss):
    name, shown_as = "compress", "compress {:.2e}"

    def lacks(self, config: ModelConfig) -> str | None:
        return None if "cksa" in config.kinds else "a cksa layer; add one to model.layers"

    def onset(self, spec: "Stage", config: ModelConfig) -> Onset:
        return pooling_onset(config)

    def flops(self, stage: "StagePlan", position: np.ndarray) -> np.ndarray | float:
        targets = filter(None, (_target(layer.pattern) for layer in stage.config.layer_specs))
        width = stage.config.num_attention_heads * stage.config.head_dim
        return 4.0 * width * sum(target.keys_read(position, sparse=False) for target in targets)

    def after_attention(self, inputs: AttentionInputs, heads: Tensor, output: Tensor) -> Tensor | None:
        if not (target := _target(inputs.block.spec.pattern)):
            return None
        with torch.no_grad():
            unpooled, _ = target.attend(inputs)
        tp = inputs.block.tp  # Each of its ranks has the mean over an equal share of the heads.
        return tp.sum(capped_mse(heads, unpooled, inputs.context)) / tp.size


def _target(pattern: KeyPattern) -> KeyPattern | None:
    return pattern.unpooled if isinstance(pattern, Summarised) and pattern.pools else None


def pooling_onset(config: ModelConfig) -> Onset:
    first = min((x.pattern.milestones(sparse=False).reads_meta_entry for x in config.layer_specs), default=math.inf)
    return Onset(first, "no query reads a pooled group of summaries", "a smaller window_chunks or group_size")
