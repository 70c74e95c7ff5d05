"""A run that has begun keeps its values for the keys that its recipe leaves out, whatever the defaults become."""

import shutil

import pytest

from sksa_train.checkpoint.store import Checkpoint, manifest_text
from sksa_train.recipe.loading import load_recipe
from sksa_train.train.planning.job import plan_job
from tests.checkpoint.test_format import VERSION_1
from tests.train.faults import SMALL, copy_run

pytestmark = pytest.mark.xdist_group("one rank")


def planned(run, *overrides, recipe=SMALL):
    return plan_job(load_recipe(str(recipe), [f"output_dir={run}", "data.train=unread", *overrides]))


def test_a_released_run_keeps_the_released_defaults_also_in_stages_that_lie_ahead(tmp_path):
    shutil.copytree(VERSION_1 / "step_00000002", tmp_path / "checkpoints/step_00000002")
    job = planned(tmp_path, "stages.sparse.model.layers=[dsa]", recipe=VERSION_1 / "recipe.yaml")
    assert job.recipe.deterministic is True
    for stage in job.stages:
        (indexer,) = stage.config.indexers.values()
        assert (stage.spec.kl_rows, indexer.start, indexer.kl_on_sinks) == ("all", "random", True)
    assert planned(tmp_path, "deterministic=false", recipe=VERSION_1 / "recipe.yaml").recipe.deterministic is False


def test_a_run_from_a_release_with_other_defaults_hands_them_on(unbroken, train_small, tmp_path, capsys):
    run = copy_run(unbroken, tmp_path / "run", 2)
    checkpoint = Checkpoint(run / "checkpoints/step_00000002")
    kept = (state := checkpoint.state)["kept"]
    kept["optimizer"]["clip"], kept["parallel"]["zero"], kept["a_key_since_removed"] = 0.25, 1, 1
    kept["stages"]["warmup"]["model"]["sksa"]["sink_tokens"] = 4
    kept["stages"]["sparse"]["min_lr"] = kept["stages"]["*"]["min_lr"] = 0.005
    (checkpoint.folder / "manifest.json").write_text(manifest_text(state, checkpoint.files))
    train_small(run, "stop_after=3")
    assert "optimizer.clip is left out, and stays 0.25" in capsys.readouterr().out
    job = planned(run)
    assert (job.recipe.optimizer.clip, job.recipe.parallel.zero, job.stages[2].spec.min_lr) == (0.25, 1, 0.005)
    assert job.stages[1].config.sksa.sink_tokens == 4
    assert planned(run, "model.sksa.sink_tokens=0").stages[1].config.sksa.sink_tokens == 0


def test_settings_that_took_effect_are_kept_and_those_of_a_launch_or_a_later_stage_are_not(train_small, tmp_path):
    once = ["stop_after=1", "micro_batch_size=2", "stages.sparse.warmup=0", "stages.warmup.model.sksa.sink_tokens=4"]
    train_small(tmp_path, "seed=3", "model.rope.theta=77", "stages.lm.min_lr=0.001", "stages.warmup.decay=1", *once)
    job = planned(tmp_path)
    assert (job.recipe.seed, job.final_config.rope.theta, job.stages[0].spec.min_lr) == (3, 77, 0.001)
    assert (job.recipe.stop_after, job.recipe.micro_batch_size, job.stages[1].spec.decay) == (None, 1, 0)
    assert job.stages[1].config == planned(tmp_path / "new", "model.rope.theta=77").stages[1].config
    branch = planned(tmp_path / "branch", f"branch_from={tmp_path}")
    assert (branch.recipe.seed, branch.final_config.rope.theta) == (0, 77)


def test_nothing_is_kept_that_the_same_recipe_would_not_give(unbroken, tmp_path):
    for step in (2, 6, 9):
        resumed, new = planned(copy_run(unbroken, tmp_path / str(step), step)), planned(tmp_path / "new")
        assert not resumed.kept.unusual
        assert [x.spec.model_dump() for x in resumed.stages] == [x.spec.model_dump() for x in new.stages]
        assert [x.config.layer_specs for x in resumed.stages] == [x.config.layer_specs for x in new.stages]
