"""What Triton's compiler makes of the kernels. It runs in a process without the interpreter."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import sksa_train.ops

pytestmark = pytest.mark.xdist_group("compile")
ROOT = Path(__file__).parents[2]


def run_compiler(module, *arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


@cache
def report(arch, *shapes):
    return run_compiler("benchmarks.compile_report", "--arch", str(arch), "--shape", *shapes)


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_every_kernel_compiles(arch):
    sources = "".join(path.read_text() for path in Path(sksa_train.ops.__file__).parent.glob("*_kernels.py"))
    compiled = {entry["kernel"] for entry in report(arch, "published")}
    assert len(compiled) == sources.count("_kernel(")
