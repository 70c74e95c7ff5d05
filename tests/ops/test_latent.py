"""The operators on one wide key that all heads share, as MLA's absorbed form has."""

import pytest
import torch

from sksa_train.ops import dsa_kl_loss, sparse_attention
from sksa_train.ops.plan import tiles
from tests.ops import reference
from tests.ops.cases import Case, assert_same_with_gradients, in_fp64

# Heads, and the widths of the key and of the value.
SHAPES = [(3, 576, 512), (130, 24, 16), (20, 288, 256), (2, 330, 70), (5, 100, 300)]


def short_case(seed, shape, dtype, device):
    case = Case.draw(seed, device, dtype)
    case.query_lengths, case.key_lengths, case.top_k = [0, 2, 3], [2, 2, 150], [70, 5][seed % 2]
    case.heads, case.kv_heads, case.dim, case.index_dim = shape[0], 1, shape[1], 16
    return case


@pytest.mark.parametrize("in_key", [True, False], ids=["value in key", "value apart"])
@pytest.mark.parametrize(
    ("seed", "dtype"), [*((seed, torch.float32) for seed in range(5)), (5, torch.bfloat16), (6, torch.float16)], ids=str
)
def test_attention_and_its_gradients_match_a_dense_mask(seed, dtype, in_key, backend, device):
    deterministic = (seed + in_key) % 2 == 0
    shape = SHAPES[seed % len(SHAPES)]
    case, width = short_case(seed, shape, dtype, device), min(shape[1:]) if in_key else shape[2]
    block, window = [(1, 0), (1, 7), (4, 0), (3, 20)][seed % 4]
    indices, inputs = case.indices(block), case.attention_inputs()[:2]
    inputs += () if in_key else (case.normal(len(inputs[1]), 1, width),)
    value = width if in_key else inputs[2]
    out = sparse_attention(*inputs[:2], value, indices, *case.lengths, block, window, 0.1, backend, deterministic)
    exact, mask = in_fp64(*inputs), reference.visible(case.query_lengths, case.key_lengths, indices, block, window)
    expected = reference.attention(*exact[:2], exact[-1][..., :width], mask, 0.1)
    assert_same_with_gradients(out, inputs, expected, exact, dtype)


def test_a_value_that_is_a_slice_of_the_key_gives_the_same_gradients_over_many_slabs(backend, device, monkeypatch):
    monkeypatch.setattr(tiles, "_CPU_SCRATCH", 1)
    monkeypatch.setattr(tiles, "_GPU_SCRATCH", 1)
    case = short_case(1, SHAPES[0], torch.float32, device)
    case.query_lengths = [0, 2, 9]
    indices, (query, key, _) = case.indices(), case.attention_inputs()
    results = []
    for value in (512, key[..., :512]):
        out = sparse_attention(query, key, value, indices, *case.lengths, backend=backend)
        results.append([out, *torch.autograd.grad(out.square().sum(), (query, key))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("size", [1e-20, 1e15, torch.nan])
def test_sums_in_fixed_point_follow_the_gradients_size(size):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    case = short_case(1, SHAPES[0], torch.float32, device)
    indices, (query, key, _) = case.indices(), case.attention_inputs()
    outs = (
        sparse_attention(query, key, 512, indices, *case.lengths, backend="triton", deterministic=x) for x in (1, 0)
    )
    grad = torch.randn(len(query), 3, 512, device=device) * size
    fixed, floating = (torch.autograd.grad(out, key, grad)[0] / size for out in outs)
    torch.testing.assert_close(fixed, floating, equal_nan=True)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize(("seed", "dtype", "heads"), [(0, torch.float32, 18), (1, torch.bfloat16, 70)], ids=str)
def test_the_kl_and_its_gradients_match_a_dense_mask(seed, dtype, heads, sparse, backend, device):
    case = short_case(seed, (heads, 576), dtype, device)
    indices, teacher, student = case.indices() if sparse else None, case.attention_inputs()[:2], case.indexer_inputs()
    loss = dsa_kl_loss(*teacher, *student, indices, *case.lengths, backend=backend)
    (query, key, weight), mask = in_fp64(*student), reference.visible(case.query_lengths, case.key_lengths, indices)
    target = reference.probabilities(*in_fp64(*teacher), mask).mean(0).detach()
    expected = reference.row_kl(target, reference.index_scores(query, key[:, 0], weight), mask).mean()
    assert_same_with_gradients(loss, student, expected, (query, key, weight), dtype)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ((1, 640), 512, "at most 576"),
        ((2, 576), torch.zeros(4, 2, 8), "at most 256"),
        ((1, 576), 576, "is 1 to 512"),
        ((1, 64), 65, "a width needs"),
        ((2, 64), 32, "one key head"),
    ],
)
def test_shapes_that_no_kernel_takes_are_refused(key, value, message):
    with pytest.raises(ValueError, match=message):
        sparse_attention(torch.zeros(4, 2, key[1]), torch.zeros(4, *key), value, torch.zeros(4, 1, 1).int(), [4], [4])
