"""What one rank does for all: talking to the user, and changing shared files."""

from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from sksa_train.errors import UserError
from sksa_train.parallel.mesh import from_all_ranks


def on_every_rank[Result](action: Callable[[], Result]) -> Result:
    """If any rank finds a mistake of the user's, all raise it, so that rank 0 can print it."""
    mistake = None
    try:
        result = action()
    except UserError as error:
        mistake = str(error)
    for rank, found in enumerate(from_all_ranks(mistake)):
        if found is not None:
            raise UserError(f"on rank {rank}: {found}" if rank else found)
    return result


def on_rank_zero[Result](action: Callable[[], Result]) -> Result | None:
    """The others wait, however long it takes."""
    return on_every_rank(lambda: action() if dist.get_rank() == 0 else None)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        # Ctrl-C also ends the `tee` that we print to, and the checkpoint must still be written.
        with suppress(OSError):
            print(text, flush=True)
