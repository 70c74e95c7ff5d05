"""Moving outliers from activations into weights, before both are rounded to int8.

A channel is divided by s where it is made, and multiplied by s in every weight that reads it. s is a power of two, so
this rounds nothing, not even in bf16: the model computes the same bits, and selects the same blocks and experts.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sksa_train.model.context import LayerState
from sksa_train.model.decoder import CausalLM
from sksa_train.model.feed_forward.mlp import MLP
from sksa_train.model.inference import read_batch
from sksa_train.model.roles import declared_roles
from sksa_train.ops.matmul import linear
from sksa_train.ops.rows import swiglu

# Around the median channel. The lower bound is tight because a quiet channel may be loud in other text.
_EXPONENTS = (-2, 8)
_SHARED_ROWS = 128  # that every expert is calibrated on, besides its own: a rare expert has too few


@dataclass
class Smoothing:
    factors: dict[str, list[Tensor]] = field(default_factory=dict)  # by parameter; they broadcast to its shape
    replaced: dict[str, Tensor] = field(default_factory=dict)  # new values, where no factor gives them
    unseen_experts: dict[int, list[int]] = field(default_factory=dict)  # by layer: those that no token chose

    def apply(self, name: str, weight: Tensor) -> Tensor:
        """It changes the weight in place."""
        if name in self.replaced:
            weight.copy_(self.replaced[name])
        for factor in self.factors.get(name, ()):
            weight.mul_(factor.to(weight.device))
        return weight


@torch.no_grad()
def calibrate(model: CausalLM, ids: Tensor, dtype: torch.dtype) -> Smoothing:
    """`dtype` is the one that the smoothed weights will be stored in."""
    smoothing, hooks = Smoothing(), []
    for index, layer in enumerate(model.model.layers):
        smoother = _LayerSmoother(smoothing, index, layer, dtype)
        watchers = {str(layer.mixer_name): smoother.input_norm, "mlp": smoother.post_attention_norm}
        for name, module in layer.named_modules():
            if isinstance(module, MLP):  # the layer's own, or its shared experts
                watchers[f"{name}.down_proj"] = partial(smoother.mlp, name)
        # A clamped gate does not scale with its up projection.
        if index in model.config.expert_layers and model.config.moe.swiglu_limit is None:
            watchers["mlp.experts"] = smoother.experts
        for name, watch in watchers.items():
            hooks.append(layer.get_submodule(name).register_forward_pre_hook(partial(_with_inputs, watch)))
    read_batch(model.model, ids)
    for hook in hooks:
        hook.remove()
    return smoothing


def _with_inputs(watch: Any, _: Any, inputs: tuple[Any, ...]) -> None:
    watch(*inputs)


def channel_scales(peaks: Tensor, weights: Iterable[Tensor]) -> Tensor:
    """sqrt(a channel's largest activation / the norm of the weights that read it), as a power of two.

    A token's rounding step follows its largest activation, and that noise reaches the output by the weights' norm.
    """
    norms = torch.stack([torch.linalg.vector_norm(x.flatten(0, -2), dim=0) for x in weights]).norm(dim=0)
    exponents = (peaks.log2() - norms.log2()) / 2
    exponents = exponents.where(exponents.isfinite(), torch.nan)  # a channel that is all zero stays as it is
    exponents = (exponents - exponents.nanmedian()).nan_to_num(0).round().clamp(*_EXPONENTS)
    return (2 ** (exponents.long() - _EXPONENTS[0])).float().cpu() * 2.0 ** _EXPONENTS[0]


def _exact_for_zero_centered(scales: Tensor, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Scales, and the weight w' of a norm that multiplies by 1 + w' = (1 + w) / s.

    Where `dtype` cannot hold that w' exactly, s moves towards 1 until it can. It always can for 1 <= s <= w, which
    is the case that matters: a channel that is loud because its norm's weight is large.
    """
    while True:
        gain = (weight + 1) / scales
        new = torch.where(scales == 1, weight, (gain - 1).to(dtype).float())
        if (is_exact := (new + 1 == gain) | (scales == 1)).all():
            return scales, new
        scales = torch.where(is_exact, scales, torch.where(scales > 1, scales / 2, scales * 2))


def _peaks(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, torch.inf, dim=0)


@dataclass
class _LayerSmoother:
    """Each method is called with a module's inputs, while the layer's weights are there."""

    smoothing: Smoothing
    index: int
    layer: Any
    dtype: torch.dtype

    def _multiply(self, names: Iterable[str], factor: Tensor) -> None:
        for name in self._present(names):
            self.smoothing.factors.setdefault(f"model.layers.{self.index}.{name}", []).append(factor)

    def _present(self, names: Iterable[str]) -> dict[str, Tensor]:
        parameters = dict(self.layer.named_parameters())
        return {name: parameters[name] for name in names if name in parameters}

    def _norm(self, norm: str, block: str, x: Tensor) -> None:
        """Every matrix that reads x is compensated. Those that will be rounded decide the scales."""
        roles = declared_roles(self.layer.get_submodule(block))
        readers = {f"{block}.{name}": role for name, role in roles.items() if role.reads_input}
        scales = channel_scales(_peaks(x), self._present(key for key in readers if readers[key].quantized).values())
        if (module := self.layer.get_submodule(norm)).zero_centered:
            scales, weight = _exact_for_zero_centered(scales, module.weight.float().cpu(), self.dtype)
            self.smoothing.replaced[f"model.layers.{self.index}.{norm}.weight"] = weight
        else:
            self._multiply([f"{norm}.weight"], 1 / scales)
        self._multiply(readers, scales)

    def input_norm(self, x: Tensor, *_: Any) -> None:
        self._norm("input_layernorm", self.layer.mixer_name, x)

    def post_attention_norm(self, x: Tensor, *_: Any) -> None:
        self._norm("post_attention_layernorm", "mlp", x)

    def mlp(self, name: str, x: Tensor, *_: Any) -> None:
        scales = channel_scales(_peaks(x), [self.layer.get_submodule(name).down_proj.weight])
        self._multiply([f"{name}.up_proj.weight"], 1 / scales[:, None])
        self._multiply([f"{name}.up_proj.bias"], 1 / scales)
        self._multiply([f"{name}.down_proj.weight"], scales)

    def experts(self, x: Tensor, _: Tensor, state: LayerState) -> None:
        assert state.experts is not None
        experts, per_expert = self.layer.mlp.experts, []
        shared = torch.linspace(0, len(x) - 1, _SHARED_ROWS, device=x.device).long()
        for expert, ((gate, up), down) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
            chose_it = (state.experts == expert).any(1)
            if not chose_it.any():
                self.smoothing.unseen_experts.setdefault(self.index, []).append(expert)
            rows = x[chose_it.index_fill(0, shared, True)]
            per_expert.append(channel_scales(_peaks(swiglu(linear(rows, gate), linear(rows, up))), [down]))
        scales = torch.stack(per_expert)  # [E, I]
        on_up = torch.stack([torch.ones_like(scales), 1 / scales], 1)
        self._multiply(["mlp.experts.gate_up_proj"], on_up[..., None])
        self._multiply(["mlp.experts.gate_up_proj_bias"], on_up)
        self._multiply(["mlp.experts.down_proj"], scales[:, None])
