"""Fetching a model's files from the Hugging Face hub."""

import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils.tqdm import tqdm

from sksa_train.errors import UserError

_QUIET_SECONDS = 2.0


class _LateBar(tqdm):
    """Shown only once a download takes time: the hub draws its bars for cached files too."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": _QUIET_SECONDS})

    def refresh(self, *args: Any, **options: Any) -> None:
        if not self.disable and time.time() >= self.start_t + self.delay:
            super().refresh(*args, **options)


def fetch(name: str, patterns: Sequence[str], optional: bool = False) -> Path:
    """The folder in the cache that holds the files which match. If `optional`, the cached ones do when offline."""
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), tqdm_class=_LateBar))
    except HFValidationError:
        raise UserError(f"{name!r} is neither a folder nor the name of a hub model") from None
    except (OSError, ValueError) as error:
        reason = str(error).splitlines()[0]
        if optional and (cached := getattr(error, "snapshot_path", None)):
            warnings.warn(f"an export will lack some of {name}'s files. {reason}", stacklevel=1)
            return Path(cached)
        raise UserError(f"{name!r} is neither a folder nor a hub model within reach ({reason})") from None


def is_hub_model(name: str) -> bool:
    """Whether this name has been fetched, and is no folder. It asks only the cache."""
    try:
        return not Path(name).exists() and isinstance(try_to_load_from_cache(name, "config.json"), str)
    except HFValidationError:
        return False
