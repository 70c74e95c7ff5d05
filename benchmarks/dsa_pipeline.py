"""Token-level DSA from index scores to gradients: our three operators, and Megatron-Core's functions."""

from collections.abc import Callable
from functools import partial
from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor

from benchmarks.routes import random_indexer, realistic_indexer
from benchmarks.timing import best_times, peak_tensor_bytes
from sksa_train.ops import dsa_indexer, dsa_kl_loss, sparse_attention
from sksa_train.ops.attention.twin import selection_tile
from sksa_train.ops.plan.twin import union_factor
from sksa_train.ops.visibility import Candidates, Selection

HEADS, DIM, TOP_K = 8, 64, 256
Result = tuple[Tensor, Tensor, Tensor]  # routes [T, K], attention [T, H, d], KL


def _ours(q: Tensor, k: Tensor, v: Tensor, index_q: Tensor, index_k: Tensor, w: Tensor) -> Result:
    ends = [len(q)]
    indices, *flat = dsa_indexer(index_q[None], index_k[None, :, None], w[None], ends, ends, TOP_K)
    out = sparse_attention(q, k, v, indices, ends, ends)
    return indices[:, 0], out, dsa_kl_loss(q, k, *flat, indices, ends, ends)


def megatron_index_scores(dsa: ModuleType) -> Callable[..., Tensor]:
    """A method in Megatron-Core 0.16, and a function in 0.19."""
    return getattr(dsa, "_compute_index_scores", None) or partial(dsa.DSAIndexer._compute_index_scores, None)


def _megatron(*inputs: Tensor) -> Result:
    from megatron.core.transformer.experimental_attention_variant import dsa

    q, k, v, index_q, index_k, w = (x[:, None] for x in inputs)
    scores = megatron_index_scores(dsa)(index_q, w, index_k)
    scores = scores + torch.full(scores.shape[1:], -torch.inf).triu_(1)
    top = scores.topk(TOP_K).indices
    out = dsa.unfused_dsa_fn(q, k, v, top, DIM**-0.5)
    one_rank = SimpleNamespace(tp=SimpleNamespace(size=lambda: 1))
    loss = dsa.compute_dsa_indexer_loss(scores, top, q.detach(), k.detach(), DIM**-0.5, 1.0, True, one_rank)
    return top[0], out.view(-1, HEADS, DIM), loss


def _with_backward(forward: Callable[..., Result], inputs: list[Tensor], grad: Tensor) -> Result:
    routes, out, loss = forward(*inputs)
    torch.autograd.grad((out, loss), inputs, (grad, None))  # type: ignore[arg-type]
    return routes, out.detach(), loss.detach()


def compare(n: int) -> None:
    """Megatron-Core's cost does not depend on the routes, so it runs on the realistic ones only."""
    q, k, v, grad = torch.randn(4, n, HEADS, DIM)
    realistic, random = (
        [x.requires_grad_() for x in (q, k, v, *make(n, n, HEADS, DIM))] for make in (realistic_indexer, random_indexer)
    )
    peer = partial(_with_backward, _megatron, realistic, grad)
    peer_bytes, (top, expected, expected_loss) = peak_tensor_bytes(peer)
    peer_time = best_times({"peer": peer}, 1)["peer"]
    print(f"Megatron-Core: {peer_time:.1f} s, {peer_bytes / 2**20:,.0f} MiB", flush=True)
    for name, inputs in (("realistic", realistic), ("random", random)):
        ours = partial(_with_backward, _ours, inputs, grad)
        n_bytes, (routes, out, loss) = peak_tensor_bytes(ours)
        if inputs is realistic:
            same = (routes == top.sort().values).all(1)[TOP_K:]  # rounding can flip a near tie
            assert same.float().mean() > 0.99
            torch.testing.assert_close(out[TOP_K:][same], expected[TOP_K:][same], rtol=1e-3, atol=1e-4)
            torch.testing.assert_close(loss, expected_loss, rtol=1e-3, atol=0)
        seconds, position = best_times({"ours": ours})["ours"], torch.arange(n, dtype=torch.int32)
        factor = union_factor(Selection(routes, Candidates(position * 0, position + 1)), selection_tile(1), n)
        print(
            f"ours, {name} routes (union factor {factor:.1f}): {seconds:.2f} s, {peer_time / seconds:.1f}x; "
            f"{n_bytes / 2**20:,.0f} MiB, {peer_bytes / n_bytes:.0f}x less",
            flush=True,
        )
