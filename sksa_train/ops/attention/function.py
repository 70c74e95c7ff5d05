"""The one attention operator: a softmax over whichever keys a `Visibility` gives each row."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from sksa_train.ops.latent.shapes import is_latent
from sksa_train.ops.runtime.backend import is_repeatable, kernels_for
from sksa_train.ops.visibility import Value, Visibility

# Keys held elsewhere arrive in this many groups of heads, each while the last is computed.
_HEAD_GROUPS = 4


class Attended(NamedTuple):
    out: Tensor  # [N, H, dv]; zero for a row that sees no key
    lse: Tensor  # [N, H] fp32, without gradient; -inf for a row that sees no key


class Exchange(Protocol):
    """Turns the keys that this rank holds into those that its rows read, and gradients back.

    Both calls start a transfer and return a function that waits for it.
    """

    def start_fetch(self, held: Tensor) -> Callable[[], Tensor]: ...

    def start_return(self, grad: Tensor) -> Callable[[], Tensor]: ...


class SharedPlan:
    """Lets forward passes with the same visibility and shapes use the plan of the first."""

    planned: Any = None


def attend(
    query: Tensor,
    key: Tensor,
    value: Value,
    visibility: Visibility,
    scale: float,
    backend: str = "auto",
    deterministic: bool = False,
    exchange: Exchange | None = None,
    known: Attended | None = None,
    shared_plan: SharedPlan | None = None,
    sink_logits: Tensor | None = None,
) -> Attended:
    """Attention of query [N, H, d] over key [Nk, Hkv, d] and value [Nk, Hkv, dv], with a positive scale.

    With an `exchange`, `visibility` refers to the fetched keys, which backward fetches again
    instead of keeping. `known` is this call's earlier result, so that recompute can skip the work.
    `sink_logits` [H] join each row's softmax, and its log-sum-exp, as keys whose value is zero.
    """
    assert exchange is None or isinstance(value, Tensor)
    plan = _planner(visibility, backend, deterministic, query, value)
    shared_plan = shared_plan or SharedPlan()
    return Attended(*_Attention.apply(query, key, value, sink_logits, plan, scale, exchange, known, shared_plan))


@torch.no_grad()
def log_sum_exp(
    query: Tensor, key: Tensor, visibility: Visibility, scale: float, backend: str = "auto", deterministic: bool = False
) -> Tensor:
    """The `lse` of `attend`, without the work on values."""
    plan = _planner(visibility, backend, deterministic, query)
    return plan(query, key).forward(query, key, None, scale)[1] if len(query) and len(key) else _sees_nothing(query)


def _planner(
    visibility: Visibility, backend: str, deterministic: bool, like: Tensor, value: Value | None = None
) -> Callable[..., Any]:
    """From a query and a key to the backend's plan, which then serves every group of heads."""
    kernels, deterministic = kernels_for(backend, like), is_repeatable(deterministic)
    attention = kernels.latent_attention if is_latent(like, value) else kernels.attention
    return lambda query, key: attention(visibility, query, key, deterministic)


def _sees_nothing(query: Tensor) -> Tensor:
    return query.new_full(query.shape[:2], -torch.inf, dtype=torch.float32)


def has_vendor_kernel(inputs: tuple[Tensor, ...], backend: str, deterministic: bool) -> bool:
    """Whether `attend_causally` runs these in linear memory, and repeatably if that is asked for."""
    query, _, value = inputs
    if query.is_cpu:
        return backend != "triton"
    adds_atomically = any(x.requires_grad for x in inputs)
    supported = query.is_cuda and query.element_size() == 2 and max(query.shape[2], value.shape[2]) % 8 == 0
    return backend == "auto" and supported and not (is_repeatable(deterministic) and adds_atomically)


def attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """One whole document, densely, on the vendor's kernels (cuDNN or flash).

    Flash attention takes one head size, so narrower heads are padded with zeros, which change no product.
    """
    width = max(query.shape[2], value.shape[2])
    padded = (x if x.shape[2] == width else F.pad(x, (0, width - x.shape[2])) for x in (query, key, value))
    q, k, v = (x.transpose(0, 1)[None] for x in padded)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out[0, ..., : value.shape[2]].transpose(0, 1)


def _head_groups(
    query: Tensor, key: Tensor, value: Any, exchange: Exchange | None
) -> Iterator[tuple[slice, Tensor, Value]]:
    """Query heads with their keys and values, the next group already under way."""
    if exchange is None:
        yield slice(None), key, value
        return
    kv_heads = key.shape[1]
    n_groups = max(n for n in range(1, _HEAD_GROUPS + 1) if kv_heads % n == 0)
    heads = query.shape[1] // n_groups
    started = (
        (exchange.start_fetch(k), exchange.start_fetch(v))
        for k, v in zip(key.chunk(n_groups, 1), value.chunk(n_groups, 1), strict=True)
    )
    arriving = next(started)
    for group in range(n_groups):
        (wait_key, wait_value), arriving = arriving, next(started, arriving)
        yield slice(group * heads, (group + 1) * heads), wait_key(), wait_value()


def join_heads(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Value,
        sink_logits: Tensor | None,
        plan: Callable[..., Any],
        scale: float,
        exchange: Exchange | None,
        known: Attended | None,
        shared: SharedPlan,
    ) -> tuple[Tensor, Tensor]:
        ctx.plan, ctx.scale, ctx.exchange = plan, scale, exchange
        if known is None:
            outs, lses = [], []
            for heads, k, v in _head_groups(query, key, value, exchange):
                q = query[:, heads]
                if len(q) and len(k):
                    shared.planned = shared.planned or plan(q, k)
                    out, lse = shared.planned.forward(q, k, v, scale)
                else:
                    out, lse = q.new_zeros(*q.shape[:2], v if isinstance(v, int) else v.shape[2]), _sees_nothing(q)
                outs.append(out)
                lses.append(lse)
            out, lse = join_heads(outs), join_heads(lses)
            if sink_logits is not None:
                # Given this result and log-sum-exp, the backward kernels need not know of the sinks.
                out, lse = out.mul_((lse - sink_logits).sigmoid_()[..., None]), lse.logaddexp(sink_logits.to(lse.dtype))
        else:
            out, lse = known.out.detach(), known.lse.detach()
        ctx.value_width = value if isinstance(value, int) else None
        ctx.save_for_backward(query, key, None if isinstance(value, int) else value, out, lse, sink_logits)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, lse, sink_logits = ctx.saved_tensors
        lse = lse.masked_fill(lse == -torch.inf, 0)  # keeps exp(-inf - lse) at 0
        exchange, planned = ctx.exchange, None
        dqs: list[Tensor] = []
        dkvs: list[Tensor] = []
        returning: list[Callable[[], Tensor]] = []
        for heads, k, v in _head_groups(query, key, ctx.value_width or value, exchange):
            q = query[:, heads]
            if len(q) and len(k):
                planned = planned or ctx.plan(q, k)
                results = (x[:, heads] for x in (out, lse, grad))
                dq, *dkv = planned.backward(q, k, v, *results, ctx.scale)
            else:
                dq, *dkv = (torch.zeros_like(x) for x in (q, k, v) if isinstance(x, Tensor))
            dqs.append(dq)
            if exchange is None:
                dkvs += dkv
            else:
                dkvs += [wait() for wait in returning]
                returning = [exchange.start_return(x) for x in dkv]
        dkvs += [wait() for wait in returning]
        d_value = None if value is None else join_heads(dkvs[1::2])
        d_sinks = None
        if ctx.needs_input_grad[3]:
            d_sinks = -((sink_logits - lse).exp_() * (grad.to(lse.dtype) * out).sum(2)).sum(0).to(sink_logits.dtype)
        return join_heads(dqs), join_heads(dkvs[::2]), d_value, d_sinks, *[None] * 5
