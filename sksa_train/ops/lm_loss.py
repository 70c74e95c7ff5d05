"""Losses over the vocabulary, a slab of rows at a time, so all the logits never exist at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sksa_train.ops.fusion import fused
from sksa_train.ops.matmul import matmul_nt, matmul_tn
from sksa_train.ops.precomputed import LossWithGradients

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


@fused
def _log_sum_exp(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(1)


@fused
def _probabilities(logits: Tensor, lse: Tensor) -> Tensor:
    """Overwrites fp32 logits."""
    return logits.float().sub_(lse[:, None]).exp_()


def _logits(hidden: Tensor, weight: Tensor, shard: VocabularyShard) -> tuple[Tensor, Tensor]:
    logits = matmul_nt(hidden, weight)
    # Finite, so that padding adds 0 * finite to the KL. The product keeps its aligned width.
    logits[:, shard.size :].fill_(torch.finfo(logits.dtype).min / 4)
    return logits, shard.gather(_log_sum_exp(logits)).logsumexp(0)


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
            logits, lse[rows] = _logits(hidden[rows], weight, shard)
            target_logit[rows] = logits.gather(1, column[rows])[:, 0]
            if teacher_hidden is not None:
                teacher_logits, teacher_lse = _logits(teacher_hidden[rows], weight, shard)
                log_ratio = (teacher_logits.float() - logits).add_((lse[rows] - teacher_lse)[:, None])
                teacher = _probabilities(teacher_logits, teacher_lse)
                kl[rows] = log_ratio.mul_(teacher).sum(1)
            if not (wants_hidden or wants_weight):
                continue
            # d = (a + b) softmax - a onehot - b teacher, for weights a and b. A row without a
            # target is zeroed on the narrow side of each product.
            total_weight = cross_entropy_weight + kl_weight
            d_logits = _probabilities(logits, lse[rows])
            d_logits.scatter_add_(1, column[rows], is_here[rows, None] * (-cross_entropy_weight / total_weight))
            if teacher_hidden is not None:
                d_logits.sub_(teacher, alpha=kl_weight / total_weight)
            d_logits, scale = d_logits.to(hidden.dtype), counted[rows, None]
            if d_hidden is not None:
                d_hidden[rows] = matmul_nt(d_logits, weight.mT) * (scale * total_weight)
            if d_weight is not None:
                d_weight.add_(matmul_tn(d_logits, hidden[rows] * scale.to(hidden.dtype)), alpha=total_weight)
        target_logit, kl = shard.gather(torch.stack([target_logit * is_here, kl * counted])).sum(0)
        cross_entropy = lse * counted - target_logit
        weighted = cross_entropy_weight * cross_entropy.sum() + kl_weight * kl.sum()
    attached = LossWithGradients(weighted, (d_hidden, d_weight)).attach(hidden, weight)
    return VocabularyLosses(attached, cross_entropy, kl.sum())
