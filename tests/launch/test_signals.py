"""Signals to a launcher, and its death."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.launch.test_launchers import ON_LOOPBACK
from tests.launch.test_slurm import wait_for
from tests.train.faults import SMALL, logged_steps, saved_steps
from tests.train.jobs import ROOT, clean_environment, write_random_corpus

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the launchers are for Linux clusters")
# Both sides without PyTorch. The rank takes the seconds that it is given to save.
LAUNCHER = """
import subprocess, sys
from sksa_train.cli.signals import relay_stop_signals
relay_stop_signals(2, sys.exit)
subprocess.call([sys.executable, "-c", *sys.argv[1:]], start_new_session=True)
"""
RANK = """
import signal, sys, time
from sksa_train.cli.signals import follow_launcher
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(float(sys.argv[1])), print("saved"), sys.exit()))
follow_launcher()
print("ready", flush=True)
for _ in range(12000):  # A signal that comes just as one long sleep begins would be handled only after it.
    time.sleep(0.05)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGKILL])
@pytest.mark.parametrize(("seconds", "printed"), [("0.1", "saved\n"), ("600", "")])
def test_a_rank_gets_its_time_to_save_and_no_more(number, seconds, printed):
    command = ["env", "--default-signal=HUP", sys.executable, "-c", LAUNCHER, RANK, seconds]
    launcher = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    assert launcher.stdout.readline() == "ready\n"
    launcher.send_signal(number)
    assert launcher.communicate(timeout=60)[0] == printed  # the pipe closes when the rank has ended
    assert abs(launcher.returncode) == number


def test_real_ranks_outlast_a_hangup_under_nohup_and_save_when_their_launcher_is_killed(tmp_path):
    run, corpus = tmp_path / "run", write_random_corpus(tmp_path / "corpus", [500])
    settings = [f"output_dir={run}", f"data.train={corpus}", "stages.lm.steps=100000", "checkpoint.every=100000"]
    command = ["nohup", sys.executable, "-m", "sksa_train", "launch", "--ranks", "2", "train", SMALL, *settings]
    launcher = subprocess.Popen(command, cwd=ROOT, env=clean_environment(**ON_LOOPBACK), stdout=subprocess.DEVNULL)
    ranks = []
    try:
        wait_for(run / "metrics.jsonl", launcher)
        ranks = psutil.Process(launcher.pid).children()
        for process in (launcher, *ranks):
            process.send_signal(signal.SIGHUP)
        later = logged_steps(run)[-1] + 5
        while logged_steps(run)[-1] < later:
            assert launcher.poll() is None
            time.sleep(0.1)
        launcher.kill()
        deadline = time.monotonic() + 120
        while any(map(is_alive, ranks)):
            assert time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        for process in (launcher, *filter(is_alive, ranks)):
            process.kill()
    assert len(ranks) == 2 and saved_steps(run) == logged_steps(run)[-1:]


def is_alive(process):
    """A container may have no init that reaps orphans."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
