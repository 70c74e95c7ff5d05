import socket
import subprocess
import sys

import pytest

from sksa_train.errors import UserError
from sksa_train.train.run_folder import claim
from tests.train.jobs import ROOT

HOLD = "import pathlib, sys; from sksa_train.train.run_folder import claim; held = claim(pathlib.Path(sys.argv[1]))"


def test_the_lock_names_the_process_that_holds_it(tmp_path):
    command = [sys.executable, "-c", f"{HOLD}; print(flush=True); sys.stdin.read()", tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(UserError, match=f"as process {holder.pid} on {socket.gethostname()};"):
            claim(tmp_path)
