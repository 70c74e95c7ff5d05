"""Resuming and branching, on one rank."""

import gc
import os
import random
import re
import shutil
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch

import sksa_train
from sksa_train.data.corpus import write_corpus
from sksa_train.data.tokenizer import load_tokenizer
from sksa_train.errors import UserError
from sksa_train.hf.sources import open_source
from sksa_train.train import run_folder
from sksa_train.train.logging.metrics import read_metrics
from tests.train.faults import after_step, around_updates, assert_same_run, copy_run, logged_steps, saved_steps
from tests.train.jobs import assert_tensors_close, curve, stored_tensors, write_random_corpus

pytestmark = pytest.mark.xdist_group("one rank")


def test_a_restart_after_every_step_changes_nothing(unbroken, train_small, tmp_path):
    finished = [train_small(tmp_path, f"stop_after={step}") for step in range(1, 10)]
    assert finished == [False] * 8 + [True]
    assert_same_run(tmp_path, unbroken)
    rates = [0.005, 0.0125, 0.02, 0.02, 0.02, 0.02, 0.01, 0.02 / 3, 0.01 / 3]
    assert [line["lr"] for line in curve(tmp_path)] == pytest.approx(rates)


def test_steps_after_the_checkpoint_are_logged_once_and_their_old_lines_kept(unbroken, train_small, tmp_path):
    run = copy_run(unbroken, tmp_path / "run", 6)
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0\n{"step": 10, "sta')
    train_small(run)
    assert_same_run(run, unbroken)
    undone = (unbroken / "metrics.jsonl").read_text().splitlines()[6:]
    assert (run / "metrics.undone.jsonl").read_text().splitlines() == undone


def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(unbroken, train_small, tmp_path, capsys):
    run = copy_run(unbroken, tmp_path / "run", 9)
    torn = next((run / "checkpoints/step_00000009").glob("*.distcp"))
    torn.write_bytes(torn.read_bytes()[:-1])
    train_small(run)
    assert "continuing from step 8" in capsys.readouterr().out
    assert (run / "checkpoints/step_00000009.damaged" / torn.name).exists()
    assert_same_run(run, unbroken)


def test_a_finished_run_trains_nothing_and_remakes_a_killed_export(unbroken, train_small, tmp_path):
    run = copy_run(unbroken, tmp_path / "run", 9)
    (run / ".export.k1lled_x/export").mkdir(parents=True)
    assert train_small(run)
    assert read_metrics(run) == read_metrics(unbroken)
    assert [path.name for path in run.glob("*export*")] == ["export"]


def test_a_longer_last_stage_goes_on_and_keeps_the_earlier_export_and_recipe(unbroken, train_small, tmp_path, capsys):
    run = shutil.copytree(unbroken, tmp_path / "run")
    train_small(run, "stages.sparse.steps=10", "stages.sparse.lr=0.02", "stop_after=10")
    assert logged_steps(run) == list(range(1, 11))
    assert "stages.sparse.lr was 0.01, and is now 0.02" in capsys.readouterr().out
    assert (run / "export.earlier/config.json").exists() and not (run / "export").exists()
    assert (run / "recipe.resolved.yaml.earlier").read_text() == (unbroken / "recipe.resolved.yaml").read_text()


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("model.rope.theta=77", r"stages.lm.model.rope.theta was [\d.]+, and is now 77"),
        ("model.hidden_size=32", "hidden_size was 16, and is now 32"),
        ("batch_size=4", "stages.lm.batch_size was 2, and is now 4"),
        ("seq_len=72", "stages.warmup.seq_len was 64, and is now 72"),
        ("seed=1", "seed was 0, and is now 1"),
        ("data.mask_documents=false", "data.mask_documents was True, and is now False"),
        ("data.skip=[[15,15]]", r"data.skip was \[\], and is now \[\[15, 15\]\]"),
        ("data.train={other}", r"data.train was \[\['818 tokens #\w+', 1.0\]\], and is now \[\['818 tokens"),
        ("stages.lm.steps=5", "stages.warmup.first_step was 5, and is now 6"),
        ("stages.sparse.attention=dense", "stages.sparse.attention was sparse, and is now dense"),
        ("stages.sparse.steps=0", "it is at step 8, and the stages now end at 6"),
    ],
)
def test_a_changed_model_data_or_batch_is_refused_and_changes_no_file(change, shown, unbroken, train_small, tmp_path):
    run = copy_run(unbroken, tmp_path / "run", 8)
    other = write_random_corpus(tmp_path / "other", [90, 1, 37, 8, 150, 3, 64, 1, 71, 17, 230, 2, 45, 99], seed=1)
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=shown):
        train_small(run, change.format(other=other))
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before


def test_data_that_differs_in_one_token_or_is_damaged_is_refused(train_small, tmp_path):
    tokens, data = np.arange(5000) % 97, f"data.train={tmp_path / 'c'}"
    write_corpus(tmp_path / "c", [tokens], 97)
    train_small(tmp_path / "run", data, "stop_after=1")
    with patch("sksa_train.train.startup.corpus_checks.survey", side_effect=AssertionError("a resume reads it again")):
        train_small(tmp_path / "run", data, "stop_after=2")
    tokens[2501] = 0
    before = (tmp_path / "c.bin").stat()
    tokens.astype("<u2").tofile(tmp_path / "c.bin")
    os.utime(tmp_path / "c.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match=r"c\.bin is not as it was prepared"):
        train_small(tmp_path / "run", data)
    write_corpus(tmp_path / "c", [tokens], 97)
    with pytest.raises(UserError, match=r"recipe:\n  data.content was \['\w+'\], and is now \['\w+'\]\nUndo"):
        train_small(tmp_path / "run", data)


def test_a_corpus_replaced_during_a_run_stops_it_with_a_checkpoint(unbroken, train_small, corpus, tmp_path):
    def copy():
        for suffix in (".bin", ".idx"):
            shutil.copy(corpus[0].partition("=")[2] + suffix, tmp_path / f"c{suffix}")

    copy()
    data = f"data.train={tmp_path / 'c'}"
    replacing = after_step(1, lambda: write_random_corpus(tmp_path / "c", [818], seed=1))
    with replacing, pytest.raises(UserError, match=r"c\.(bin|idx) was replaced or changed while it was in use"):
        train_small(tmp_path / "run", data, "checkpoint.every=9")
    assert saved_steps(tmp_path / "run") == logged_steps(tmp_path / "run")[-1:]
    (tmp_path / "c.idx.json").unlink()
    copy()
    train_small(tmp_path / "run", data)
    assert_same_run(tmp_path / "run", unbroken)


def test_a_branch_resumes_from_its_own_branching_point_alone(unbroken, train_small, tmp_path):
    parent, branch = copy_run(unbroken, tmp_path / "parent", 4), tmp_path / "branch"
    train_small(branch, f"branch_from={parent}", "stop_after=5")
    for run, was in ((branch, parent), (copy_run(unbroken, tmp_path / "unbranched", 2), "absent")):
        with pytest.raises(UserError, match=f"branch_from was {was}, and is now .*step_00000002"):
            train_small(run, f"branch_from={parent}/checkpoints/step_00000002")
    train_small(branch, f"branch_from={parent}/checkpoints/step_00000004", "stop_after=6")
    shutil.rmtree(parent)
    train_small(branch)
    assert curve(branch) == curve(unbroken)[4:]


def test_a_stage_with_summaries_and_its_settings_can_be_added_to_a_dense_run(train_small, tmp_path):
    dense = ["model.layers=dense", "model.summary={}", "stages.lm.anneal_steps=null", "stages.sparse.steps=0"]
    later = [*dense, "model.sksa.budget=24", "model.summary.window_chunks=2"]
    train_small(tmp_path / "appended", *dense, "stages.warmup.steps=0")
    train_small(tmp_path / "appended", *later)
    train_small(tmp_path / "whole", *later)
    torch.testing.assert_close(*(stored_tensors(tmp_path / x, 6) for x in ("appended", "whole")), rtol=0, atol=0)


def test_moved_data_is_the_same_data(unbroken, train_small, corpus, tmp_path):
    run, prefix = copy_run(unbroken, tmp_path / "run", 8), corpus[0].partition("=")[2]
    for suffix in (".bin", ".idx"):
        shutil.copy(prefix + suffix, tmp_path / f"moved{suffix}")
    train_small(run, f"data.train={tmp_path / 'moved'}")
    assert_same_run(run, unbroken)


def test_samples_not_yet_used_can_be_skipped_in_place_or_in_a_branch(unbroken, train_small, tmp_path):
    skipping, checkpoint = ("data.skip=[[4,6]]", "stop_after=5"), unbroken / "checkpoints/step_00000002"
    train_small(tmp_path / "fresh", *skipping)
    assert curve(tmp_path / "fresh")[:2] == curve(unbroken)[:2] and curve(tmp_path / "fresh")[2] != curve(unbroken)[2]
    train_small(copy_run(unbroken, tmp_path / "in_place", 2), *skipping)
    assert_same_run(tmp_path / "in_place", tmp_path / "fresh")
    for last_step in (3, 5):  # a branch resumes from its own checkpoints
        train_small(tmp_path / "branch", *skipping, f"branch_from={checkpoint}", f"stop_after={last_step}")
    assert curve(tmp_path / "branch") == curve(tmp_path / "fresh")[2:]


def test_a_branch_may_read_other_data_but_not_change_the_model(unbroken, train_small, tmp_path):
    parent = f"branch_from={copy_run(unbroken, tmp_path / 'parent', 8)}"
    train_small(tmp_path / "branch", parent, f"data.train={write_random_corpus(tmp_path / 'other', [200])}")
    (line,) = curve(tmp_path / "branch")
    assert line["step"] == 9 and line["lm_loss"] != curve(unbroken)[8]["lm_loss"]
    with pytest.raises(UserError, match=r"(?s)rope.theta was .*use `init`"):
        train_small(tmp_path / "changed", parent, "model.rope.theta=77")
    with pytest.raises(UserError, match=r"branch_from: .*export is not a checkpoint"):
        train_small(tmp_path / "exported", f"branch_from={unbroken / 'export'}")


@pytest.mark.parametrize("key", ["init", "branch_from"])
def test_no_run_starts_from_a_damaged_checkpoint(key, unbroken, train_small, tmp_path):
    checkpoint = shutil.copytree(unbroken / "checkpoints/step_00000002", tmp_path / "checkpoint")
    next(checkpoint.glob("*.distcp")).write_bytes(b"")
    with pytest.raises(UserError, match=f"{key}: .*distcp is missing or damaged"):
        train_small(tmp_path / "run", f"{key}={checkpoint}")


def test_a_resume_on_another_zero_stage_and_accumulation_agrees(unbroken, train_small, tmp_path):
    run = copy_run(unbroken, tmp_path / "run", 2)
    train_small(run, "parallel.zero=3", "micro_batch_size=2", "stop_after=5")
    train_small(run, "parallel.zero=1", "recompute=false", "stop_after=6")
    assert_tensors_close(stored_tensors(run, 6), stored_tensors(unbroken, 6))
    # Each stretch starts from equal weights: over many steps, rounding moves some index score across its ReLU's kink.
    train_small(last := copy_run(unbroken, tmp_path / "last", 8), "parallel.zero=3", "micro_batch_size=2")
    assert_tensors_close(stored_tensors(last, 9), stored_tensors(unbroken, 9))


def test_old_checkpoints_are_pruned_but_not_a_stages_last(train_small, tmp_path):
    train_small(tmp_path, "checkpoint={every: 1, keep: 2}")
    assert saved_steps(tmp_path) == [4, 6, 8, 9]


def test_a_checkpoint_carries_its_tokenizer(train_small, tmp_path):
    load_tokenizer("bytes").save_pretrained(tmp_path / "tokenizer")
    train_small(tmp_path / "run", f"tokenizer={tmp_path / 'tokenizer'}", "model.vocab_size=257", "stop_after=1")
    shutil.rmtree(tmp_path / "tokenizer")
    checkpoint = shutil.move(tmp_path / "run/checkpoints/step_00000001", tmp_path / "moved")
    assert load_tokenizer(open_source(checkpoint).tokenizer).encode("hi") == list(b"hi")
    assert sksa_train.load_model(checkpoint).config.vocab_size == 257


def test_a_folder_that_not_every_node_sees_is_refused(train_small, tmp_path, monkeypatch):
    claim = run_folder.claim
    monkeypatch.setattr(run_folder, "claim", lambda folder: claim(tmp_path / "on another node"))
    with pytest.raises(UserError, match="use a shared file system"):
        train_small(tmp_path / "run")


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "recipe.resolved.yaml", "curves.png", "export", "checkpoints/step_7"]
)
def test_a_folder_of_someones_own_files_is_refused(name, train_small, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=re.escape(name)):
        train_small(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_training_draws_from_no_global_random_stream(train_small, tmp_path):
    """So a checkpoint needs no rank's random state."""

    def streams():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            random.getstate(),
        )

    before = streams()
    train_small(tmp_path, "stop_after=7")
    assert streams() == before


@pytest.mark.parametrize("layout", ["parallel.zero=1 dtype=bfloat16", "parallel.zero=2", "parallel.zero=3"])
def test_a_stage_frees_its_weights_and_optimiser_before_the_next(layout, train_small, tmp_path):
    watched = {}

    def watch(engine, step):
        alive = {
            name for name, references in watched.items() if any(reference() is not None for reference in references)
        }
        assert alive <= {engine.stage.name}
        held = [engine.state.zero, *engine.lm.parameters(), *engine.state.zero.optimizer.state]
        watched[engine.stage.name] = [weakref.ref(item) for item in held]
        yield

    gc.disable()  # only the trainer's own collection counts
    try:
        with around_updates(watch):
            train_small(tmp_path, *layout.split(), "stop_after=7")
    finally:
        gc.enable()
    assert len(watched) == 3
