"""Where Triton keeps compiled kernels. In its default, a home folder that nodes share, ranks race on NFS."""

import os
import socket
import stat
import tempfile
from pathlib import Path


def use_a_cache_of_this_node() -> None:
    """The host is in the name since a cluster may share its temporary folder too."""
    if "TRITON_CACHE_DIR" in os.environ or "TRITON_HOME" in os.environ:
        return
    name = f"sksa-train-triton-{os.getuid()}-{socket.gethostname()}"
    local = Path(tempfile.gettempdir(), name)
    os.environ["TRITON_CACHE_DIR"] = str(local if _made_private(local) else Path.home() / ".triton" / name)


def _made_private(folder: Path) -> bool:
    """Triton loads shared libraries from its cache, so no other user may have had a way to write there."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found, can_load = folder.lstat(), not os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)
    except OSError:
        return False
    return can_load and stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
