"""The losses that pull a converted model towards what its own weights compute as a dense model."""

import math
from typing import TYPE_CHECKING, Any

from torch import Tensor

from sksa_train.model.attention.patterns.pattern import AttentionInputs
from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext
from sksa_train.ops.lm_loss import VocabularyLosses
from sksa_train.train.losses.loss import Forward, HeadLoss, Loss, Onset, capped_mse

if TYPE_CHECKING:
    from sksa_train.recipe.schema import Stage


class _Distillation(Loss):
    needs_teacher = True

    def lacks(self, config: ModelConfig) -> str | None:
        return None if config.is_converted else "a layer that is not dense; add one to model.layers"

    def onset(self, spec: "Stage", config: ModelConfig) -> Onset:
        converted = (x.pattern for x in config.layer_specs if x.pattern != x.pattern.in_dense_model)
        return Onset(
            min((pattern.milestones(spec.attention == "sparse").skips_text for pattern in converted), default=math.inf),
            "every query reads all earlier text, so the student is its own teacher",
            "losses.lm, a ksa layer with a small window_chunks, or attention: sparse with a small budget",
        )


class LogitDistillation(_Distillation, HeadLoss):
    name, shown_as = "distill_logits", "logits {:.4f}"

    def head_options(self, weight: float, forward: Forward) -> dict[str, Any]:
        assert forward.teacher
        return {"teacher_hidden": forward.teacher.hidden, "kl_weight": weight}

    def total(self, result: VocabularyLosses) -> Tensor:
        return result.kl


class AttentionDistillation(_Distillation):
    name, shown_as = "distill_attention", "attention {:.2e}"

    def prepare(self, context: ForwardContext, forward: Forward) -> dict[str, Any]:
        assert forward.teacher
        for student, teacher in zip(forward.states, forward.teacher.states, strict=True):
            student.dense_output = teacher.dense_output
        return {}

    def after_attention(self, inputs: AttentionInputs, heads: Tensor, output: Tensor) -> Tensor:
        assert inputs.state.dense_output is not None
        return capped_mse(output[: len(heads)], inputs.state.dense_output, inputs.context)
