import pytest
import torch

from sksa_train.ops import dsa_kl_loss
from sksa_train.ops.kl.function import indexer_kl
from sksa_train.ops.visibility import Candidates, Indexer, Teacher
from tests.ops import reference
from tests.ops.cases import Case, assert_same_with_gradients, in_fp64, seeds_and_dtypes


@seeds_and_dtypes(6)
@pytest.mark.parametrize("sparse", [False, True])
def test_loss_and_gradients_match_a_dense_mask(seed, dtype, sparse, backend, device):
    case = Case.draw(seed, device, dtype)
    case.top_k = max(case.top_k, 2)
    query, key, _ = case.attention_inputs()
    inputs, indices = case.indexer_inputs(), case.indices() if sparse else None
    loss = dsa_kl_loss(query, key, *inputs, indices, *case.lengths, backend=backend)
    assert torch.autograd.grad(loss, (query, key), allow_unused=True, retain_graph=True) == (None, None)

    exact = in_fp64(*inputs)
    mask = reference.visible(case.query_lengths, case.key_lengths, indices)
    target = reference.probabilities(*in_fp64(query, key), mask).mean(0)
    expected = reference.row_kl(target, reference.index_scores(exact[0], exact[1][:, 0], exact[2]), mask).mean()
    assert loss.dtype == torch.float32
    assert_same_with_gradients(loss, inputs, expected, exact, dtype)


@pytest.mark.parametrize("pooling", ["max", "sum"])
@pytest.mark.parametrize("sparse", [False, True])
def test_block_teacher_normalises_over_the_window_too(pooling, sparse, backend, device):
    n, size, window = 152, 4, 10
    case = Case.draw(3, device)
    case.query_lengths = case.key_lengths = [n]
    case.top_k = 6
    query, key, _ = case.attention_inputs()
    index_query, index_key, weight = case.indexer_inputs()
    indexer = Indexer(index_query, index_key[: n // size, 0], weight)
    indices = case.indices(size) if sparse else None
    mask = reference.visible([n], [n], indices, size, window)
    exact_query, exact_key = in_fp64(query, key)
    logits = torch.einsum("thd,shd->hts", exact_query, exact_key.repeat_interleave(case.heads // case.kv_heads, 1))
    lse = (logits * 0.3).masked_fill(~mask, -torch.inf).logsumexp(-1).T.detach().float().to(device)
    count = (torch.arange(n, dtype=torch.int32) - window + 1).clamp(min=0) // size
    candidates = Candidates(torch.zeros_like(count).to(device), count.to(device), size)
    routes = indices[:, 0] if sparse else None
    loss = indexer_kl(Teacher(query, key, lse, 0.3, pooling), indexer, candidates, routes, backend).attach(*indexer)

    by_block = reference.probabilities(exact_query, exact_key, mask, 0.3).mean(0).view(n, -1, size)
    target = by_block.amax(-1) if pooling == "max" else by_block.sum(-1)
    covered = mask[:, ::size] & (torch.arange(n // size) < count[:, None])
    exact = in_fp64(*indexer)
    assert_same_with_gradients(
        loss, indexer, reference.row_kl(target, reference.index_scores(*exact), covered).sum(), exact
    )


@pytest.mark.parametrize(("pooling", "target"), [("max", [10, 3, 20, 6]), ("sum", [3, 1, 6, 2])])
def test_worked_example(pooling, target, backend, device):
    attention = torch.tensor([0.10, 0.02, 0.01, 0.03, 0.20, 0.04, 0.02, 0.06], device=device)
    scores, ones = torch.tensor([-1, 0.2, 0.9, 0.5]), torch.ones(1, 1, 1, device=device)
    teacher = Teacher(ones, attention.log().view(8, 1, 1), ones[0] * 0, 1.0, pooling)
    indexer = Indexer(ones, (scores + 2).view(4, 1).to(device), ones[0])
    origin, count = torch.tensor([[0], [4]], dtype=torch.int32, device=device)
    loss = indexer_kl(teacher, indexer, Candidates(origin, count, 2), None, backend).loss
    p = torch.tensor(target) / sum(target)
    assert float(loss) == pytest.approx(float((p * (p.log() - scores.log_softmax(0))).sum()), abs=1e-6)
    assert pooling == "sum" or float(loss) == pytest.approx(0.2659, abs=1e-4)
