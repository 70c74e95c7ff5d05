import math
import random

import pytest
import torch

from sksa_train.ops.runtime.launch import recording
from sksa_train.ops.step.function import step_attention, step_routes
from sksa_train.ops.step.pages import Pages
from sksa_train.ops.visibility import Candidates, Indexer, Selection, Visibility
from tests.ops import reference
from tests.ops.cases import assert_close, in_fp64, seeds_and_dtypes

ROOM = 336  # keys per sequence; a multiple of every block and page below


def laid_out(arrays, lengths, page, device):
    """Arrays [rows, ROOM, ...] end to end, or in shuffled pages that they share, with NaN wherever no key lies."""
    if page is None:
        return [x.flatten(0, 1).to(device) for x in arrays], None
    joined = torch.cat(arrays, -1)
    joined[torch.arange(ROOM) >= torch.tensor(lengths)[:, None]] = torch.nan
    table = torch.randperm(len(lengths) * ROOM // page)
    pages = joined.reshape(-1, page, *joined.shape[2:])[table.argsort()].to(device)
    return pages.split([x.shape[-1] for x in arrays], -1), table.int().view(len(lengths), -1).to(device)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@seeds_and_dtypes(4)
@pytest.mark.parametrize("page", [None, 21])
def test_attention_matches_a_dense_mask(seed, dtype, page, backend, device):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    heads, kv_heads, dim, v_dim = [(4, 2, 16, 16), (3, 3, 24, 40), (66, 1, 16, 16), (9, 3, 64, 64)][seed % 4]
    size, top_k, lengths = [1, 4][seed % 2], [0, 5, 0, 40][seed % 4], [ROOM, draw.randint(1, ROOM), 1]
    query = torch.randn(3, heads, dim).to(dtype)
    arrays = [torch.randn(3, ROOM, kv_heads, width).to(dtype) for width in (dim, v_dim)]
    starts = [0 if page else row * ROOM for row in range(3)]
    counts = [max(0, n - 9) // size for n in lengths]
    routes = [sorted(draw.sample(range(n), min(n, top_k))) for n in counts]
    # A window, and before it either the routes or a second span with a bias.
    spans = [[(n * size, end), *[(n // 3, n // 2)] * (not top_k)] for n, end in zip(counts, lengths, strict=True)]
    candidates = Candidates(ints(starts, device) // size, ints(counts, device), size)
    padded = ints([x + [-1] * (top_k - len(x)) for x in routes], device)
    visibility = Visibility(
        ints(spans, device) + ints(starts, device)[:, None, None],
        None if top_k else torch.tensor([0, 2.0], device=device),
        Selection(padded, candidates) if top_k else None,
    )
    (key, value), table = laid_out(arrays, lengths, page, device)
    if page:
        key, value = [Pages(key, table)], [Pages(value, table)]
    if page and seed % 4 == 2:  # The second span has pages of its own, of another size.
        others, table = laid_out(arrays, lengths, 4, device)
        key, value = ([*x, Pages(other, table)] for x, other in zip((key, value), others, strict=True))
    out = step_attention(visibility, key, backend)(query.to(device), key, value, visibility, 0.2)

    assert out.dtype == dtype
    for row in range(3):
        mask, bias = torch.zeros(1, ROOM, dtype=torch.bool), torch.zeros(1, ROOM)
        for place, (lo, hi) in enumerate([*spans[row], *((x * size, (x + 1) * size) for x in routes[row])]):
            mask[0, lo:hi], bias[0, lo:hi] = True, 2.0 * (place == 1 and not top_k)
        exact = in_fp64(query[row, None], *(x[row] for x in arrays))
        assert_close(out[row, None], reference.attention(*exact, mask, 0.2, bias), dtype)


@pytest.mark.parametrize(("heads", "dim", "width"), [(20, 576, 512), (3, 24, 18)])
@pytest.mark.parametrize("page", [None, 21])
def test_a_value_may_be_the_start_of_its_key(heads, dim, width, page, backend, device):
    torch.manual_seed(0)
    query, keys, lengths = torch.randn(2, heads, dim), torch.randn(2, ROOM, 1, dim), [90, 7]
    starts, routes = ints([0, 0 if page else ROOM], device), ints([[3, 50, 70], [0, 2, -1]], device)
    selection = Selection(routes, Candidates(starts, ints([80, 3], device)))
    visibility = Visibility(ints([[(80, 90)], [(3, 7)]], device) + starts[:, None, None], None, selection)
    (key,), table = laid_out([keys], lengths, page, device)
    key = [Pages(key, table)] if page else key
    out = step_attention(visibility, key, backend)(query.to(device), key, width, visibility, 0.1)
    for row, seen in enumerate(([3, 50, 70, *range(80, 90)], [0, 2, *range(3, 7)])):
        q, k = in_fp64(query[row, None], keys[row, seen])
        assert_close(out[row, None], reference.attention(q, k, k[..., :width], torch.ones(1, len(k), dtype=bool), 0.1))


@seeds_and_dtypes(2)
@pytest.mark.parametrize("page", [None, 21])
def test_routes_match_a_sort(seed, dtype, page, backend, device):
    """Small integers make every score exact, and many of them equal."""
    torch.manual_seed(seed)
    (heads, dim, top_k, sinks), counts = [(3, 24, 20, 2), (70, 16, 64, 0)][seed % 2], [ROOM, 0, 20, 65, 200]
    query, key = (torch.randn(5, n, dim).round().to(dtype) for n in (heads, ROOM))
    weight = torch.randn(5, heads).mul(2).round()
    (array,), table = laid_out([key], counts, page, device)
    candidates = Candidates(ints([0 if page else row * ROOM for row in range(5)], device), ints(counts, device))
    routes = step_routes(Indexer(query.to(device), array, weight.to(device)), candidates, top_k, sinks, backend, table)
    scores = (reference.index_scores(*in_fp64(query[row, None], key[row], weight[row, None])) for row in range(5))
    expected = [reference.top_ids(x[0, :n].tolist(), top_k, sinks) for x, n in zip(scores, counts, strict=True)]
    assert routes.tolist() == expected


@pytest.mark.parametrize("with_routes", [False, True])
@pytest.mark.parametrize("group_size", [32, 128])
def test_a_bias_is_not_rounded_to_bf16(group_size, with_routes, backend, device):
    """One meta entry weighs as much as the G tokens beside it, so values of 1 and -1 cancel."""
    spans = ints([[[int(with_routes), group_size], [group_size, group_size + 1]]], device)
    first_key = Selection(ints([[0, -1]], device), Candidates(ints([0], device), ints([2], device)))
    bias = torch.tensor([0, math.log(group_size)], device=device)
    visibility = Visibility(spans, bias, first_key if with_routes else None)
    value = torch.ones(group_size + 1, 1, 8, dtype=torch.bfloat16, device=device)
    value[-1] = -1
    out = step_attention(visibility, value, backend)(value[:1], torch.zeros_like(value), value, visibility, 1.0)
    assert out.abs().max() < 1e-4


def test_a_row_without_candidates_ignores_its_routes(backend, device):
    """Both rows read keys 0 and 1 once: the first as a span, and the second by a route and a span."""
    value = torch.tensor([1.0, -1, 1, -1], device=device).view(4, 1, 1).repeat(1, 1, 8)
    selection = Selection(ints([[0], [0]], device), Candidates(ints([0, 2], device), ints([0, 1], device)))
    visibility = Visibility(ints([[[0, 2]], [[3, 4]]], device), None, selection)
    assert not step_attention(visibility, value, backend)(value[:2], value * 0, value, visibility, 1.0).any()


def sparse_step(query, pages, table, lengths):
    candidates = Candidates(torch.zeros_like(lengths), lengths - 4)
    routes = step_routes(Indexer(query, pages[:, :, 0], query[..., 0]), candidates, 32, 1, "triton", table)
    visibility = Visibility(torch.stack([lengths - 4, lengths], 1)[:, None], None, Selection(routes, candidates))
    keys = [Pages(pages, table)]
    return step_attention(visibility, keys, "triton")(query, keys, keys, visibility, 0.25)


def step_inputs(device):
    query, pages = (torch.randn(size, device=device, dtype=torch.bfloat16) for size in [(3, 4, 16), (60, 16, 2, 16)])
    return query, pages, torch.arange(60, dtype=torch.int32, device=device).view(3, 20), ints([20, 100, 200], device)


def test_a_step_reads_nothing_on_the_host():
    """Meta tensors hold no values, so any such read would raise."""
    with recording() as launches:
        sparse_step(*step_inputs("meta"))
    names = [x.kernel.__name__.removesuffix("_kernel") for x in launches]
    assert names == ["step_scores", "top_k", "step_attention", "merge_shares"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
def test_a_cuda_graph_follows_the_lengths():
    inputs, graph = step_inputs("cuda"), torch.cuda.CUDAGraph()
    before = sparse_step(*inputs)
    with torch.cuda.graph(graph):
        out = sparse_step(*inputs)
    inputs[-1].add_(57)
    graph.replay()
    assert torch.equal(out, sparse_step(*inputs)) and not torch.equal(out, before)
