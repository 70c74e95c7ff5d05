"""The `sksa-train` program."""

import os
import sys
import time
import warnings
from importlib import import_module
from pkgutil import iter_modules

import typer

from sksa_train.cli import commands
from sksa_train.errors import UserError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for module in iter_modules(commands.__path__):
    app.command()(getattr(import_module(f"{commands.__name__}.{module.name}"), module.name))


@app.callback()
def _program() -> None:
    """Turn a dense language model into one with learned sparse attention, train it and export it."""


def _quieten_libraries() -> None:
    warnings.filterwarnings("ignore", module=r"(megatron|deepspeed)\.")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def main() -> None:
    _quieten_libraries()
    # The `deepspeed` launcher adds this argument, and also sets LOCAL_RANK.
    arguments = [argument for argument in sys.argv[1:] if not argument.startswith("--local_rank=")]
    try:
        app(arguments, prog_name="sksa-train")
    except UserError as error:
        if os.environ.get("RANK", "0") != "0":
            time.sleep(15)  # if rank 0 has the same complaint, the launcher ends this rank first
        sys.exit(f"error: {error}")
