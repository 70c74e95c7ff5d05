"""Requests to stop, gradients that are not finite, and a full disk, on one rank."""

import signal

import pytest
import torch

from sksa_train.checkpoint.writer import CheckpointWriter
from sksa_train.errors import UserError
from sksa_train.train import stopping
from tests.train.faults import (
    LM_ONLY,
    after_step,
    assert_same_run,
    bad_gradient,
    copy_run,
    logged_steps,
    saved_steps,
    while_saving,
)
from tests.train.jobs import curve, stored_tensors

pytestmark = pytest.mark.xdist_group("one rank")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_checkpoints_and_leaves(number, train_small, tmp_path, capsys, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests themselves may run under nohup
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    handler = signal.getsignal(number)
    with after_step(1, lambda: signal.raise_signal(number)):
        assert not train_small(tmp_path)
    assert saved_steps(tmp_path) == logged_steps(tmp_path) == [1]
    assert "stopped by a signal after step 1" in capsys.readouterr().out
    assert signal.getsignal(number) is handler


@pytest.mark.parametrize(
    ("first", "second", "ends"),
    [("SIGINT", "SIGINT", True), ("SIGINT", "SIGTERM", True), ("SIGTERM", "SIGTERM", False)],
)
def test_only_a_second_ctrl_c_ends_the_job_at_once(first, second, ends, train_small, tmp_path, monkeypatch):
    send, fatal = signal.raise_signal, []
    monkeypatch.setattr(stopping, "_ECHO_SECONDS", 0)
    monkeypatch.setattr(signal, "raise_signal", lambda number: fatal.append(signal.getsignal(number)))
    with after_step(1, lambda: [send(getattr(signal, name)) for name in (first, second)]):
        train_small(tmp_path)
    assert fatal == [signal.SIG_DFL] * ends


def test_the_stop_file_stops_one_launch(unbroken, train_small, tmp_path):
    run = copy_run(unbroken, tmp_path / "run", 6)
    with after_step(7, (run / "STOP").touch):
        assert not train_small(run)
    assert saved_steps(run)[-1] == 7
    assert train_small(run)
    assert_same_run(run, unbroken)


def test_a_request_during_a_stages_last_save_starts_no_new_stage(train_small, tmp_path):
    with while_saving(4, (tmp_path / "STOP").touch):
        assert not train_small(tmp_path)
    assert saved_steps(tmp_path) == [2, 4]


def test_a_launch_past_its_time_limit_still_makes_a_step(train_small, tmp_path, capsys):
    assert not train_small(tmp_path, "time_limit_minutes=1e-9")
    assert saved_steps(tmp_path) == [1]
    assert "stopped by the time limit" in capsys.readouterr().out


def test_a_skipped_step_changes_nothing_and_can_be_resumed_from(train_small, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    with bad_gradient({2, 4, 5}):  # a step due for a checkpoint, a stage's last, and a stage's first
        train_small(whole, "stop_after=6", "log.every=100")
        for step in (1, 2, 5, 6):
            train_small(broken, f"stop_after={step}", "log.every=100")
    assert [(x["step"], x["grad_norm"]) for x in curve(whole) if x.get("skipped")] == [(2, None), (4, None), (5, None)]
    assert saved_steps(whole) == [3, 4, 6]
    torch.testing.assert_close(stored_tensors(broken, 2), stored_tensors(broken, 1), rtol=0, atol=0)
    assert_same_run(broken, whole)


def test_skipped_steps_in_a_row_stop_the_run_with_its_last_good_checkpoint(train_small, tmp_path):
    """The row crosses a restart and a stage's end, whose checkpoints displace nothing."""
    with bad_gradient({3, 4, 5}, value=torch.inf):
        train_small(tmp_path, "checkpoint.keep=1", "stop_after=3")
        with pytest.raises(UserError, match=r"not finite in steps 3 to 5.*\[4, 9\], to data.skip"):
            train_small(tmp_path, "checkpoint.keep=1")
    assert saved_steps(tmp_path) == [2, 3, 4]
    assert all(tensor.isfinite().all() for tensor in stored_tensors(tmp_path, 2).values())


def test_a_failed_save_stops_the_run_at_the_next_step(train_small, tmp_path, monkeypatch):
    save = CheckpointWriter.save

    def save_and_let_it_end(writer, *arguments, **options):
        save(writer, *arguments, **options)
        writer._pending.exception()

    monkeypatch.setattr(CheckpointWriter, "save", save_and_let_it_end)
    manifest = tmp_path / "checkpoints/step_00000006.partial/manifest.json"
    with while_saving(6, lambda: manifest.symlink_to("/dev/full")), pytest.raises(UserError, match="No space left"):
        train_small(tmp_path, *LM_ONLY, "stages.lm.steps=20", "checkpoint={every: 3, keep: 1}")
    assert logged_steps(tmp_path)[-1] == 7
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_00000003"]


def test_a_full_disk_under_the_log_is_a_plain_error(train_small, tmp_path):
    def fill_disk():
        (tmp_path / "metrics.jsonl").unlink()
        (tmp_path / "metrics.jsonl").symlink_to("/dev/full")

    with after_step(3, fill_disk), pytest.raises(UserError, match=r"No space left.*the same command resumes"):
        train_small(tmp_path)
    assert saved_steps(tmp_path) == [2]
