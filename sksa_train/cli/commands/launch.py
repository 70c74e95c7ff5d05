"""`sksa-train launch`."""

import os
import signal
import sys
from itertools import pairwise
from typing import Annotated, Any, NoReturn

from typer import Argument, Context, Exit, Option

from sksa_train.cli.mistakes import REPORTED
from sksa_train.cli.quiet import hide_lines
from sksa_train.cli.signals import SAVE_SECONDS, relay_stop_signals
from sksa_train.errors import UserError

CONTEXT_SETTINGS = {"allow_interspersed_args": False}  # options after the command are the command's
_MEETING_SECONDS = 600  # as long as the head node waits for the others; torchrun has them wait for it for 60 s


def launch(
    context: Context,
    command: Annotated[list[str], Argument(metavar="COMMAND...", help="Such as: train demo parallel.cp=2")],
    ranks: Annotated[int | None, Option(min=1, max=256, help="On this node. By default, one for each GPU.")] = None,
    nodes: Annotated[int, Option(min=1, max=2**16, help="How many nodes run this same line.")] = 1,
    head: Annotated[str | None, Option(metavar="HOST:PORT", help="One of those nodes, where they meet.")] = None,
    job_id: Annotated[str, Option(help="Tells apart jobs that meet at the same place.")] = "sksa-train",
    restarts: Annotated[int, Option(min=0, help="How often to restart the ranks after a failure.")] = 0,
    save_seconds: Annotated[
        int, Option(min=0, max=86400, help="After a signal, the time that ranks get to save.")
    ] = SAVE_SECONDS,
) -> None:
    """Run another command on several ranks, through torchrun."""
    own = {option for parameter in context.command.params for option in parameter.opts if option.startswith("--")}
    # The word after an option is its value, such as a prompt.
    if late := own & {word.partition("=")[0] for before, word in pairwise(command) if not before.startswith("--")}:
        raise UserError(f"{min(late)} is an option of `launch`; put it before `{command[0]}`")
    _read_options(context, command)
    if nodes > 1 and not head:
        raise UserError(f"{nodes} nodes need a place to meet; add --head with HOST:PORT of one of them")
    if head and nodes == 1:
        raise UserError("--head is where several nodes meet; say how many with --nodes")

    import torch
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.elastic.rendezvous import RendezvousError
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

    try:
        head_host, _ = parse_rendezvous_endpoint(head, 0)
    except ValueError:
        raise UserError(f"--head is {head}; use HOST:PORT, such as node0:29500") from None
    if not restarts:  # this line is all that tells of a failure that is followed by a restart
        hide_lines("torch.distributed.elastic.multiprocessing.api", "failed (exitcode")
    if not (ranks := ranks or torch.cuda.device_count()):
        raise UserError("there is no GPU here; to run on CPUs, give the number of ranks with --ranks")
    options = {"nnodes": nodes, "nproc-per-node": ranks, "max-restarts": restarts, "rdzv-backend": "c10d"}
    if nodes > 1:
        options |= {"rdzv-endpoint": head, "rdzv-id": job_id} | _meeting_options(head_host)
        print(f"waiting for {nodes} nodes to meet at {head}", file=sys.stderr, flush=True)
    else:
        options |= {"rdzv-endpoint": "127.0.0.1:0", "local-addr": "127.0.0.1"}
    options["signals-to-handle"] = "SIGQUIT"  # the others are relayed below
    arguments = run.parse_args([*(f"--{name}={value}" for name, value in options.items()), "-m", "sksa_train"])
    # torchrun expands $$ and ${local_rank} in arguments, so each $ is doubled.
    arguments.training_script_args = [word.replace("$", "$$") for word in command]

    def leave(number: int) -> NoReturn:
        raise SignalException("stopped by a signal", signal.Signals(number))

    try:
        relay_stop_signals(save_seconds, leave)
        run.run(arguments)
    except SignalException as stop:
        raise Exit(128 + stop.sigval) from None
    except RendezvousError as error:
        raise UserError(
            f"the nodes did not meet at {options['rdzv-endpoint']}, or lost touch ({error.__cause__ or error}); "
            "each must run with the same --nodes, --head and --job-id, and reach that port"
        ) from None
    except ChildFailedError as error:
        if reported := [failure for failure in error.failures.values() if failure.message == REPORTED]:
            raise Exit(max(1, *(failure.exitcode for failure in reported))) from None
        raise UserError(_first_ending(error.failures)) from None


def _read_options(context: Context, command: list[str]) -> None:
    """Here and not on each rank, `--help` prints once and a wrong option is refused at once."""
    program: Any = context.find_root()
    name, found, arguments = program.command.resolve_command(program, list(command))
    found.make_context(name, arguments, parent=program)


def _meeting_options(head: str) -> dict[str, str]:
    """torchrun goes by host names, also for the order of ranks. A head given by address suggests that they fail."""
    from torch.distributed.elastic.rendezvous.utils import _matches_machine_hostname

    from sksa_train.parallel.network import route_to

    settings, options = [f"read_timeout={_MEETING_SECONDS}"], {}
    if (route := route_to(head)) and route.remote == head:
        options["local-addr"] = os.environ.get("PET_LOCAL_ADDR", route.own)
        if route.own == head and not _matches_machine_hostname(head):
            settings.append("is_host=true")
    return options | {"rdzv-conf": ",".join(filter(None, [*settings, os.environ.get("PET_RDZV_CONF")]))}


def _first_ending(failures: dict[int, Any]) -> str:
    """The launcher itself ends the other ranks with SIGTERM."""
    rank, failure = min(failures.items(), key=lambda item: (item[1].exitcode == -signal.SIGTERM, item[1].timestamp))
    if failure.exitcode > 0:
        return f"rank {rank} failed with status {failure.exitcode}; its own report is above"
    cause = ", as happens when the host runs out of memory" if failure.exitcode == -signal.SIGKILL else ""
    return f"rank {rank} was ended by {failure.signal_name()}{cause}"
