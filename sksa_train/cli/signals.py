"""Signals between a launcher and its ranks."""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FrameType
from typing import NoReturn

SAVE_SECONDS = 900
_LAUNCHER, _GRACE = "SKSA_TRAIN_LAUNCHER", "SKSA_TRAIN_SAVE_SECONDS"


def relay_stop_signals(save_seconds: int, leave: Callable[[int], NoReturn]) -> None:
    """In `launch`: pass a signal on to the ranks, wait while they save, and `leave` with it.

    torchrun would do so too, but in PyTorch 2.11 it waits 30 s whatever it is told, and it obeys SIGHUP under nohup.
    """
    import psutil

    deadlines: list[float] = []

    def relay(number: int, frame: FrameType | None) -> None:  # a second signal enters this again
        deadlines.append(time.monotonic() + save_seconds)
        ranks = psutil.Process().children()
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(signal.SIGINT if number == signal.SIGINT else signal.SIGTERM)
        for rank in psutil.wait_procs(ranks, max(0, deadlines[0] - time.monotonic()))[1]:
            with suppress(psutil.NoSuchProcess, OSError):
                rank.kill()
                os.write(2, f"killed the rank with pid {rank.pid} after --save-seconds {save_seconds}\n".encode())
        leave(number)

    os.environ |= {_LAUNCHER: str(os.getpid()), _GRACE: str(save_seconds)}
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores it
            signal.signal(number, relay)


@cache
def follow_launcher() -> None:
    """In a rank: if the launcher is killed, stop as after SIGTERM. Ranks have their own sessions, and would go on."""
    launcher, grace = int(os.environ.pop(_LAUNCHER, os.getppid())), int(os.environ.pop(_GRACE, SAVE_SECONDS))
    # Slurm signals all of a job's processes. This one is for `launch`, so that wandb's and the compilers' outlive it.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, name="launcher", daemon=True).start()
