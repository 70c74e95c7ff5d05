"""The Triton path as long inputs take it: many slabs, programs that take several steps, long scans."""

from collections import Counter

import pytest
import torch

from sksa_train.ops import dsa_indexer, dsa_kl_loss, sparse_attention
from sksa_train.ops.plan import launcher as plan_triton
from sksa_train.ops.plan import tiles
from sksa_train.ops.plan import twin as plan
from sksa_train.ops.runtime import launch
from sksa_train.ops.runtime.settings import TWO_PASSES, Settings, assuming, trying
from sksa_train.ops.visibility import Candidates, Selection
from tests.ops import reference
from tests.ops.cases import Case, assert_same_with_gradients, in_fp64
from tests.ops.guards import addresses_checked, poisoned_memory
from tests.ops.test_select import expected_routes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setattr(tiles, "_CPU_SCRATCH", 1024)
    monkeypatch.setattr(tiles, "_GPU_SCRATCH", 1024)
    monkeypatch.setattr(plan_triton, "_SCAN", 64)
    monkeypatch.setattr(launch, "_PROGRAMS", 2)
    with poisoned_memory(), addresses_checked(monkeypatch) as recorded:
        yield recorded


def counted(launches):
    return Counter(x.kernel.__name__ for x in launches)


def long_case(dtype, heads=2):
    case = Case.draw(0, DEVICE, dtype)
    case.query_lengths, case.key_lengths = [3, 150, 0, 141], [3, 290, 5, 270]
    case.heads, case.kv_heads, case.dim, case.index_heads, case.index_dim, case.top_k = heads, 1, 16, 1, 16, 9
    return case


@pytest.mark.parametrize(("block_size", "heads", "dtype"), [(1, 1, torch.float16), (4, 3, torch.float32)], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_attention(block_size, heads, dtype, deterministic, launches):
    case = long_case(dtype, heads)
    inputs, indices = case.attention_inputs(), case.indices(block_size)
    out = sparse_attention(*inputs, indices, *case.lengths, block_size, 9, None, "triton", deterministic)
    exact, mask = in_fp64(*inputs), reference.visible(case.query_lengths, case.key_lengths, indices, block_size, 9)
    assert_same_with_gradients(out, inputs, reference.attention(*exact, mask), exact, dtype)
    assert counted(launches)["query_tile_kernel"] >= 4
    assert counted(launches)["transpose_kernel"] >= 2 if deterministic else "key_tile_kernel" not in counted(launches)


def test_selection(launches):
    case = long_case(torch.float16)
    query, key, weight = (x.mul(2).round() for x in case.indexer_inputs())
    indices, *_ = dsa_indexer(query[None], key[None], weight[None], *case.lengths, case.top_k, backend="triton")
    assert indices[:, 0].tolist() == expected_routes((query, key[:, 0], weight), case.places, case.top_k)
    assert counted(launches)["top_k_kernel"] == 3


@pytest.mark.parametrize("sparse", [False, True])
def test_kl(sparse, launches, monkeypatch):
    if sparse:
        monkeypatch.setattr(launch, "_PROGRAMS", 16)  # two programs share each tile's query gradient
    case = long_case(torch.float16, heads=1)
    query, key, _ = case.attention_inputs()
    inputs, indices = case.indexer_inputs(), case.indices() if sparse else None
    loss = dsa_kl_loss(query, key, *inputs, indices, *case.lengths, backend="triton")
    exact, mask = in_fp64(*inputs), reference.visible(case.query_lengths, case.key_lengths, indices)
    target = reference.probabilities(*in_fp64(query, key), mask).mean(0)
    expected = reference.row_kl(target, reference.index_scores(exact[0], exact[1][:, 0], exact[2]), mask).mean()
    assert_same_with_gradients(loss, inputs, expected, exact, torch.float16)
    shares = [x.grid[2] for x in launches if x.kernel.__name__ == "index_dq_kernel"]
    assert len(shares) == 3 and max(shares) == 1 + sparse


@pytest.mark.parametrize("backward", [Settings(128, 32, 4, 2), TWO_PASSES])
def test_other_tile_sizes_give_the_same_attention(backward, launches):
    case = long_case(torch.float16, heads=1)
    inputs, indices = case.attention_inputs(), case.indices(2)
    wide, narrow = Settings(64, 128, 4, 2), Settings(128, 32, 4, 2)
    with trying({"sparse_forward": wide, "sparse_backward": backward, "sparse_dq": narrow, "sparse_dkv": wide}):
        out = sparse_attention(*inputs, indices, *case.lengths, 2, backend="triton")
        exact, mask = in_fp64(*inputs), reference.visible(case.query_lengths, case.key_lengths, indices, 2)
        assert_same_with_gradients(out, inputs, reference.attention(*exact, mask), exact, torch.float16)
    assert {(x.options["ROWS"], x.options["COLUMNS"]) for x in launches if "COLUMNS" in x.options} == {
        (64, 128),
        (128, 32),
    }


def test_the_settings_of_gpus_without_warp_groups(launches):
    case = long_case(torch.bfloat16)
    inputs, indices = case.attention_inputs(), case.indices(4)
    with assuming(80):
        out = sparse_attention(*inputs, indices, *case.lengths, 4, 9, backend="triton")
        exact, mask = in_fp64(*inputs), reference.visible(case.query_lengths, case.key_lengths, indices, 4, 9)
        assert_same_with_gradients(out, inputs, reference.attention(*exact, mask), exact, torch.bfloat16)


def test_the_plan_is_its_twins(launches):
    case = long_case(torch.float32)
    origin, position = torch.tensor(case.places, dtype=torch.int32, device=DEVICE).T
    routes, candidates = case.indices()[:, 0].flip(1), Candidates(origin, position + 1)
    twin = plan.selected_unions(Selection(routes, candidates), 64, 568)
    slabs = list(plan_triton.planned_slabs(candidates, routes, 64, 568, 0))
    assert len(slabs) == 5
    for slab, blocks, count in zip(slabs, twin.blocks, twin.counts, strict=True):
        assert slab.counts == count and torch.equal(slab.blocks[0, :count], blocks[:count])
    assert torch.equal(torch.cat([plan_triton.route_slots(x) for x in slabs]), twin.slots.flatten(0, 1)[: len(routes)])
