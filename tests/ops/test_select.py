import pytest
import torch

from sksa_train.ops import dsa_indexer
from sksa_train.ops.select.function import select_routes
from sksa_train.ops.visibility import Candidates, Indexer
from tests.ops import reference
from tests.ops.cases import Case, in_fp64, seeds_and_dtypes


def expected_routes(indexer, places, top_k, sinks=0):
    scores = reference.index_scores(*in_fp64(*indexer)).tolist()
    return [
        reference.top_ids(row[start : start + t + 1], top_k, sinks)
        for row, (start, t) in zip(scores, places, strict=True)
    ]


@seeds_and_dtypes(8)
def test_routes_match_a_sort(seed, dtype, backend, device):
    """Small integers make every score exact, and many of them equal."""
    case = Case.draw(seed, device, dtype)
    query, key, weight = case.indexer_inputs()
    query, key, weight = query.round(), key.round(), torch.randn_like(weight).mul(2).round()
    indices, *flat = dsa_indexer(query[None], key[None], weight[None], *case.lengths, case.top_k, backend=backend)
    assert indices.dtype == torch.int32
    assert indices[:, 0].tolist() == expected_routes((query, key[:, 0], weight), case.places, case.top_k)
    assert all(torch.equal(a, b) for a, b in zip(flat, (query, key, weight), strict=True))
    assert flat[0].requires_grad


@pytest.mark.parametrize(("top_k", "sinks"), [(8, 2), (2, 2), (1, 3), (300, 1)])
def test_sinks_outrank_everything_in_long_rows(top_k, sinks, backend, device):
    torch.manual_seed(0)
    counts = [0, 1, 2, 9, 299, 301, 1500, 2500]
    indexer = Indexer(*(torch.randn(shape, device=device) for shape in [(8, 4, 16), (2600, 16), (8, 4)]))
    origin, count = torch.tensor([[100] * 8, counts], dtype=torch.int32, device=device)
    routes = select_routes(indexer, Candidates(origin, count), top_k, sinks, backend)
    assert routes.tolist() == expected_routes(indexer, [(100, n - 1) for n in counts], top_k, sinks)


@pytest.mark.parametrize("value", [0.0, -0.0, float("nan"), float("inf")])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_equal_or_broken_scores_give_the_lowest_ids(value, backend, device):
    query, weight = torch.ones(1, 90, 2, 16, device=device), torch.full((1, 90, 2), value, device=device)
    indices, *_ = dsa_indexer(query, query[:, :, :1], weight, [90], [90], 4, backend=backend)
    assert indices[3:, 0].tolist() == [[0, 1, 2, 3]] * 87


@pytest.mark.parametrize("pattern", ["rising", "falling", "periodic", "two values"])
def test_scores_that_defeat_the_lanes_bound(pattern, backend, device):
    """With a period of the lanes, or many ties, more scores pass the bound than registers hold."""
    place = torch.arange(700.0)
    by_pattern = {
        "rising": place,
        "falling": 700 - place,
        "periodic": place % 64 * 16 + place // 64,
        "two values": place % 3 > 0,
    }
    key = by_pattern[pattern].float()[:, None].to(device)
    indexer = Indexer(torch.ones(4, 1, 1, device=device), key, torch.tensor([[1.0], [-1], [1], [-1]], device=device))
    places = [(3, 696), (21, 500), (0, 20), (37, 650)]
    origin, last = torch.tensor(places, dtype=torch.int32, device=device).T
    routes = select_routes(indexer, Candidates(origin, last + 1), 20, 1, backend)
    assert routes.tolist() == expected_routes(indexer, places, 20, 1)
