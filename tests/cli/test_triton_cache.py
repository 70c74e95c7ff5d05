import os
import socket
import tempfile
from pathlib import Path

import pytest

from sksa_train.cli.triton_cache import use_a_cache_of_this_node


@pytest.fixture
def chosen(monkeypatch, tmp_path):
    """The folder that Triton then uses, in a new process."""
    knobs = pytest.importorskip("triton.knobs")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TRITON_HOME", raising=False)

    def choose(given=""):
        monkeypatch.setenv("TRITON_CACHE_DIR", given)
        if not given:
            monkeypatch.delenv("TRITON_CACHE_DIR")
        use_a_cache_of_this_node()
        return Path(knobs.cache.dir)

    return choose


def test_each_node_has_a_private_folder_that_lasts(chosen, tmp_path, monkeypatch):
    folder = chosen()
    assert folder == chosen() and folder.parent == tmp_path and folder.stat().st_mode & 0o777 == 0o700
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    assert chosen() != folder
    assert chosen("/mine") == Path("/mine")


@pytest.mark.parametrize("flaw", ["open to all", "a link", "another user's"])
def test_a_folder_that_someone_else_could_fill_is_not_used(flaw, chosen, tmp_path, monkeypatch):
    folder = chosen()
    if flaw == "open to all":
        folder.chmod(0o777)
    elif flaw == "a link":
        folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    else:
        other = os.getuid() + 1
        monkeypatch.setattr(os, "getuid", lambda: other)
    assert chosen().parent == tmp_path / "home/.triton"
