"""Tuning, and its cache. The interpreter's times mean nothing, so these tests slow chosen kernels down."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch

from sksa_train.ops.attention import launcher
from sksa_train.ops.runtime import tuner
from sksa_train.ops.runtime.launch import launch, recording, watching
from sksa_train.ops.runtime.self_check import HeadShape, IndexShape, SelfCheck
from sksa_train.ops.runtime.settings import TWO_PASSES, candidates, settings_for
from sksa_train.ops.runtime.tuning_cache import cache_file, store, tuned_on
from sksa_train.train.startup.kernel_check import Variant, tune_kernels

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="they replace the interpreter's clock")
CPU, DTYPE = torch.device("cpu"), torch.bfloat16
ATTENTION = Variant("attention", (HeadShape(1, 1, 16), 1, False, IndexShape(1, 16, 2, 2, 0, "max")))
BACKWARD, FORWARD = (f"sparse_{name} torch.bfloat16 16 16 1 2 1" for name in ("backward", "forward"))
HEADS = torch.empty(1, 1, 16, dtype=DTYPE)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SKSA_TUNING_DIR", str(tmp_path / "cache"))
    tuned_on.cache_clear()
    yield
    tuned_on.cache_clear()


@contextmanager
def atomics_are_slow(monkeypatch):
    """By the tuner's clock a query-tile kernel takes 1 s, or 10 s with atomics, and all else no time."""
    clock = [0.0]

    @contextmanager
    def tick(call):
        clock[0] += (call.kernel.__name__ == "query_tile_kernel") * (1 if call.args[3] is None else 10)
        yield

    with monkeypatch.context() as patch, watching(tick):
        patch.setattr(tuner, "time", type("Clock", (), {"perf_counter": lambda: clock[0], "monotonic": time.monotonic}))
        yield


def kernels_of(deterministic=False):
    with recording() as launches:
        ATTENTION.on(SelfCheck(CPU, DTYPE, deterministic))
    return {x.kernel.__name__ for x in launches}


def test_the_faster_backward_is_found_once_and_then_used(monkeypatch):
    assert "key_tile_kernel" not in kernels_of()
    with atomics_are_slow(monkeypatch):
        found = tune_kernels([ATTENTION], CPU, DTYPE, 16)
    assert found == {BACKWARD: list(TWO_PASSES), FORWARD: list(candidates("sparse_forward", HEADS)[0])}
    assert json.loads(cache_file(CPU).read_text()) == found

    tuned_on.cache_clear()  # as a new process, with another length
    with recording() as launches:
        assert tune_kernels([ATTENTION], CPU, DTYPE, 4096, report=pytest.fail) == found
    assert {x.args[0].device.type for x in launches} == {"meta"}
    assert "key_tile_kernel" in kernels_of()


def test_a_faster_candidate_that_is_wrong_loses(monkeypatch):
    def spoiled(kernel, grid, *args, **options):
        launch(kernel, grid, *args, **options)
        if kernel.__name__ == "key_tile_kernel":
            args[kernel.arg_names.index("DV")].mul_(1.1)

    monkeypatch.setattr(launcher, "launch", spoiled)
    with atomics_are_slow(monkeypatch), pytest.warns(UserWarning, match="left out .* dV"):
        assert tune_kernels([ATTENTION], CPU, DTYPE, 16)[BACKWARD] == list(candidates("sparse_backward", HEADS)[0])


def test_no_candidate_starts_after_the_time_is_up_and_the_next_run_goes_on(monkeypatch):
    with atomics_are_slow(monkeypatch):
        assert tune_kernels([ATTENTION], CPU, DTYPE, 16, seconds=0) == {}
        assert tune_kernels([ATTENTION], CPU, DTYPE, 16)[BACKWARD] == list(TWO_PASSES)


def test_a_cache_that_cannot_be_written_costs_a_line(tmp_path):
    (tmp_path / "cache").touch()
    lines = []
    assert tune_kernels([ATTENTION], CPU, DTYPE, 16, report=lines.append).keys() == {BACKWARD, FORWARD}
    assert "SKSA_TUNING_DIR" in lines[-1]


def test_tuned_settings_apply_to_their_problem_alone_and_never_when_deterministic():
    default, other = candidates("sparse_forward", HEADS)[:2]
    store(CPU, {FORWARD: other})
    assert settings_for("sparse_forward", HEADS, HEADS.expand(9, 1, 16), variant=(1, 2, 1)) == other
    assert settings_for("sparse_forward", HEADS, HEADS, variant=(1, 2, 1), deterministic=True) == default
    assert settings_for("sparse_forward", HEADS, HEADS, variant=(4, 2, 1)) == default
    assert settings_for("sparse_forward", HEADS.half(), HEADS.half(), variant=(1, 2, 1)) == default


@pytest.mark.parametrize(
    "content", ["{", "[1]", "null", json.dumps({FORWARD: [128, 256, 8, 2]}), json.dumps({FORWARD: 3})]
)
def test_a_damaged_cache_counts_as_empty(content):
    cache_file(CPU).parent.mkdir()
    cache_file(CPU).write_text(content)
    assert settings_for("sparse_forward", HEADS, HEADS, variant=(1, 2, 1)) == candidates("sparse_forward", HEADS)[0]


def test_pytorchs_own_switch_also_rules_out_atomics():
    torch.use_deterministic_algorithms(True)
    try:
        assert "key_tile_kernel" in kernels_of()
    finally:
        torch.use_deterministic_algorithms(False)


def test_ranks_share_the_work_and_end_with_the_same_settings(tmp_path):
    """Each has a cache of its own, as on two nodes, and the two disagree about one problem."""
    listed = candidates("sparse_forward", HEADS)
    command = [sys.executable, "-m", "tests.ops.tuning_worker", str(tmp_path)]
    ranks = [subprocess.Popen([*command, str(rank), json.dumps({FORWARD: listed[1 + rank]})]) for rank in range(2)]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["tuned"] == second["tuned"] == first["stored"] == second["stored"]
    assert first["tuned"][FORWARD] == list(listed[1]) and len(first["tuned"]) == 3
    assert (first["timed attention"], second["timed attention"]) == (True, False)
