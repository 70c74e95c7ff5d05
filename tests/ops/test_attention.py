import pytest
import torch

from sksa_train.ops import sparse_attention
from sksa_train.ops.attention.function import attend, log_sum_exp
from sksa_train.ops.visibility import Visibility
from tests.ops import reference
from tests.ops.cases import (
    Case,
    assert_close,
    assert_same_with_gradients,
    in_fp64,
    seeds_and_dtypes,
)


@seeds_and_dtypes(12)
@pytest.mark.parametrize("deterministic", [False, True])
def test_output_and_gradients_match_a_dense_mask(seed, dtype, deterministic, backend, device):
    if deterministic and backend == "torch":
        pytest.skip("the twin has one backward")
    case = Case.draw(seed, device, dtype)
    block_size = [1, 4, 2, 8, 3, 32][seed % 6]
    window, scale = case.random.choice([0, 0, 1, 9, 50]), case.random.choice([None, 0.1])
    inputs, indices = case.attention_inputs(), case.indices(block_size)
    out = sparse_attention(*inputs, indices, *case.lengths, block_size, window, scale, backend, deterministic)
    exact = in_fp64(*inputs)
    mask = reference.visible(case.query_lengths, case.key_lengths, indices, block_size, window)
    assert out.dtype == dtype
    assert_same_with_gradients(out, inputs, reference.attention(*exact, mask, scale), exact, dtype)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_any_scale_is_taken(scale, backend, device):
    case = Case.draw(1, device)
    case.dim, case.top_k = 16, 20
    inputs, indices = case.attention_inputs(), case.indices()
    out = sparse_attention(*inputs, indices, *case.lengths, scale=scale, backend=backend)
    exact, mask = in_fp64(*inputs), reference.visible(case.query_lengths, case.key_lengths, indices)
    assert_same_with_gradients(out, inputs, reference.attention(*exact, mask, scale), exact)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("dim", "v_dim"), [(24, 16), (16, 40), (192, 128)])
def test_values_may_have_another_width_than_keys(dim, v_dim, deterministic, backend, device):
    case = Case.draw(1, device)
    case.dim, case.query_lengths, case.key_lengths, case.top_k = dim, [130, 20], [130, 45], 70
    query, key, _ = case.attention_inputs()
    inputs, indices = (query, key, case.normal(*key.shape[:2], v_dim)), case.indices()
    indices[:70, 0] = torch.arange(70)  # these rows keep everything
    out = sparse_attention(*inputs, indices, *case.lengths, backend=backend, deterministic=deterministic)
    exact, mask = in_fp64(*inputs), reference.visible(case.query_lengths, case.key_lengths, indices)
    assert_same_with_gradients(out, inputs, reference.attention(*exact, mask), exact)


@pytest.mark.parametrize(("block_size", "window"), [(1, 0), (4, 0), (4, 9), (6, 0), (32, 5)])
def test_rows_that_keep_everything_beside_rows_that_do_not(block_size, window, backend, device):
    """Whole documents, the end of one, and the start of one. A repeated id must not count as another."""
    case = Case.draw(2, device)
    case.dim, case.query_lengths, case.key_lengths = 16, [70, 3, 80, 150], [70, 3, 96, 150]
    indices = torch.arange(96 // block_size, dtype=torch.int32, device=device).repeat(303, 1, 1)
    indices[160:166, 0, 0] = indices[240:246, 0, 0] = 1
    inputs = case.attention_inputs()
    out = sparse_attention(*inputs, indices, *case.lengths, block_size, window, backend=backend)
    exact, mask = in_fp64(*inputs), reference.visible(case.query_lengths, case.key_lengths, indices, block_size, window)
    assert_same_with_gradients(out, inputs, reference.attention(*exact, mask), exact)


@pytest.mark.parametrize("seed", range(3))
def test_biased_spans_in_any_order_and_the_log_sum_exp(seed, backend, device):
    case = Case.draw(seed, device)
    inputs = case.attention_inputs()
    n_rows, n_keys = len(inputs[0]), len(inputs[1])
    spans = torch.randint(0, n_keys + 1, (n_rows, 6)).sort().values.view(n_rows, 3, 2).int()
    spans[::5, :, 1] = spans[::5, :, 0]
    span_bias = torch.tensor([0.0, 0.5, 3.0])
    visibility = Visibility(spans.to(device), span_bias.to(device))
    out, lse = attend(*inputs, visibility, 0.2, backend, deterministic=seed == 2)
    torch.testing.assert_close(log_sum_exp(*inputs[:2], visibility, 0.2, backend), lse)

    inside = (torch.arange(n_keys) >= spans[..., :1]) & (torch.arange(n_keys) < spans[..., 1:])
    mask, bias = inside.any(1), (inside * span_bias[:, None]).sum(1)
    query, key, _ = exact = in_fp64(*inputs)
    assert_same_with_gradients(out, inputs, reference.attention(*exact, mask, 0.2, bias), exact)
    logits = torch.einsum("thd,shd->hts", query, key.repeat_interleave(case.heads // case.kv_heads, 1)) * 0.2
    expected = (logits + bias).masked_fill(~mask, -torch.inf).logsumexp(-1).T
    sees = mask.any(1)
    assert_close(lse.cpu()[sees], expected[sees])
    assert (lse.cpu()[~sees] == -torch.inf).all()


def test_selecting_everything_is_dense_attention(backend, device):
    query, key, value = torch.randn(3, 70, 2, 16, device=device)
    indices = torch.arange(80, dtype=torch.int32, device=device).expand(70, 1, 80)
    out = sparse_attention(query, key, value, indices, [0, 70], [0, 70], backend=backend)
    heads_first = (x.transpose(0, 1) for x in in_fp64(query, key, value))
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(0, 1))


def test_no_tokens(backend, device):
    query = torch.zeros(0, 2, 16, device=device, requires_grad=True)
    key = torch.randn(5, 1, 16, device=device, requires_grad=True)
    indices = torch.zeros(0, 1, 4, dtype=torch.int32, device=device)
    sparse_attention(query, key, key, indices, [0], [5], backend=backend).sum().backward()
    assert query.grad.shape == query.shape
    assert not key.grad.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actual_seq_qlen": [4, 4]}, "must be cumulative"),
        ({"actual_seq_qlen": [6, 8]}, "more queries than keys"),
        ({"actual_seq_qlen": [8]}, "the same sequences"),
        ({"indices": torch.zeros(8, 2, dtype=torch.int32)}, r"int32 \[8, 1, K\]"),
        ({"key": torch.zeros(8, 3, 16)}, "must divide"),
        ({"value": torch.zeros(8, 1, 16)}, "must match"),
        ({"value": torch.zeros(8, 2, 258)}, "at most 256"),
        ({"query": torch.zeros(8, 4, 258), "key": torch.zeros(8, 2, 258)}, "at most 256"),
        ({"backend": "cuda"}, "use 'auto', 'triton' or 'torch'"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {
        "query": torch.zeros(8, 4, 16),
        "key": torch.zeros(8, 2, 16),
        "value": torch.zeros(8, 2, 16),
        "indices": torch.zeros(8, 1, 2, dtype=torch.int32),
        "actual_seq_qlen": [4, 8],
        "actual_seq_kvlen": [4, 8],
    }
    with pytest.raises(ValueError, match=message):
        sparse_attention(**arguments | change)
