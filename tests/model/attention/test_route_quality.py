import pytest
import torch

from sksa_train.model.attention.route_quality import RouteQuality, Ties, count_ties, route_quality
from sksa_train.model.config import SksaConfig
from sksa_train.model.sequence.view import View
from sksa_train.ops.visibility import Indexer, Teacher


def test_worked_example():
    own = SksaConfig(block_size=2, budget=10, sink_tokens=2, local_window=4)
    view, ones = View([13], 4, torch.device("cpu")), torch.ones(16, 1, 1)
    attention = torch.tensor([10, 2, 1, 3, 20, 4, 2, 6, 9, 9, 9, 9, 9, 9, 9, 9.0])
    teacher = Teacher(ones, attention.log().view(16, 1, 1), None, 1.0)
    indexer = Indexer(ones, torch.tensor([0, 0.2, 0.5, 0.9, 5, 5, 5, 5]).view(8, 1), ones[:, 0])
    assert not route_quality(teacher, indexer, own, view).any()

    own = SksaConfig(block_size=2, budget=6, sink_tokens=2, local_window=4)
    rows, *sums = RouteQuality(*route_quality(teacher, indexer, own, view).tolist())
    # Queries 9 and 10 must take blocks 1 and 2. Queries 11 and 12 take 2 and 3 of (3, 20, 6): the best two.
    assert (rows, *sums) == pytest.approx((4, 4, 2 + 2 * 26 / 29, 2 + 2 * 26 / 29))
    indexer.key[1] = 0.7  # now they take blocks 1 and 3
    sums = RouteQuality(*route_quality(teacher, indexer, own, view).tolist())
    assert sums == pytest.approx((4, 2 + 2 * 0.5, 2 + 2 * 9 / 29, 2 + 2 * 26 / 29))


@pytest.mark.parametrize("scratch", [1, 2**21])
def test_a_pack_gives_the_sum_of_its_documents(scratch, monkeypatch):
    monkeypatch.setattr("sksa_train.ops.plan.tiles._CPU_SCRATCH", scratch)
    own, lengths = SksaConfig(block_size=2, budget=6, sink_tokens=2, local_window=4), [40, 3, 13, 150, 21]
    torch.manual_seed(0)
    shapes = [(1, 4, 8), (1, 2, 8), (1, 3, 4), (0.5, 4), (1, 3)]  # per token, and the rest
    documents = [[torch.randn(int(share * (n + -n % 4)), *rest) for share, *rest in shapes] for n in lengths]

    def quality(lengths, query, key, *indexer):
        view = View(lengths, 4, torch.device("cpu"))
        return route_quality(Teacher(query, key, None, 0.5), Indexer(*indexer), own, view)

    alone = sum(quality([n], *document) for n, document in zip(lengths, documents, strict=True))
    assert alone[0] == 31 + 0 + 4 + 141 + 12
    torch.testing.assert_close(quality(lengths, *map(torch.cat, zip(*documents, strict=True))), alone)


@pytest.mark.parametrize(
    ("query", "weight", "key", "is_dead"),
    [
        (1, 1, torch.arange(40.0), False),
        (1, -1, torch.arange(40.0), False),
        (1, 1, torch.eye(40)[5], False),  # one block stands out, and the others share the worst score
        (-1, 1, torch.arange(40.0), True),
        (1, 0, torch.arange(40.0), True),
        (1, 1, torch.eye(40)[0], True),  # only the sink stands out
        (1, -1, torch.eye(40)[5], True),  # all but one share the best score
        (torch.nan, 1, torch.arange(40.0), True),
    ],
)
@pytest.mark.parametrize("budget", [8, 400])
def test_an_indexer_is_dead_when_most_blocks_share_its_best_score(budget, query, weight, key, is_dead):
    own, view = (
        SksaConfig(block_size=2, budget=budget, sink_tokens=2, local_window=4),
        View([80], 4, torch.device("cpu")),
    )
    indexer = Indexer(torch.full((80, 1, 1), float(query)), key[:, None], torch.full((80, 1), float(weight)))
    ties = Ties(*count_ties(indexer, own, view).tolist())
    # From position 37 on, a query has the sink and 16 more blocks.
    assert ties == (43, 43 * is_dead) and ties.is_dead == is_dead
