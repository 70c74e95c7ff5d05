"""The settings that indexers get where a recipe is silent."""

import json

import pytest

from sksa_train.hf.sources import open_source
from sksa_train.recipe.loading import load_recipe
from sksa_train.train.planning import job
from tests.hf.test_import import save
from tests.train.jobs import train_here

PUBLISHED = {"start": "random", "kl_on_sinks": True}
BETTER = {"start": "backbone", "kl_on_sinks": False}
NO_WINDOW = {"local_window": 0, "sink_tokens": 0}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    save(folder, vocab_size=97)
    return folder


def assert_last_indexer_has(expected, recipe, *overrides):
    *_, own = job.plan_job(load_recipe(recipe, overrides)).final_config.indexers.values()
    assert {key: getattr(own, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("kind", "stated", "expected"),
    [
        ("sksa", {}, BETTER | {"local_window": 1024, "sink_tokens": 8}),
        ("dsa", {}, BETTER | {"local_window": 128, "sink_tokens": 4}),
        ("dsa", {"budget": 8}, {"local_window": 2, "sink_tokens": 2}),
        ("dsa", PUBLISHED | NO_WINDOW, PUBLISHED | NO_WINDOW),
        ("dsa", {"rope_dim": 128}, BETTER | {"start": "random"}),
        ("sksa", {"v_source": "backbone"}, BETTER | {"start": "random"}),
    ],
)
def test_a_retrofit_gets_what_it_does_not_state_and_can_take(kind, stated, expected, dense):
    model = json.dumps({"layers": kind, kind: stated})
    assert_last_indexer_has(expected, "smollm2_135m_dsa", f"init={dense}", f"model={model}")


def test_indexers_are_a_retrofit_only_if_the_model_trained_before_them():
    assert_last_indexer_has(PUBLISHED, "demo")
    assert_last_indexer_has(BETTER, "smoke")


@pytest.mark.parametrize(("recipe", "more"), [("llama3_8b_dsa_128k", NO_WINDOW), ("qwen3_4b_sksa_128k", {})])
def test_the_published_recipes_state_theirs(recipe, more, tmp_path):
    save(tmp_path, num_hidden_layers=4)
    assert_last_indexer_has(PUBLISHED | more, recipe, f"init={tmp_path}")


def test_a_run_that_began_with_other_defaults_keeps_them(dense, corpus, tmp_path, monkeypatch):
    run = ["smollm2_135m_dsa", f"init={dense}", *corpus, "seq_len=64", "model={layers: dsa, dsa: {budget: 16}}"]
    run += ["stages=[{name: warmup, losses: {kl: 1}, steps: 2, lr: 0.001}]", "dtype=float32", "wandb.mode=disabled"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(job, "with_retrofit_defaults", lambda tree, *_: tree)
        train_here(*run, f"output_dir={tmp_path}", "stop_after=1")
    assert train_here(*run, f"output_dir={tmp_path}")
    own = open_source(tmp_path).config.dsa
    assert (own.start, own.kl_on_sinks, own.local_window, own.sink_tokens) == ("random", True, 0, 0)

    # Trained indexers keep their window and sinks in a new run. Only a checkpoint knows their KL.
    for init, kl_on_sinks in ((tmp_path, True), (tmp_path / "export", False)):
        assert_last_indexer_has(NO_WINDOW | {"kl_on_sinks": kl_on_sinks}, *run, f"init={init}")
