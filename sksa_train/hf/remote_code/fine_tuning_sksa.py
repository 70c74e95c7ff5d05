"""What PEFT and TRL need in order to train the indexers. Neither asks a model for a loss or for modules of its own."""

import sys
from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

IGNORED_LABEL = -100


class _CarryLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor, weigh: Callable[[Tensor], Tensor] | None) -> Tensor:
        ctx.weigh, ctx.one = weigh, torch.ones_like(loss)
        return carrier.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.one * ctx.weigh(grad) if ctx.weigh else ctx.one, None


def carry_loss(carrier: Tensor, loss: Tensor, weigh: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """The carrier's values. A backward through them also minimises `loss`, times `weigh` of their gradient, or 1."""
    return _CarryLoss.apply(carrier, loss, weigh)


def _with_kl(fused_forward: Callable[..., Any]) -> Callable[..., Any]:
    """TRL's trainers make their loss from the log-probabilities that this gives, so those carry the KL.

    Their gradients add up to the micro-batch's share of the update, times any loss scale. That is the KL's weight too.
    """

    @wraps(fused_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            return fused_forward(self, *args, **kwargs)
        if kwargs.get("attention_mask") is None and all(kwargs.get(x) is not None for x in ("position_ids", "labels")):
            # TRL pads a pack with one more document, which has no target and must not teach the indexers.
            document = (kwargs["position_ids"] == 0).cumsum(1)
            last = (document * (kwargs["labels"] != IGNORED_LABEL)).amax(1, keepdim=True)
            kwargs["attention_mask"] = document <= last.clamp(min=1)
        found: list[Tensor] = []
        out = fused_forward(self, *args, kl_into=found, **kwargs)
        if found:
            weighted, is_target = self.config.indexer_kl_weight * found[0], out.label_mask
            out.log_probs = carry_loss(out.log_probs, weighted, lambda grad: (grad.abs() * is_target).sum())
            out.loss = out.loss + weighted * share_of_update(is_target, kwargs.get("num_items_in_batch"))
        return out

    return forward


def share_of_update(is_target: Tensor, targets_in_update: Tensor | int | None) -> Tensor | float:
    """What a micro-batch's mean weighs under gradient accumulation."""
    if targets_in_update is None:
        return 1.0
    return is_target.sum() / torch.as_tensor(targets_in_update, device=is_target.device).clamp(min=1)


class FineTuningHooks(nn.Module):
    """PEFT and TRL show themselves to a model only through the attributes that they read and set."""

    config: Any
    model: Any

    def __getattr__(self, name: str) -> Any:
        # PEFT asks for this just before it looks up the default targets by the model's type. These are Llama's.
        if name == "peft_config" and (peft := sys.modules.get("peft.utils")):
            defaults = peft.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
            defaults.setdefault(self.config.model_type, defaults["llama"])
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config" and self.config.indexer_kl_weight:
            self._add_indexers_to(value)
        elif name == "forward" and self.config.indexer_kl_weight and _is_trls(value):
            value = MethodType(_with_kl(value.__func__), self)
        super().__setattr__(name, value)

    def _add_indexers_to(self, adapters: dict[str, Any]) -> None:
        """As `modules_to_save` they are trained, stored with the adapter, merged, and switched off with it."""
        names = sorted({path.rpartition(".")[2] for path in self.model.indexers()})
        for adapter, settings in adapters.items():
            missing = [name for name in names if name not in (settings.modules_to_save or ())]
            if missing and not settings.inference_mode:
                settings.modules_to_save = [*(settings.modules_to_save or ()), *missing]
                sys.modules["peft.utils"]._set_trainable(self, adapter, module_names=missing, inference_mode=False)


def _is_trls(forward: Any) -> bool:
    return isinstance(forward, MethodType) and "fused_lm_head" in forward.__func__.__code__.co_varnames
