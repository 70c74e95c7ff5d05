"""Weights that have learned nothing never pass for trained ones."""

import pytest

import sksa_train
from sksa_train.errors import UserError
from tests.train.faults import bad_gradient, copy_run, saved_steps
from tests.train.jobs import write_random_corpus

pytestmark = pytest.mark.xdist_group("one rank")


def test_indexers_whose_updates_were_all_skipped_are_neither_used_nor_built_on(unbroken, train_small, tmp_path):
    run = copy_run(unbroken, tmp_path / "run", 4)
    with bad_gradient({5, 6}, part="indexer"):
        train_small(run, "stop_after=5")
        assert not sksa_train.load_model(run).config.sparse
        for shortened in ([], ["stages.warmup.steps=1"]):
            with pytest.raises(UserError, match=r"in stage warmup, .* no update changed the weights"):
                train_small(run, *shortened)
    assert saved_steps(run) == [2, 4, 5] and not (run / "export").exists()
    train_small(run, "stop_after=6")
    assert sksa_train.load_model(run).config.sparse


def test_indexers_that_met_no_long_document_are_not_trained_though_the_backbone_is(train_small, tmp_path):
    corpus = write_random_corpus(tmp_path / "short", [8] * 5000 + [24])
    stages = "stages=[{name: both, model: {layers: [ksa, sksa]}, losses: {lm: 1, kl: 1}, steps: 2, lr: 0.01}]"
    with pytest.raises(UserError, match="the indexers learned nothing, as no update had a document of over 8 tokens"):
        train_small(tmp_path / "run", stages, f"data.train={corpus}", "checkpoint.every=1")
    assert not sksa_train.load_model(tmp_path / "run").config.sparse
