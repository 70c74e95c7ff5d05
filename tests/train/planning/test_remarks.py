"""What `plan` and `train` say of a recipe that is allowed, but probably not meant."""

import shutil

import pytest

from sksa_train.cli.plan_report import plan_report
from sksa_train.errors import UserError
from sksa_train.recipe.loading import load_recipe
from sksa_train.train.planning.job import plan_job
from tests.train.faults import SMALL
from tests.train.jobs import write_random_corpus

pytestmark = pytest.mark.xdist_group("one rank")
YARN = "stages.sparse.model.rope={type: yarn, factor: 2, original_max_position_embeddings: 64}"


@pytest.mark.parametrize(
    ("overrides", "remark"),
    [
        ([], None),
        (["stages.sparse.seq_len=128"], "stage sparse raises the model's length from 64 to seq_len 128"),
        (["stages.sparse.seq_len=128", YARN], None),
        (["stages.lm.steps=95"], "the stages read train 6.4 times over"),
        (["data.held_out=train"], "data.held_out has train, which is also training data"),
        (["profile.steps=[1, 9000]"], "profile.steps [9000] will leave no trace"),
        (["data.held_out=list.txt"], "data.held_out has copy, which is also training data"),
        (
            ["stages.lm.losses={lm: 1, distill_logits: 1}", "model.summary.window_chunks=7"],
            "distill_logits trains nothing",
        ),
    ],
)
def test_plan_remarks(overrides, remark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_random_corpus(tmp_path / "train", [2000])
    write_random_corpus(tmp_path / "other", [2000], seed=1)
    for suffix in (".bin", ".idx"):
        shutil.copy(f"train{suffix}", f"copy{suffix}")
    (tmp_path / "list.txt").write_text("1 other\n1 copy")
    job = plan_job(load_recipe(SMALL, ["output_dir=run", "data={train: train, held_out: other}", *overrides]))
    _, _, third = (section for _, section in zip(range(3), plan_report(job, 1, 2**30, 1), strict=False))
    assert third.count("\n") == 1 and remark in third if remark else not third.startswith("Notes")


def test_train_remarks_once(train_small, tmp_path, capsys):
    train_small(tmp_path, "stop_after=5", "profile={steps: [2], ranks: [1]}")
    said = capsys.readouterr().out
    assert said.count("which is also training data") == said.count("profile.ranks [1] will leave no trace") == 1


def test_documents_too_short_for_a_stage_are_refused_before_any_step(train_small, tmp_path):
    short = write_random_corpus(tmp_path / "short", [15] * 20)
    with pytest.raises(UserError, match=r"stages\.warmup: the longest document of data\.train has 15 tokens, so no"):
        train_small(tmp_path / "run", f"data.train={short}")
    assert not (tmp_path / "run/checkpoints").exists()
