"""What one rank does for all: talking to the user, and changing shared files."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch.distributed as dist

from sksa_train.errors import UserError
from sksa_train.parallel.mesh import from_all_ranks

_Result = TypeVar("_Result")


def on_rank_zero(action: Callable[[], _Result]) -> _Result | None:
    """The others wait, however long it takes, and raise too if it finds a mistake of the user's."""
    result, mistake = None, None
    try:
        result = action() if dist.get_rank() == 0 else None
    except UserError as error:
        mistake = str(error)
    if mistake := from_all_ranks(mistake)[0]:
        raise UserError(mistake)
    return result


def say(text: str) -> None:
    if dist.get_rank() == 0:
        # Ctrl-C also ends the `tee` that we print to, and the checkpoint must still be written.
        with suppress(OSError):
            print(text, flush=True)
