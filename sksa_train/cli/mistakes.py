"""Telling the user of a mistake: once on each node, however many ranks found it."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import typer

from sksa_train.errors import UserError

# What torchrun's own report gives as the root cause, in place of advice to look for a traceback.
REPORTED = "none, since this is not a crash; the line above that starts with `error:` has the cause and the fix"
# A rank stays quiet this long for another to speak. When that one leaves, the launcher ends the rest.
_TURN_SECONDS = 15


@contextmanager
def without_traceback() -> Iterator[None]:
    """For failures that are not faults in this program."""
    try:
        yield
    except UserError as error:
        _leave_with(str(error))
    except typer.TyperException as error:
        _leave_with(_usage_message(error), error.exit_code)
    except RuntimeError as error:
        if type(error).__name__ == "OutOfMemoryError":  # PyTorch's, which is not imported here
            _leave_with(
                f"{'. '.join(str(error).split('. ')[:3])}. Use more ranks or a shorter length; for training, "
                "`sksa-train plan` lists the layouts that fit"
            )
        if wanted := re.search(r"DefaultCPUAllocator.* tried to allocate (\d+) bytes", str(error)):
            _leave_with(
                f"out of host memory, on asking for {int(wanted[1]) / 2**30:,.1f} GiB at once. Use a smaller model or "
                "a shorter length; for training, `sksa-train plan` shows what a rank needs"
            )
        if str(error).startswith("Could not determine home directory"):  # from any `Path.expanduser`
            _leave_with("a path starts with ~ but names no user's home; for your own, write ~/")
        if re.search(r"gloo.*Connection (closed|reset) by peer", str(error)):
            time.sleep(_TURN_SECONDS)
            _leave_with(f"rank {os.getenv('RANK')} lost its connection to another; the one that left has the cause")
        raise


def _leave_with(message: str, status: int = 1) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(_TURN_SECONDS)
    print(f"error: {message}", file=sys.stderr, flush=True)
    if reply := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        with suppress(OSError):  # the mistake may be a full disk
            Path(reply).write_text(json.dumps({"message": REPORTED, "timestamp": int(time.time())}))
    sys.exit(status)


def _usage_message(error: typer.TyperException) -> str:
    """One line for a wrong command, option or argument."""
    message, context = error.format_message(), getattr(error, "ctx", None)
    if context is None:
        return message
    takes_overrides = any(parameter.name == "overrides" for parameter in context.command.params)
    if takes_overrides and message.startswith("No such option") and not getattr(error, "possibilities", None):
        return f"{message}. A recipe's keys are set without dashes, as in parallel.cp=2"
    return f"{message}{'' if message.endswith(('.', '?')) else '.'} See `{context.command_path} --help`"
