"""Tensors of more than 2^31 elements. Only their last rows are touched, so the rest costs no memory."""

import builtins

import pytest
import torch
from triton.runtime import interpreter

from sksa_train.ops.attention.function import attend
from sksa_train.ops.attention.launcher import TritonAttention
from sksa_train.ops.int8.function import int8_kernels_for, quantize_rows
from sksa_train.ops.int8.launcher import product
from sksa_train.ops.kl.function import indexer_kl
from sksa_train.ops.runtime.backend import moved
from sksa_train.ops.select.function import select_routes
from sksa_train.ops.visibility import Candidates, Indexer, Selection, Teacher, Visibility
from tests.ops import reference
from tests.ops.cases import assert_close, assert_same_with_gradients, in_fp64
from tests.ops.guards import addresses_checked
from tests.ops.test_int8 import assert_nearest

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float16
HEADS, DIM, TAIL = 4, 256, 32
FAR = 2**31 // (HEADS * DIM)  # the first token that an int32 offset cannot reach
pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_properties().total_memory < 70 * 2**30,
    reason="a GPU has to hold these tensors whole",
)


@pytest.fixture(autouse=True)
def only_the_ends_of_long_grids(monkeypatch):
    """The interpreter runs a long grid's first programs, and the last of each quarter: one per head."""

    def programs(*bounds):
        if len(bounds) > 1 or (n := bounds[0]) < 2**14:
            return builtins.range(*bounds)
        return [*builtins.range(HEADS), *(n * (head + 1) // HEADS - 1 for head in builtins.range(HEADS))]

    monkeypatch.setattr(interpreter, "range", programs, raising=False)
    torch.manual_seed(0)
    with addresses_checked(monkeypatch):
        yield


def ending_in_noise(*shape):
    x = torch.empty(shape, dtype=DTYPE, device=DEVICE)
    x[-TAIL:] = torch.randn(TAIL, *shape[1:])
    return x


def on_device(x):
    return x.to(DEVICE, torch.int32)


def random_routes(n_blocks, top_k):
    routes = torch.rand(TAIL, n_blocks).topk(top_k).indices
    return routes, torch.zeros(TAIL, n_blocks, dtype=torch.bool).scatter_(1, routes, True)


def candidates_from(origin, count, block_size):
    return Candidates(on_device(torch.full((TAIL,), origin)), on_device(torch.full((TAIL,), count)), block_size)


def assert_attention_is_right(n_rows, visibility, mask):
    query, grad = (ending_in_noise(n_rows, HEADS, DIM) for _ in range(2))
    key, value = (ending_in_noise(FAR + TAIL, HEADS, DIM) for _ in range(2))
    inputs = [x.requires_grad_() for x in (query, key, value)]
    out = attend(*inputs, visibility, DIM**-0.5, "triton", deterministic=True).out
    exact = in_fp64(*(x[-TAIL:] for x in inputs))
    expected = reference.attention(*exact, mask)
    expected_gradients = torch.autograd.grad(expected, exact, grad[-TAIL:].cpu().double())
    for got, wanted in zip(
        (out, *torch.autograd.grad(out, inputs, grad)), (expected, *expected_gradients), strict=True
    ):
        assert_close(got[-TAIL:], wanted, DTYPE)

    # The default backward would clear all of dK and dV, so its kernel is launched on sums that end in zeros.
    sums = [torch.empty_like(key, dtype=torch.float32) for _ in range(2)]
    for x in sums:
        x[-TAIL:] = 0
    planned, dq = TritonAttention(visibility, query, key), torch.empty_like(query)
    by_row = (query, *planned.forward(query, key, value, DIM**-0.5), grad, None, dq)
    planned.launch_query_tiles(planned.settings("backward", key, value), DIM**-0.5, (key, value, *sums), by_row)
    for got, wanted in zip((dq[-TAIL:], sums[0][-TAIL:] * DIM**-0.5, sums[1][-TAIL:]), expected_gradients, strict=True):
        assert_close(got, wanted, DTYPE)


def test_far_queries_read_far_keys():
    spans = torch.zeros(FAR + TAIL, 1, 2, dtype=torch.int32)
    spans[FAR:, 0, 0], spans[FAR:, 0, 1] = FAR, FAR + 1 + torch.arange(TAIL)
    assert_attention_is_right(FAR + TAIL, Visibility(on_device(spans)), torch.ones(TAIL, TAIL, dtype=torch.bool).tril())


def test_far_keys_are_gathered():
    routes, chosen = random_routes(TAIL // 4, 3)
    selection = Selection(on_device(routes), candidates_from(FAR // 4, TAIL // 4, 4))
    visibility = Visibility(on_device(torch.zeros(TAIL, 0, 2)), selection=selection)
    assert_attention_is_right(TAIL, visibility, chosen.repeat_interleave(4, 1))


def test_far_index_keys_are_scored():
    far = 2**31 // DIM
    key = ending_in_noise(far + TAIL, DIM)
    key[-TAIL:].round_()
    query, weight = ending_in_noise(TAIL, 2, DIM).round_(), torch.ones(TAIL, 2, device=DEVICE)
    routes = select_routes(Indexer(query, key, weight), candidates_from(far, TAIL, 1), 5, backend="triton")
    scores = reference.index_scores(*in_fp64(query, key[-TAIL:], weight))
    assert routes.tolist() == [reference.top_ids(row, 5) for row in scores.tolist()]


def test_the_teacher_reads_far_keys():
    heads, size = 64, 16
    far, n_blocks = 2**31 // (heads * DIM), TAIL // size
    query, key = ending_in_noise(TAIL, heads, DIM), ending_in_noise(far + TAIL, heads, DIM)
    shapes = [(TAIL, 2, 16), (far // size + n_blocks, 16), (TAIL, 2)]
    indexer = Indexer(*(torch.randn(shape).div(2).to(DEVICE, DTYPE).requires_grad_() for shape in shapes))
    teacher = Teacher(query, key, torch.zeros(TAIL, heads, device=DEVICE), 0.1)
    loss = indexer_kl(teacher, indexer, candidates_from(far // size, n_blocks, size), None, "triton").attach(*indexer)

    attention = torch.einsum("thd,shd->hts", *in_fp64(query, key[-TAIL:])).mul(0.1).exp().sum(0)
    exact = in_fp64(*indexer)
    target, scores = attention.view(TAIL, n_blocks, size).amax(2), reference.index_scores(*exact)[:, -n_blocks:]
    expected = reference.row_kl(target, scores, torch.ones(TAIL, n_blocks, dtype=torch.bool)).sum()
    assert_same_with_gradients(loss, indexer, expected, exact, DTYPE)


def test_int8_activations():
    n_rows, width = 2**31 // 4096 + 32, 4096
    x, weight = ending_in_noise(n_rows, width), torch.ones(width, dtype=DTYPE, device=DEVICE)
    kernels = int8_kernels_for("triton", x)
    total, normed, rounded = kernels.norm_and_quantize(x, x, weight, 1e-6)
    assert torch.equal(total[-1], 2 * x[-1])
    assert_nearest([y[-1:] for y in rounded], normed[-1:])
    weight = moved(quantize_rows(torch.randn(width, width) / 64), DEVICE)
    expected = reference.int8_product([y[-1:] for y in rounded], weight, torch.float64)
    assert_close(kernels.product(rounded, weight, None, DTYPE)[-1:, -32:], expected[:, -32:], DTYPE)


def test_int8_experts():
    count, width = 2**31 // 2**19 + 1, 2**19 // 32
    values, scales = torch.empty(count, 32, width, dtype=torch.int8), torch.empty(count, 32, 1)
    values[-1], scales[-1] = last = quantize_rows(torch.randn(32, width))
    x, ends = quantize_rows(torch.randn(1, width)), (torch.arange(count) == count - 1).int()
    out = product(*moved((x, (values, scales), None, torch.float32, (torch.zeros(1).int(), ends)), DEVICE))
    assert_close(out, reference.int8_product(x, last, torch.float64))
