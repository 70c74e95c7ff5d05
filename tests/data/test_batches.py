"""A recipe's steps: which samples each has, on any number of ranks."""

import json
import resource
from itertools import count, islice, product

import numpy as np
import pytest

from sksa_train.data.packing import NO_TARGET
from sksa_train.errors import UserError
from sksa_train.recipe.loading import load_recipe
from sksa_train.train.batches import Batches
from sksa_train.train.planning.job import plan_job
from tests.data.corpora import VOCAB, numbered_corpus, write_flat


@pytest.fixture
def job_with(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbered_corpus(tmp_path / "documents", np.random.default_rng(0).integers(1, 60, 300))
    write_flat(tmp_path / "flat", range(10**5, 10**5 + 3000), np.arange(3000) % 3 > 0)
    (tmp_path / "mix.txt").write_text("web 3 documents\nchat 1 flat\n")

    def job_with(**data):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
        recipe = {
            "output_dir": "run",
            "model": {"vocab_size": VOCAB, "num_hidden_layers": 1, "head_dim": 8, "layers": ["ksa"], **sizes},
            "data": {"train": "documents", **data},
            "seq_len": 32,
            "batch_size": 4,
            "eval": {"samples": 3},
            "stages": [
                {"name": "short", "steps": 3, "lr": 1},
                {"name": "long", "steps": 2, "lr": 1, "seq_len": 64, "batch_size": 8},
            ],
        }
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        return plan_job(load_recipe("recipe.yaml", []))

    return job_with


def steps(job, rank=0, n_ranks=1):
    batches = Batches(job, rank, n_ranks)
    return [batch for stage in job.stages for _, batch in batches.from_step(stage, stage.first_step)]


def contents(*batches):
    return sorted([np.asarray(part).tolist() for part in pack] for batch in batches for pack in batch.packs)


@pytest.mark.parametrize("data", [{}, {"train": "mix.txt"}, {"mask_documents": False}], ids=str)
def test_ranks_share_each_step_and_count_all_of_it(job_with, data):
    job = job_with(**data)
    job.check_files()
    whole = steps(job)
    for alone, *shares in zip(whole, *(steps(job, rank, 4) for rank in range(4)), strict=True):
        assert contents(*shares) == contents(alone)
        assert all(len(share.packs) * 4 == len(alone.packs) and share.counts == alone.counts for share in shares)
        labels = np.concatenate([pack.labels for pack in alone.packs])
        assert alone.counts[:2] == (len(labels), (labels != NO_TARGET).sum())
    tokens = np.concatenate([pack.tokens for batch in whole for pack in batch.packs])
    assert len(set(tokens[tokens < 10**5])) == (tokens < 10**5).sum()
    assert sum(pack.tokens[0] >= 10**5 for batch in whole for pack in batch.packs) == (7 if "train" in data else 0)
    assert all(len(pack.lengths) == 1 for batch in whole for pack in batch.packs) == ("mask_documents" in data)


def test_resuming_inside_a_stage_gives_the_same_step(job_with):
    job = job_with(train="mix.txt")
    [(step, batch)] = Batches(job, 0, 1).from_step(job.stages[1], 5)
    assert (step, contents(batch)) == (5, contents(steps(job)[4]))


@pytest.mark.parametrize("seed", range(25))
def test_skipping_leaves_out_those_samples_and_no_token_comes_twice(job_with, seed):
    rng = np.random.default_rng(seed)
    ranges = [[first, first + int(rng.integers(8))] for first in rng.integers(0, 30, rng.integers(1, 6)).tolist()]
    job = job_with(skip=ranges)
    batches = Batches(job, 0, 1)
    kept = list(islice((n for n in count() if not any(first <= n <= last for first, last in ranges)), 28))
    used = [
        n for s in job.stages for step in range(s.first_step, s.last_step + 1) for n in batches.sample_numbers(s, step)
    ]
    assert used == kept

    skipping, plain = steps(job), Batches(job_with(), 0, 1).samples
    tokens = np.concatenate([pack.tokens for batch in skipping for pack in batch.packs])
    assert len(set(tokens)) == len(tokens)
    assert all(pack.lengths.sum() <= 32 for batch in skipping[:3] for pack in batch.packs)
    first_stage = [pack.tokens.tolist() for batch in skipping[:3] for pack in batch.packs]
    assert all(plain[n].read(VOCAB)[0].tolist() in first_stage for n in kept if n < 12)


def test_held_out_targets_count_once_on_any_number_of_ranks(job_with):
    job = job_with(held_out="mix.txt")

    def targets(n_ranks):
        shares = [Batches(job, rank, n_ranks).held_out(job.stages[0]) for rank in range(n_ranks)]
        assert len({len(share.packs) for share in shares}) == 1
        labels = np.concatenate([pack.labels for share in shares for pack in share.packs])
        assert (labels != NO_TARGET).sum() == shares[0].counts.targets
        return sorted(labels[labels != NO_TARGET])

    assert targets(1) == targets(2) == targets(4)


def test_a_job_refuses_unfit_data_before_any_work(job_with, tmp_path):
    numbered_corpus(tmp_path / "brief", [40])
    write_flat(tmp_path / "foreign", [VOCAB] * 64)
    with pytest.raises(UserError, match=r"data\.held_out: brief has 40 tokens, fewer than one sample of 64"):
        job_with(held_out="brief").check_files()
    with pytest.raises(UserError, match=rf"data\.train: foreign holds the token id {VOCAB}"):
        job_with(train="foreign").check_files()


def test_held_out_samples_are_spread_and_the_same_in_stages_of_one_length(job_with, tmp_path):
    numbered_corpus(tmp_path / "books", [20_000] * 20, 0)
    job_with(held_out="books")
    stages = [{"name": kind, "steps": 1, "lr": 1, "model": {"layers": kind}} for kind in ("dense", "ksa")]
    job = plan_job(load_recipe("recipe.yaml", ["eval.samples=32", f"stages={json.dumps(stages)}"]))
    first, second = (Batches(job, 0, 1).held_out(stage) for stage in job.stages)
    assert contents(first) == contents(second)
    assert len({pack.tokens[0] // 20_000 for pack in first.packs}) >= 16


def test_more_corpora_than_a_process_may_have_open_files(job_with, tmp_path):
    (tmp_path / "many.txt").write_text("".join(f"1 c{n}\n" for n in range(1200)))
    numbered_corpus(tmp_path / "c", [40, 40])
    for n, suffix in product(range(1200), (".bin", ".idx")):
        (tmp_path / f"c{n}{suffix}").hardlink_to(tmp_path / f"c{suffix}")
    job, limits = job_with(train="many.txt"), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        job.check_files()
        batches = Batches(job, 0, 1)
        samples = [batches.samples[n] for n in range(1200)]
        assert len({sample.corpus for sample in samples if len(sample.read(VOCAB)[0])}) == 1200
        assert batches.corpora["many.txt"].fingerprint.startswith("1200 corpora")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
