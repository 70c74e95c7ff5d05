"""The twins on inputs long enough to take their large-size paths, and how their memory grows."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sksa_train.ops import dsa_indexer, dsa_kl_loss, sparse_attention
from sksa_train.ops.matmul import bmm
from sksa_train.ops.plan import twin as plan
from sksa_train.ops.visibility import Candidates, Selection
from tests.ops import reference
from tests.ops.cases import Case, assert_close, assert_same_with_gradients, in_fp64


def long_case(lengths, top_k):
    case = Case.draw(0, torch.device("cpu"))
    case.query_lengths = case.key_lengths = lengths
    case.heads, case.kv_heads, case.dim, case.index_heads, case.index_dim, case.top_k = 4, 2, 64, 8, 32, top_k
    return case


def select(case, index_inputs):
    return dsa_indexer(*(x[None] for x in index_inputs), *case.lengths, case.top_k)[0]


@pytest.mark.parametrize("sparse", [True, False])
def test_long_documents_match_a_dense_mask(sparse):
    case = long_case([3, 1300, 200], 48)
    inputs, index_inputs = case.attention_inputs(), case.indexer_inputs()
    exact, exact_index = in_fp64(*inputs), in_fp64(*index_inputs)
    scores = reference.index_scores(exact_index[0], exact_index[1][:, 0], exact_index[2])
    indices = select(case, index_inputs) if sparse else None
    mask = reference.visible(case.query_lengths, case.key_lengths, indices)
    if sparse:
        passed_over = reference.visible(case.query_lengths, case.key_lengths) & ~mask
        worst_chosen, best_other = (
            scores.masked_fill(~mask, 1e9).amin(1),
            scores.masked_fill(~passed_over, -1e9).amax(1),
        )
        assert (worst_chosen >= best_other - 1e-5).all()
        assert mask.sum(1).tolist() == [min(48, t + 1) for _, t in case.places]
        out = sparse_attention(*inputs, indices, *case.lengths)
        assert_same_with_gradients(out, inputs, reference.attention(*exact, mask), exact)
    loss = dsa_kl_loss(*inputs[:2], *index_inputs, indices, *case.lengths)
    expected = reference.row_kl(reference.probabilities(*exact[:2], mask).detach().mean(0), scores, mask).mean()
    assert_same_with_gradients(loss, index_inputs, expected, exact_index)


@pytest.mark.parametrize("tile", [1, 4, 32])
@pytest.mark.parametrize("block_size", [1, 4])
def test_every_length_of_tile_gives_the_same_results(tile, block_size, monkeypatch):
    monkeypatch.setattr(plan, "_TILES", (tile, tile))
    case = long_case([2, 300, 50], 9)
    inputs, index_inputs, indices = case.attention_inputs(), case.indexer_inputs(), case.indices(block_size).flip(2)
    exact, exact_index = in_fp64(*inputs), in_fp64(*index_inputs)
    mask = reference.visible(case.query_lengths, case.key_lengths, indices, block_size, 5)
    out = sparse_attention(*inputs, indices, *case.lengths, block_size, 5)
    assert_same_with_gradients(out, inputs, reference.attention(*exact, mask), exact)
    mask = reference.visible(case.query_lengths, case.key_lengths, indices)
    scores = reference.index_scores(exact_index[0], exact_index[1][:, 0], exact_index[2])
    expected = reference.row_kl(reference.probabilities(*exact[:2], mask).detach().mean(0), scores, mask).mean()
    loss = dsa_kl_loss(*inputs[:2], *index_inputs, indices, *case.lengths)
    assert_same_with_gradients(loss, index_inputs, expected, exact_index)


def test_rows_share_a_tile_only_where_they_choose_alike():
    n = torch.full((4096,), 4096, dtype=torch.int32)
    scattered = torch.rand(4096, 4096, generator=torch.Generator().manual_seed(0)).topk(64).indices.int()
    repeated = scattered[:, [0, *range(63)]]
    tiles = [
        plan.cheapest_tile(Selection(x, Candidates(0 * n, n)), 8, 1)
        for x in (scattered, repeated, 0 * scattered + scattered[0])
    ]
    assert tiles[0] == 1 < tiles[1] < tiles[2]


def test_batched_products_keep_fp32_and_pytorchs_setting():
    a, b = torch.randn(2, 8, 96, 640), torch.randn(2, 8, 640, 64)
    assert_close(bmm(a, b), a.double() @ b.double())
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max([self.size, *(x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


def test_no_tensor_grows_faster_than_the_length():
    sizes = []
    for length in (4096, 8192):
        case = long_case([length], 8)
        case.dim = case.index_dim = 4
        case.index_heads = 1
        inputs, index_inputs = case.attention_inputs(), case.indexer_inputs()
        with LargestTensor() as largest:
            indices = select(case, index_inputs)
            losses = [dsa_kl_loss(*inputs[:2], *index_inputs, covered, *case.lengths) for covered in (indices, None)]
            (sparse_attention(*inputs, indices, *case.lengths).sum() + sum(losses)).backward()
        sizes.append(largest.size)
    assert sizes[1] <= 2.1 * sizes[0]
    assert sizes[1] < 8192**2 / 4
