"""Losses over the vocabulary, a slab of rows at a time, so all the logits never exist at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sksa_train.ops.matmul import matmul_nt, matmul_tn
from sksa_train.ops.precomputed import LossWithGradients
from sksa_train.ops.runtime.fusion import fused

IGNORE = -100  # the label of a row that has no target
_SLAB_LOGITS = {"cpu": 2**26}
_DEVICE_SLAB_LOGITS = 2**29


class VocabularyShard(NamedTuple):
    """The ids whose rows of the head are here. Rows past `size` are padding."""

    first: int
    size: int
    gather: Callable[[Tensor], Tensor]  # [...] -> [shards, ...]


class VocabularyLosses(NamedTuple):
    weighted: Tensor  # cross_entropy_weight * sum(cross_entropy) + kl_weight * kl; differentiable
    cross_entropy: Tensor  # [N], zero where there is no target
    kl: Tensor  # KL(teacher || student), summed over the rows that have a target


class _Softmax(NamedTuple):
    logits: Tensor  # [rows, columns]
    lse: Tensor  # [rows, 1], over all shards

    def at(self, column: Tensor) -> "_Softmax":
        return _Softmax(self.logits.gather(1, column).float(), self.lse)


@fused
def _log_sum_exp(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(1, keepdim=True)


@fused
def _divergence(student: _Softmax, teacher: _Softmax) -> Tensor:
    log_teacher = teacher.logits.float() - teacher.lse
    return (log_teacher - student.logits).add_(student.lse).mul_(log_teacher.exp_()).sum(1)


@fused
def _difference(student: _Softmax, teacher: _Softmax | None, teacher_share: float) -> Tensor:
    """The student's probabilities less a share of the teacher's. Overwrites fp32 logits."""
    result = student.logits.float().sub_(student.lse).exp_()
    if teacher is not None:
        result -= teacher.logits.float().sub_(teacher.lse).exp_().mul_(teacher_share)
    return result.to(student.logits.dtype)


def _softmax(hidden: Tensor, weight: Tensor, shard: VocabularyShard) -> _Softmax:
    logits = matmul_nt(hidden, weight)
    # Finite, so that padding adds 0 * finite to the KL. The product keeps its aligned width.
    logits[:, shard.size :].fill_(torch.finfo(logits.dtype).min / 4)
    # On a CPU, a few rows at a time keep the temporary in cache.
    parts = logits.split(max(1, 2**19 // len(weight))) if logits.is_cpu else [logits]
    return _Softmax(logits, shard.gather(torch.cat([_log_sum_exp(part) for part in parts])).logsumexp(0))


def vocabulary_losses(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    shard: VocabularyShard,
    cross_entropy_weight: float = 1.0,
    teacher_hidden: Tensor | None = None,
    kl_weight: float = 0.0,
) -> VocabularyLosses:
    """Cross-entropy of hidden [N, E] @ weight.T against labels [N], and KL from a teacher's logits.

    The gradient for `hidden` covers this shard's part of the vocabulary.
    """
    wants_hidden, wants_weight = (torch.is_grad_enabled() and x.requires_grad for x in (hidden, weight))
    with torch.no_grad():
        d_hidden = torch.empty_like(hidden) if wants_hidden else None
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if wants_weight else None
        lse, target_logit, kl = hidden.new_zeros(3, len(hidden), dtype=torch.float32)
        counted = (labels != IGNORE).float()
        column = (labels - shard.first).clamp(0, len(weight) - 1)[:, None]
        is_here = counted * (column[:, 0] == labels - shard.first)
        step = max(128, _SLAB_LOGITS.get(hidden.device.type, _DEVICE_SLAB_LOGITS) // len(weight) // 128 * 128)
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            student, teacher = _softmax(hidden[rows], weight, shard), None
            student_at_target, teacher_at_target = student.at(column[rows]), None
            target_logit[rows], lse[rows] = (x[:, 0] for x in student_at_target)
            if teacher_hidden is not None:
                teacher = _softmax(teacher_hidden[rows], weight, shard)
                teacher_at_target, kl[rows] = teacher.at(column[rows]), _divergence(student, teacher)
            if not (wants_hidden or wants_weight):
                continue
            # d = (a + b) softmax - a onehot - b teacher, for weights a and b. The target's entry is a
            # small difference, so it is taken in fp32. Rows without one are zeroed on the narrow side.
            total_weight, scale = cross_entropy_weight + kl_weight, counted[rows, None]
            at_target = _difference(student_at_target, teacher_at_target, kl_weight / total_weight)
            at_target -= is_here[rows, None] * (cross_entropy_weight / total_weight)
            d_logits = _difference(student, teacher, kl_weight / total_weight)
            d_logits.scatter_(1, column[rows], at_target.to(d_logits.dtype))
            if d_hidden is not None:
                d_hidden[rows] = matmul_nt(d_logits, weight.mT) * (scale * total_weight)
            if d_weight is not None:
                d_weight.add_(matmul_tn(d_logits, hidden[rows] * scale.to(hidden.dtype)), alpha=total_weight)
            del student, teacher, d_logits
        target_logit, kl = shard.gather(torch.stack([target_logit * is_here, kl * counted])).sum(0)
        cross_entropy = lse * counted - target_logit
        weighted = cross_entropy_weight * cross_entropy.sum() + kl_weight * kl.sum()
    attached = LossWithGradients(weighted, (d_hidden, d_weight)).attach(hidden, weight)
    return VocabularyLosses(attached, cross_entropy, kl.sum())
