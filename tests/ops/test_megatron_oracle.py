"""Megatron-Core's own DSA functions as an outside oracle."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from megatron.core.transformer.experimental_attention_variant import dsa

from benchmarks import dsa_pipeline
from benchmarks.routes import random_indexer
from sksa_train.ops import dsa_indexer, dsa_kl_loss, sparse_attention

BATCH, LENGTH, TOP_K = 2, 72, 12
ONE_RANK = SimpleNamespace(tp=SimpleNamespace(size=lambda: 1))


def sequence_first(x, repeat=1):
    return x.cpu().unflatten(0, (BATCH, LENGTH)).transpose(0, 1).repeat_interleave(repeat, 2)


@pytest.mark.parametrize("sparse_loss", [False, True])
def test_top_k_attention_and_kl(sparse_loss, backend, device):
    torch.manual_seed(0)
    n = BATCH * LENGTH
    query, key, value = (torch.randn(n, heads, 16, device=device) for heads in (4, 2, 2))
    # Many heads and positive weights leave no ties, which Megatron-Core breaks in no fixed way.
    inputs = [torch.randn(n, 24, 16), torch.randn(n, 1, 16), torch.rand(n, 24) / 16]
    inputs = [x.to(device).requires_grad_() for x in inputs]
    ends = [LENGTH, n]
    batched = (x.unflatten(0, (BATCH, LENGTH)) for x in inputs)
    indices, *flat = dsa_indexer(*batched, ends, ends, TOP_K, backend=backend)
    loss = dsa_kl_loss(query, key, *flat, indices if sparse_loss else None, ends, ends, backend=backend)
    out = sparse_attention(query, key, value, indices, ends, ends, backend=backend)

    index_query, index_key, weight = map(sequence_first, inputs)
    scores = dsa._compute_index_scores(index_query, weight, index_key[:, :, 0])
    scores = scores + torch.full((LENGTH, LENGTH), -torch.inf).triu(1)
    top = scores.topk(TOP_K).indices
    ascending = top.sort().values
    causal = ascending.masked_fill(ascending > torch.arange(LENGTH)[:, None], -1)
    assert torch.equal(indices.cpu().view(BATCH, LENGTH, TOP_K).long(), causal)

    q, k, v = sequence_first(query), sequence_first(key, 2), sequence_first(value, 2)
    torch.testing.assert_close(sequence_first(out).flatten(2), dsa.unfused_dsa_fn(q, k, v, top, 0.25))
    expected = dsa.compute_dsa_indexer_loss(scores, top, q, k, 0.25, 1.0, sparse_loss, ONE_RANK)
    torch.testing.assert_close(loss.cpu(), expected)
    for got, wanted in zip(torch.autograd.grad(loss, inputs), torch.autograd.grad(expected, inputs), strict=True):
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-7)


def test_the_benchmarks_two_sides_compute_the_same_gradients():
    torch.manual_seed(0)
    layer, grad = dsa_pipeline.layer(400, random_indexer), torch.randn(400, dsa_pipeline.HEADS, dsa_pipeline.DIM)
    sides = dsa_pipeline.ours, partial(dsa_pipeline.peer, chunk=128)
    torch.testing.assert_close(*(dsa_pipeline.with_backward(side, layer, grad) for side in sides), rtol=1e-4, atol=1e-5)
