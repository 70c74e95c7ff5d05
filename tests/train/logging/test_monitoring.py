"""wandb, read back from real offline runs, and the profiler."""

import gzip
import json
import time

import psutil
import pytest

from sksa_train.train.logging.metrics import read_metrics
from tests.train.faults import after_step, copy_run, logged_steps, wandb_launches

pytestmark = pytest.mark.xdist_group("one rank")


def test_wandb_keeps_one_id_and_one_axis_over_a_replay(train_small, tmp_path):
    train_small(tmp_path / "first", "wandb.mode=null", "stop_after=3")
    run = copy_run(tmp_path / "first", tmp_path / "run", 2)
    train_small(run, "wandb.mode=null", "stop_after=5")
    before, after = wandb_launches(run)
    assert before.id == after.id and before.axes == after.axes == {"*": "step"}
    assert [(row["_step"], row["step"]) for row in before.rows + after.rows] == [(n, n) for n in (1, 2, 3, 3, 4, 5)]
    for row, line in zip(before.rows[:2] + after.rows, read_metrics(run), strict=True):
        assert {key: row[key] for key in line} == pytest.approx(line)


def test_wandb_failing_to_start_does_not_stop_training(train_small, tmp_path, capsys):
    train_small(tmp_path, "wandb={mode: offline, project: no/slashes}", "stop_after=2")
    assert logged_steps(tmp_path) == [1, 2]
    assert capsys.readouterr().out.count("wandb failed") == 1


def end_wandbs_process():
    time.sleep(1)  # a launch's folder is named by the second
    (service,) = (child for child in psutil.Process().children() if child.name() == "wandb-core")
    service.terminate()
    service.wait(30)
    time.sleep(0.2)


def test_wandb_logs_on_after_a_schedulers_sigterm(train_small, tmp_path, capsys):
    with after_step(3, end_wandbs_process):
        train_small(tmp_path, "wandb.mode=offline", "stop_after=4")
    assert [row["step"] for launch in wandb_launches(tmp_path) for row in launch.rows] == [1, 2, 3, 4]
    assert "wandb" not in capsys.readouterr().out


def test_wandb_going_away_again_does_not_stop_training(train_small, tmp_path, capsys):
    with after_step(2, end_wandbs_process), after_step(3, end_wandbs_process):
        train_small(tmp_path, "wandb.mode=offline", "stop_after=4")
    assert logged_steps(tmp_path) == [1, 2, 3, 4]
    assert capsys.readouterr().out.count("wandb failed") == 1


def test_an_upload_that_was_cut_short_is_named(train_small, tmp_path, capsys, monkeypatch):
    """Offline there is no upload to wait for, so the run is told that its wait ran out."""
    import wandb

    finish = wandb.Run.finish

    def time_out(run, **options):
        assert run.settings.finish_timeout_raises
        finish(run, **options)
        raise TimeoutError

    monkeypatch.setattr(wandb.Run, "finish", time_out)
    train_small(tmp_path, "wandb.mode=offline", "stop_after=1")
    assert f"`wandb sync {next(tmp_path.glob('wandb/offline-run-*'))}`" in capsys.readouterr().out


def test_the_profiler_traces_the_named_steps(train_small, tmp_path):
    train_small(tmp_path, "profile.steps=[2]", "stop_after=3")
    (trace,) = (tmp_path / "profile").iterdir()
    names = [event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert trace.name == "step_2_rank_0.json.gz"
    assert names.count("aten::embedding") == 2  # the step's micro-batches
    assert any("AdamW.step" in name for name in names)
