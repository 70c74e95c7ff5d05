"""The one attention operator: a softmax over whichever keys a `Visibility` gives each row."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from sksa_train.ops.runtime.backend import kernels_for
from sksa_train.ops.visibility import Visibility

# Keys held elsewhere arrive in this many groups of heads, each while the last is computed.
_HEAD_GROUPS = 4


class Attended(NamedTuple):
    out: Tensor  # [N, H, d]; zero for a row that sees no key
    lse: Tensor  # [N, H] fp32, without gradient; -inf for a row that sees no key


class Exchange(Protocol):
    """Turns the keys that this rank holds into those that its rows read, and gradients back.

    Both calls start a transfer and return a function that waits for it.
    """

    def start_fetch(self, held: Tensor) -> Callable[[], Tensor]: ...

    def start_return(self, grad: Tensor) -> Callable[[], Tensor]: ...


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visibility: Visibility,
    scale: float,
    backend: str = "auto",
    deterministic: bool = False,
    exchange: Exchange | None = None,
    known: Attended | None = None,
) -> Attended:
    """Attention of query [N, H, d] over key and value [Nk, Hkv, d].

    With an `exchange`, `visibility` refers to the fetched keys, which backward fetches again
    instead of keeping. `known` is this call's earlier result, so that recompute can skip the work.
    """
    return Attended(*_Attention.apply(query, key, value, visibility, scale, backend, exchange, known))


@torch.no_grad()
def log_sum_exp(
    query: Tensor, key: Tensor, visibility: Visibility, scale: float, backend: str = "auto", deterministic: bool = False
) -> Tensor:
    """The `lse` of `attend`, without the work on values."""
    return attend(query, key, key, visibility, scale, backend, deterministic).lse


def has_vendor_kernel(inputs: tuple[Tensor, ...], backend: str, deterministic: bool) -> bool:
    """Whether `attend_causally` runs these in linear memory, and repeatably if that is asked for."""
    query = inputs[0]
    if query.is_cpu:
        return backend != "triton"
    adds_atomically = any(x.requires_grad for x in inputs)
    supported = query.is_cuda and query.element_size() == 2 and query.shape[2] % 8 == 0
    return backend == "auto" and supported and not (deterministic and adds_atomically)


def attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """One whole document, densely, on the vendor's kernels (cuDNN or flash)."""
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def _head_groups(
    query: Tensor, key: Tensor, value: Tensor, exchange: Exchange | None
) -> Iterator[tuple[slice, Tensor, Tensor]]:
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


def _join_heads(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        visibility: Visibility,
        scale: float,
        backend: str,
        exchange: Exchange | None,
        known: Attended | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.attention = kernels_for(backend, query).attention
        ctx.visibility, ctx.scale, ctx.exchange = visibility, scale, exchange
        if known is None:
            planned, outs, lses = None, [], []
            for heads, k, v in _head_groups(query, key, value, exchange):
                q = query[:, heads]
                if len(q) and len(k):
                    planned = planned or ctx.attention(visibility, q, k)
                    out, lse = planned.forward(q, k, v, scale)
                else:
                    out, lse = torch.zeros_like(q), q.new_full(q.shape[:2], -torch.inf).float()
                outs.append(out)
                lses.append(lse)
            out, lse = _join_heads(outs), _join_heads(lses)
        else:
            out, lse = known.out.detach(), known.lse.detach()
        ctx.save_for_backward(query, key, value, out, lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, lse = ctx.saved_tensors
        lse = lse.masked_fill(lse == -torch.inf, 0)  # keeps exp(-inf - lse) at 0
        exchange, planned = ctx.exchange, None
        dqs: list[Tensor] = []
        dkvs: list[Tensor] = []
        returning: list[Callable[[], Tensor]] = []
        for heads, k, v in _head_groups(query, key, value, exchange):
            q = query[:, heads]
            if len(q) and len(k):
                planned = planned or ctx.attention(ctx.visibility, q, k)
                results = (x[:, heads] for x in (out, lse, grad))
                dq, *dkv = planned.backward(q, k, v, *results, ctx.scale)
            else:
                dq, *dkv = map(torch.zeros_like, (q, k, v))
            dqs.append(dq)
            if exchange is None:
                dkvs += dkv
            else:
                dkvs += [wait() for wait in returning]
                returning = [exchange.start_return(x) for x in dkv]
        dkvs += [wait() for wait in returning]
        return _join_heads(dqs), _join_heads(dkvs[::2]), _join_heads(dkvs[1::2]), *[None] * 5
