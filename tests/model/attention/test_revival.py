"""The gradient that brings back an indexer whose products of query and key are all negative."""

import pytest
import torch

from sksa_train.model.attention.indexer_loss import kl_rows, kl_with_gradients
from sksa_train.model.config import DsaConfig
from sksa_train.model.context import ForwardContext, RowSample
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.model.sequence.view import View
from sksa_train.ops.visibility import Indexer, Teacher

LENGTHS, HEADS, WIDTH = [45, 9, 30], 2, 8


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("sparse", [False, True], ids=["warm-up", "sparse"])
def test_only_rows_without_a_gradient_are_pulled_towards_their_latest_block(sparse, stride, backend, device):
    own = DsaConfig(budget=6, local_window=3, sink_tokens=2, kl_on_sinks=False)
    view, random = View(LENGTHS, 1, device), torch.Generator().manual_seed(0)
    run = ForwardContext(view, backend, sparse, kl=True, kl_sample=RowSample(stride, (0,)))
    rows = torch.arange(view.n_text)[kl_rows(run).on_host].tolist()
    key, weight = torch.rand(view.n_text, WIDTH, generator=random), torch.randn(len(rows), HEADS, generator=random)
    query = -torch.rand(len(rows), HEADS, WIDTH, generator=random)
    query[::2, 0] *= -1  # in every other row one head is alive
    teacher_query, teacher_key = (torch.randn(n, 1, 16, generator=random) for n in (len(rows), view.n_text))

    counts = [max(0, int(position) - 2) for position in view.position]
    chosen = [
        [0, 1, *range(n - 6, n - 2)] if sparse and n >= 8 else list(range(min(n, 6) if sparse else n)) for n in counts
    ]
    routes = torch.tensor([x + [-1] * (6 - len(x)) for x in chosen]).int().to(device) if sparse else None
    indexer = Indexer(*(x.to(device).requires_grad_() for x in (query, key, weight)))
    teacher = Teacher(teacher_query.to(device), teacher_key.to(device), None, 1.0)
    loss = kl_with_gradients(teacher, indexer, own, run, routes, TensorParallel()).attach(*indexer) * stride

    (q, k, w), kl, pull = (x.detach().cpu().double().requires_grad_() for x in indexer), 0, 0
    for i, row in enumerate(rows):
        if blocks := [row - view.position[row] + block for block in chosen[row][2:]]:
            target = (teacher_key[blocks, 0].double() @ teacher_query[i, 0].double()).softmax(0)
            kl += target @ (target.log() - (w[i] @ (q[i] @ k[blocks].T).relu()).log_softmax(0))
            if i % 2 and counts[row] - 2 >= 16:
                pull -= (q[i] @ k[blocks[-1]].detach()).sum() / (HEADS * WIDTH) ** 0.5
    assert pull > 0 and loss.item() == pytest.approx(stride * kl.item(), rel=1e-4)
    expected = torch.autograd.grad(stride * (kl + pull), (q, k, w))
    for actual, wanted in zip(torch.autograd.grad(loss, indexer), expected, strict=True):
        torch.testing.assert_close(actual.cpu().double(), wanted, rtol=1e-3, atol=1e-4)
