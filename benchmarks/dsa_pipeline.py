"""Token-level DSA from an indexer's weights to gradients: our three operators, and Megatron-Core's chunked DSA.

Its indexer is one plain dot product x, which two of our heads give as ReLU(x) - ReLU(-x). It has one key-value head.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.routes import random_indexer
from benchmarks.timing import best_times, peak_tensor_bytes
from sksa_train.ops import dsa_indexer, dsa_kl_loss, sparse_attention
from sksa_train.ops.runtime.probes import drifting_indexer

HEADS, DIM, TOP_K = 8, 64, 256
QUERY_CHUNKS = (16, 32, 64, 128, 256, 512)  # the peer's own default, all queries at once, may not fit in memory


class Layer(NamedTuple):
    q: Tensor  # [T, H, d]
    k: Tensor  # [T, 1, d]
    v: Tensor
    to_index_query: Tensor  # [d, 2d]
    to_index_key: Tensor
    hidden: Tensor  # [T, 2d]; an indexer passes no gradient to it


class Result(NamedTuple):
    out: Tensor  # [T, H, d]
    loss: Tensor
    gradients: tuple[Tensor, ...]


def layer(n: int, make_indexer: Callable[..., tuple[Tensor, ...]]) -> Layer:
    """The hidden state is an index query and key side by side, and each projection picks its half."""
    index_query, index_key, _ = make_indexer(n, n, 1, DIM)
    trained = [torch.randn(n, heads, DIM) for heads in (HEADS, 1, 1)] + list(torch.eye(2 * DIM).split(DIM))
    return Layer(*(x.clone().requires_grad_() for x in trained), torch.cat([index_query[:, 0], index_key], 1))


def routes(x: Layer) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    ends, signs = [len(x.q)], torch.tensor([1.0, -1.0])
    index_query, index_key = (x.hidden[None, :, None] @ weight.T for weight in (x.to_index_query, x.to_index_key))
    weights = (signs * DIM**-0.5).repeat(1, len(x.q), 1)
    return dsa_indexer(index_query * signs[:, None], index_key, weights, ends, ends, TOP_K)


def ours(x: Layer) -> tuple[Tensor, Tensor]:
    (indices, *flat), ends = routes(x), [len(x.q)]
    return sparse_attention(x.q, x.k, x.v, indices, ends, ends), dsa_kl_loss(x.q, x.k, *flat, indices, ends, ends)


def peer(x: Layer, chunk: int) -> tuple[Tensor, Tensor]:
    """With all its caches on, so that its backward selects nothing again."""
    from megatron.core.transformer.experimental_attention_variant.dsa_min_memory import dsa_min_memory_gqa

    indexer = SimpleNamespace(
        config=SimpleNamespace(dsa_indexer_mode="simplified"),
        linear_q=SimpleNamespace(weight=x.to_index_query),
        linear_k=SimpleNamespace(weight=x.to_index_key),
        index_topk=TOP_K,
        index_head_dim=DIM,
        index_rotary_dim=0,
        rotary_pos_emb=None,
        softmax_scale=DIM**-0.5,
        pg_collection=SimpleNamespace(tp=SimpleNamespace(size=lambda: 1)),
    )
    out, loss = dsa_min_memory_gqa(
        *(tensor[:, None] for tensor in (x.q, x.k, x.v, x.hidden)),
        indexer,
        softmax_scale=DIM**-0.5,
        loss_coeff=1.0,
        use_indexer_rope=False,
        query_chunk_size=chunk,
        cache_routing=True,
        cache_indexer_k=True,
        cache_selected_scores=True,
        use_triton=False,
    )
    return out.view(*x.q.shape[:2], -1), loss


def with_backward(forward: Callable[[Layer], tuple[Tensor, Tensor]], x: Layer, grad: Tensor) -> Result:
    out, loss = forward(x)
    gradients = torch.autograd.grad((out, loss), x[:-1], (grad, torch.ones(())), materialize_grads=True)
    return Result(out.detach(), loss.detach(), gradients)


def assert_same(actual: Result, expected: Result) -> None:
    same_rows = torch.isclose(actual.out, expected.out, rtol=1e-3, atol=1e-4).flatten(1).all(1)
    assert same_rows.float().mean() > 0.99  # rounding can flip a near tie
    torch.testing.assert_close(actual.loss, expected.loss, rtol=1e-3, atol=0)


def compare(n: int) -> None:
    for name, make_indexer in (("drifting", drifting_indexer), ("random", random_indexer)):
        run = partial(with_backward, x=layer(n, make_indexer), grad=torch.randn(n, HEADS, DIM))
        peers = {str(chunk): partial(run, partial(peer, chunk=chunk)) for chunk in QUERY_CHUNKS}
        by_chunk = best_times(peers, 1)
        chunk = min(by_chunk, key=by_chunk.__getitem__)
        sides = {"peer": peers[chunk], "ours": partial(run, ours)}
        (peer_bytes, expected), (our_bytes, actual) = map(peak_tensor_bytes, sides.values())
        assert_same(actual, expected)
        times = best_times(sides)
        peer_time = min(times["peer"], by_chunk[chunk])
        tried = ", ".join(f"{size}: {seconds:.2f} s" for size, seconds in by_chunk.items())
        print(
            f"{name} routes\n  Megatron-Core by query chunk: {tried}"
            f"\n  Megatron-Core in chunks of {chunk}: {peer_time:.2f} s, {peer_bytes / 2**20:,.0f} MiB"
            f"\n  ours: {times['ours']:.2f} s, {our_bytes / 2**20:,.0f} MiB; {peer_time / times['ours']:.1f}x",
            flush=True,
        )
