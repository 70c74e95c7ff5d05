"""`check`'s trial in one process. tests/launch runs it on two nodes."""

import shutil

import pytest

from sksa_train.errors import UserError
from sksa_train.recipe.loading import load_recipe
from sksa_train.train.deepspeed.zero_state import ZeroState
from sksa_train.train.planning.job import plan_job
from sksa_train.train.trial import run_trial
from tests.data.corpora import train_tokenizer
from tests.train.jobs import EVERY_KIND, train_here

ONE_STAGE = [
    "model.layers=dense",
    "model.num_hidden_layers=1",
    "model.summary={}",
    "stages=[{name: lm, steps: 9, lr: 0.01}]",
]
EXPERTS = ["model.moe={experts: 4, intermediate_size: 8}"]


@pytest.mark.parametrize(
    ("lost", "message"), [("count", "count of updates is 1, but it was 3"), ("experts", "experts")]
)
def test_a_resume_that_loses_some_of_adams_state_fails(lost, message, corpus, tmp_path, monkeypatch):
    load_adam = ZeroState.load_adam

    def forgetful(state, fill, updates):
        load_adam(state, lambda pieces: fill([x for x in pieces if lost not in x.name]), updates * (lost != "count"))

    monkeypatch.setattr(ZeroState, "load_adam", forgetful)
    with pytest.raises(UserError, match=f"after a resume .*{message}"):
        run_trial(plan_job(load_recipe(EVERY_KIND, [*ONE_STAGE, *EXPERTS, *corpus, f"output_dir={tmp_path}"])), 2)


def test_check_takes_and_refuses_a_begun_run_as_train_does(corpus, tmp_path):
    for name, text in (("first", "the cat sat on the mat"), ("second", "QUITE OTHER WORDS AND LETTERS")):
        train_tokenizer(text).save_pretrained(tmp_path / name)
    shared = [*ONE_STAGE, *corpus, "model.vocab_size=300", "batch_size=1", "data.held_out=null"]
    train_here(EVERY_KIND, *shared, f"output_dir={tmp_path}/init", f"tokenizer={tmp_path}/first", "stages.lm.steps=1")
    run = [*shared, f"output_dir={tmp_path}/run", f"init={tmp_path}/init/export", f"tokenizer={tmp_path}/first"]
    train_here(EVERY_KIND, *run, "stop_after=1")
    shutil.copytree(tmp_path / "second", tmp_path / "init/export", dirs_exist_ok=True)
    assert run_trial(plan_job(load_recipe(EVERY_KIND, run)), 2)
    for change, message in ((f"tokenizer={tmp_path}/second", "another vocabulary"), ("seed=1", "seed was 0")):
        with pytest.raises(UserError, match=message):
            run_trial(plan_job(load_recipe(EVERY_KIND, [*run, change])), 2)
