"""Requests to checkpoint and leave, agreed on by all ranks between updates."""

import signal
import time
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist

from sksa_train.parallel.mesh import host_group

_REASONS = (None, "the time limit", "the stop file", "a signal")


class StopRequests:
    def __init__(self, stop_file: Path, minutes: float | None) -> None:
        self.stop_file, self.signalled = stop_file, False
        self.deadline = time.monotonic() + 60 * minutes if minutes else float("inf")
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.signalled = True

    def agreed(self) -> str | None:
        """Why to stop, if any rank has a reason. Every rank must ask at the same step."""
        first = dist.get_rank() == 0
        reasons = (True, time.monotonic() > self.deadline, first and self.stop_file.exists(), self.signalled)
        code = torch.tensor(max(index for index, holds in enumerate(reasons) if holds))
        dist.all_reduce(code, dist.ReduceOp.MAX, host_group())
        if first and reasons[2]:
            self.stop_file.unlink(missing_ok=True)  # or the next launch would stop at once
        return _REASONS[int(code)]
