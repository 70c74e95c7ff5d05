import numpy as np
import pytest

from sksa_train.data.lengths import Lengths
from sksa_train.data.packing import Mixture, Phase
from tests.data.corpora import numbered_corpus


def test_lengths_are_weighted_by_tokens():
    lengths = Lengths.from_counts({10: 20, 0: 5, 800: 1})
    assert lengths.describe([300]).splitlines() == [
        "document lengths, weighted by tokens: 10% up to 10, 50% up to 800, 90% up to 800, longest 800",
        "queries with more than 300 keys: 50.0%",
    ]
    assert lengths.share_over(300, seq_len=256) == lengths.share_over(800) == 0


@pytest.mark.parametrize("masked", [True, False])
def test_the_share_of_queries_over_a_budget_is_what_real_samples_have(tmp_path, masked):
    rng = np.random.default_rng(0)
    corpora = {
        numbered_corpus(tmp_path / "short", rng.integers(1, 90, 500)): 0.25,
        numbered_corpus(tmp_path / "long", rng.integers(100, 900, 300)): 0.75,
    }
    mixture = Mixture(list(corpora), list(corpora.values()), [Phase(1, 256)], 0, masked)
    keys = np.concatenate([np.arange(length) + 1 for n in range(1600) for length in mixture[n].lengths])
    for budget in (16, 64, 200):
        assert Lengths.of(corpora).share_over(budget, 256, masked) == pytest.approx((keys > budget).mean(), abs=0.01)
