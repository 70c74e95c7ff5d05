"""The Slurm script's signals and requeue. Shell stand-ins play Slurm's three commands."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from tests.launch.test_launchers import AWKWARD, ON_LOOPBACK
from tests.train.faults import logged_steps, wandb_launches
from tests.train.jobs import EVERY_KIND, ROOT, clean_environment, write_random_corpus

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the scripts are for Linux clusters")
SLURM = {
    "srun": 'echo $$ > "$STATE/step"; shift 5; exec "$@"',
    # Like Slurm, it signals every process of the step.
    "scancel": "family() { echo $1; for child in $(cat /proc/$1/task/*/children); do family $child; done; }\n"
    'test "$1 $3" = "--signal 7" && kill -s "$2" $(family "$(cat "$STATE/step")" 2>/dev/null)',
    "scontrol": 'if [ "$1" = show ]; then printf "a\\nb\\n"; else find "$STATE" > "$STATE/$1 $2"; fi',
}
# Ends by itself with the status that it is given, or else "saves" for a moment after a signal.
FAKE_JOB = """echo "$NODES $HEAD" > "$STATE/cluster"; test "$1" = wait || exit "$1"
trap 'sleep 0.2; touch "$STATE/saved"; exit 1' TERM USR1; touch "$STATE/started"; while :; do sleep 0.02; done"""


@contextmanager
def batch_job(folder, *arguments, **environment):
    for name, text in (SLURM | {"torchrun.sh": FAKE_JOB}).items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
    slurm = {"JOB_ID": "7", "JOB_NUM_NODES": "2", "JOB_NODELIST": "a,b", "CPUS_ON_NODE": "1"}
    settings = {f"SLURM_{key}": value for key, value in slurm.items()} | ON_LOOPBACK
    settings |= {"PATH": f"{folder}:{os.environ['PATH']}", "STATE": str(folder), "LAUNCH_DIR": str(folder)}
    settings["SECONDS"] = "3600"  # bash counts on from this
    command = [ROOT / "launch/slurm.sh", *arguments]
    job = subprocess.Popen(command, cwd=ROOT, env=clean_environment(**settings | environment), process_group=0)
    try:
        yield job
    finally:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGTERM)


def wait_for(path, job):
    while not (path.exists() and (path.name == "started" or path.stat().st_size)):
        assert job.poll() is None
        time.sleep(0.02)


def test_a_real_run_is_saved_before_it_is_requeued(tmp_path, capfd):
    run = tmp_path / AWKWARD
    arguments = [f"output_dir={run}", f"data.train={write_random_corpus(tmp_path / 'corpus', [500])}"]
    node = {"SLURM_JOB_NUM_NODES": "1", "RANKS_PER_NODE": "1", "LAUNCH_DIR": ""}
    with batch_job(
        tmp_path, "train", EVERY_KIND, *arguments, "stages.distill.steps=10000", "wandb.mode=offline", **node
    ) as job:
        wait_for(run / "metrics.jsonl", job)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(300) == 0
    (checkpoint,) = (run / "checkpoints").iterdir()
    assert str(checkpoint / "manifest.json") in (tmp_path / "requeue 7").read_text()
    printed = capfd.readouterr()
    assert "stopped by a signal" in printed.out and printed.err == ""
    assert "wandb failed" not in printed.out
    assert [row["step"] for row in wandb_launches(run)[0].rows] == logged_steps(run)


def test_the_job_asks_for_all_of_a_nodes_memory():
    """`--exclusive` grants the processors alone, and Slurm ends a job that passes its default memory."""
    assert "#SBATCH --mem 0" in (ROOT / "launch/slurm.sh").read_text().partition("\nset ")[0].splitlines()


@pytest.mark.parametrize("status", [0, 3])
def test_a_job_that_ends_by_itself_is_not_requeued(status, tmp_path):
    with batch_job(tmp_path, str(status)) as job:
        assert job.wait(60) == status
    assert (tmp_path / "cluster").read_text() == "2 a:20007\n" and not (tmp_path / "requeue 7").exists()


@pytest.mark.parametrize(
    ("number", "restarts", "requeued"),
    [(signal.SIGUSR1, 99, True), (signal.SIGUSR1, 100, False), (signal.SIGTERM, 0, False)],
)
def test_the_script_outlasts_the_save(number, restarts, requeued, tmp_path):
    """Slurm warns the script alone of the time limit. A cancelled job's TERM goes to all its processes."""
    with batch_job(tmp_path, "wait", SLURM_RESTART_COUNT=str(restarts)) as job:
        wait_for(tmp_path / "started", job)
        job.send_signal(number)
        if number == signal.SIGTERM:
            os.kill(int((tmp_path / "step").read_text()), number)
        assert job.wait(60) == (not requeued)
    assert (tmp_path / "saved").exists() and (tmp_path / "requeue 7").exists() == requeued


def test_a_job_shorter_than_the_margin_runs_on(tmp_path):
    with batch_job(tmp_path, "wait", SECONDS="0") as job:
        wait_for(tmp_path / "started", job)
        job.send_signal(signal.SIGUSR1)
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(1)
        assert not (tmp_path / "saved").exists()
