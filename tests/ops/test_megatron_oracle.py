"""Megatron-Core's own DSA functions as an outside oracle."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from megatron.core.transformer.experimental_attention_variant import dsa

from benchmarks import dsa_pipeline, mla
from benchmarks.routes import random_indexer
from sksa_train.ops import dsa_indexer, dsa_kl_loss, sparse_attention
from tests.ops.cases import assert_close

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


@pytest.mark.parametrize("sparse_loss", [False, True])
def test_absorbed_mla(sparse_loss, backend, device):
    torch.manual_seed(0)
    n, top_k = 24, 7
    shapes = [(n, 3, 576), (n, 1, 576), (n, 24, 16), (n, 1, 16)]
    inputs = [x.to(device).requires_grad_() for x in (*map(torch.randn, shapes), torch.rand(n, 24) / 16)]
    indices, *flat = dsa_indexer(*(x[None] for x in inputs[2:]), [n], [n], top_k, backend=backend)
    out = sparse_attention(*inputs[:2], 512, indices, [n], [n], scale=0.07, backend=backend)
    loss = dsa_kl_loss(*inputs[:2], *flat, indices if sparse_loss else None, [n], [n], 0.07, backend)

    query, key, index_query, index_key, weight = (x.cpu()[:, None] for x in inputs)
    mask = torch.full((n, n), -torch.inf).triu(1)
    student, teacher = (index_query, weight, index_key[:, :, 0]), (query.detach(), key.detach().expand_as(query), 0.07)
    top, expected_loss = dsa.FusedDSAIndexerLoss.apply(*student, *teacher, top_k, 1.0, mask, sparse_loss, ONE_RANK)
    assert indices[top_k:, 0].tolist() == top[0, top_k:].sort().values.tolist()
    expected = dsa._unfused_absorbed_dsa_fn(query, key, top, 0.07, 512, mask)[:, 0]
    ours, theirs = (
        [x.cpu(), y.cpu(), *torch.autograd.grad(x.square().mean() + y, inputs)]
        for x, y in ((out, loss), (expected, expected_loss))
    )
    for got, wanted in zip(ours, theirs, strict=True):
        assert_close(got, wanted.cpu().double())


def test_the_mla_benchmarks_sides_compute_the_same_gradients():
    torch.manual_seed(0)
    layer, grad = mla.layer(300, random_indexer), torch.randn(300, mla.HEADS, mla.LATENT)
    expected = dsa_pipeline.with_backward(mla.ours, layer, grad)
    for side in (mla.absorbed, partial(mla.gathering, chunk=32)):
        torch.testing.assert_close(dsa_pipeline.with_backward(side, layer, grad), expected, rtol=1e-4, atol=1e-4)
