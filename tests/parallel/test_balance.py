"""Ranks get equal shares of the query-key pairs."""

import numpy as np
import pytest

from sksa_train.model.sequence.streams import padded_lengths
from sksa_train.parallel.zigzag import zigzag
from sksa_train.recipe.loading import load_recipe
from sksa_train.train.batches import Batches
from sksa_train.train.planning.job import plan_job
from tests.parallel.published import CHUNK, published_job
from tests.train.jobs import EVERY_KIND, write_random_corpus

KINDS = ["full", "ksa", "cksa", "sksa", "dsa"]
CONFIG = published_job(KINDS).stages[0].config
PAIRS_BEFORE = {
    layer.kind: np.r_[0, layer.pattern.keys_read(np.arange(2**18), True).cumsum()] for layer in CONFIG.layer_specs
}


def imbalance(lengths, cp):
    """By layer kind, the busiest rank's pairs over the mean: ranks meet in every layer."""
    padded = padded_lengths(lengths, CHUNK)
    runs, ranks = zigzag(padded, CHUNK, cp)
    loads = {kind: np.bincount(ranks, sums[runs.stop] - sums[runs.start], cp) for kind, sums in PAIRS_BEFORE.items()}
    assert all(load.sum() == PAIRS_BEFORE[kind][padded].sum() for kind, load in loads.items())
    return {kind: round(float(load.max() / load.mean()), 3) for kind, load in loads.items()}


def mixed_pack(rng, median, slots=131072):
    ends = np.ceil(rng.lognormal(np.log(median), 1.5, 4096)).astype(int).cumsum()
    return np.diff(np.r_[0, ends[ends < slots], slots])


@pytest.mark.parametrize("cp", [2, 3, 4, 8, 16])
@pytest.mark.parametrize("length", [131072, 100003])
def test_one_document_is_balanced_within_5_percent(length, cp):
    found = imbalance([length], cp)
    assert max(found.values()) <= 1.05, found


@pytest.mark.parametrize("cp", [2, 3, 4, 8, 16])
@pytest.mark.parametrize("median", [100, 1000, 10000])
def test_mixed_packs_are_balanced_within_15_percent(median, cp):
    rng = np.random.default_rng(median)
    for _ in range(10):
        found = imbalance(mixed_pack(rng, median), cp)
        assert max(found.values()) <= 1.15, found


def test_samples_are_dealt_to_data_parallel_ranks_by_cost(tmp_path):
    """Dense layers on long and short documents: dealing in order would leave some ranks far busier."""
    rng = np.random.default_rng(0)
    corpus = write_random_corpus(tmp_path / "corpus", rng.choice([8192, 64], 8000, p=[0.008, 0.992]))
    settings = ["seq_len=4096", "batch_size=32", "model.layers=dense", "model.summary.mix_coeff=0"]
    stages = "stages=[{name: dense, steps: 4, lr: 1}]"
    job = plan_job(load_recipe(EVERY_KIND, ["output_dir=unused", f"data.train={corpus}", stages, *settings]))

    def packs(rank, size):
        return [batch.packs for _, batch in Batches(job, rank, size).from_step(job.stages[0], 1)]

    for whole, *shares in zip(packs(0, 1), *(packs(rank, 4) for rank in range(4)), strict=True):
        dealt = sorted(pack.tokens.tobytes() for share in shares for pack in share)
        assert dealt == sorted(pack.tokens.tobytes() for pack in whole)
        assert [len(share) for share in shares] == [8] * 4
        pairs = [[int((pack.lengths * (pack.lengths + 1) // 2).sum()) for pack in share] for share in shares]
        assert max(map(sum, pairs)) <= 1.1 * np.mean([sum(share) for share in pairs])
        assert all(share[0] == max(share) for share in pairs)
