"""The `sksa-train` program."""

import gc
import os
import sys
from importlib import import_module
from io import TextIOWrapper
from pkgutil import iter_modules

import typer

from sksa_train.cli import commands
from sksa_train.cli.mistakes import without_traceback
from sksa_train.cli.quiet import quieten_libraries
from sksa_train.cli.signals import follow_launcher
from sksa_train.cli.triton_cache import use_a_cache_of_this_node

_ONE_PROCESS = ("export", "plan", "prepare")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for module in iter_modules(commands.__path__):
    imported = import_module(f"{commands.__name__}.{module.name}")
    app.command(context_settings=getattr(imported, "CONTEXT_SETTINGS", None))(getattr(imported, module.name))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"sksa-train {version('sksa-train')}")
        raise typer.Exit


@app.callback()
def _program(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Show the version and exit."),
) -> None:
    """Turn a dense language model into one with learned sparse attention, train it and export it."""
    # Under a launcher every rank would write the same files. Some schedulers set RANK alone, for a whole node.
    if context.invoked_subcommand in _ONE_PROCESS and "LOCAL_RANK" in os.environ and os.getenv("RANK", "0") != "0":
        if os.environ["RANK"] == "1":
            typer.echo(
                f"only rank 0 runs `{context.invoked_subcommand}`; to run one on each rank, unset LOCAL_RANK", err=True
            )
        raise typer.Exit
    if context.invoked_subcommand != "launch":
        use_a_cache_of_this_node()


def main() -> None:
    gc.set_threshold(10_000)  # the libraries make a million objects, which the default would walk again and again
    quieten_libraries()
    if isinstance(sys.stdout, TextIOWrapper):  # text that the terminal cannot show must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    # The `deepspeed` launcher adds this argument, and also sets LOCAL_RANK.
    arguments = [argument for argument in sys.argv[1:] if not argument.startswith("--local_rank=")]
    if "TORCHELASTIC_RUN_ID" in os.environ or arguments != sys.argv[1:]:
        follow_launcher()
    with without_traceback():
        if status := app(arguments or ["--help"], prog_name="sksa-train", standalone_mode=False):
            sys.exit(status)
