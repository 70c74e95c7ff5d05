"""Requests to checkpoint and leave, agreed on by all ranks between updates."""

import math
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist

_REASONS = (None, "the time limit", "the stop file", "a signal", "a failed save")
# Launchers pass one Ctrl-C on as several signals. One that comes later than this is a second.
_ECHO_SECONDS = 2.0


class StopRequests:
    """`group` is all ranks over gloo, and `deadline` is on the clock of `time.monotonic`."""

    def __init__(self, stop_file: Path, deadline: float, group: Any) -> None:
        self.stop_file, self.deadline, self.group, self.first = stop_file, deadline, group, group.rank() == 0
        self._signalled, self._interrupted_at, self._saw_file = False, math.inf, False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            numbers.append(signal.SIGHUP)
        self._previous = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if self._saw_file and error is None:
            self.stop_file.unlink(missing_ok=True)  # obeyed; the next launch should not stop for it

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._signalled = True
        # torchrun passes a second Ctrl-C on as SIGTERM. Repeats of SIGTERM alone are only Slurm being thorough.
        if time.monotonic() > self._interrupted_at + _ECHO_SECONDS:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if number == signal.SIGINT and self._interrupted_at == math.inf:
            self._interrupted_at = time.monotonic()
            with suppress(OSError):
                os.write(2, b"\nsaving after this step; Ctrl-C again leaves without saving\n" if self.first else b"")

    def agreed(self, save_failed: bool = False) -> str | None:
        """Why to stop, if any rank has a reason. Every rank must ask at the same step."""
        self._saw_file = self.first and self.stop_file.exists()
        reasons = (True, time.monotonic() > self.deadline, self._saw_file, self._signalled, save_failed)
        code = torch.tensor(max(index for index, holds in enumerate(reasons) if holds))
        dist.all_reduce(code, dist.ReduceOp.MAX, self.group)
        return _REASONS[int(code)]
