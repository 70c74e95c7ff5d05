"""`make gpu-check`, through the interpreter; and the files of settings that it leaves."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.gpu import checks, int8, parts, sweep
from benchmarks.gpu.workload import TINY, Workload
from sksa_train.ops.int8 import launcher as int8_triton
from sksa_train.ops.runtime import launch
from sksa_train.ops.runtime.launch import Settings, default_settings, settings_for

ROOT = Path(__file__).parents[2]
HEADS = torch.empty(1, 1, 128, dtype=torch.bfloat16)


def test_the_whole_script_at_tiny_size(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--tiny", "--seconds", "3000", "--output", str(tmp_path)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads((tmp_path / "interpreter.json").read_text())["parts"]
    sizes = {"tuning": 12, "attention": 4, "indexer": 7, "step": 2, "sparse_flex": 4, "windowed_flex": 4}
    assert {name: len(part["rows"]) for name, part in found.items()} == {"tests": 1, "compiling": 2, "int8": 6} | sizes
    for row in found["attention"]["rows"] + found["sparse_flex"]["rows"]:
        assert row["ratio"] == pytest.approx(row["baseline_ms"] / row["ms"])
        assert row["union_factor"] > 1 and 0 < row["error"] < 3e-3
        assert row["name"] in result.stdout
    for row in found["int8"]["rows"]:
        assert row["ratio"] == pytest.approx(row["baseline_ms"] / row["ms"]) and 0 < row["error"] < 3e-3
    best = {row["name"].split()[1]: Settings(*row["best"]) for row in found["tuning"]["rows"]}
    assert launch.tuned_settings(tmp_path / "tuned", 90) == best
    assert best.keys() == default_settings(90).keys()


@pytest.mark.parametrize(
    ("ending", "seconds", "status", "reason"),
    [("sys.exit('no memory')", 60, "failed", "no memory"), ("time.sleep(600)", 3, "not measured", "after 3 s")],
)
def test_a_part_that_dies_or_hangs_keeps_its_finished_rows(ending, seconds, status, reason, tmp_path):
    rows = [{"name": "a", "status": "ok"}, {"name": "b", "status": "not measured"}]
    log = tmp_path / "log"
    log.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"name": "b", "sta')
    *kept, last = gpu_check.run_part("x", [sys.executable, "-c", f"import sys, time; {ending}"], log, seconds, {})
    assert kept == rows
    assert last["status"] == status and reason in last["reason"]


def test_a_failing_row_does_not_stop_the_next(tmp_path):
    parts.run_rows([("a", lambda: 1 / 0), ("b", lambda: {"ms": 2})], tmp_path / "log")
    *_, a, b = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert a["status"] == "failed" and "ZeroDivisionError" in a["reason"]
    assert b == {"name": "b", "status": "ok", "ms": 2}


@pytest.mark.skipif(torch.cuda.is_available(), reason="the tiny workload is the interpreter's")
def test_wrong_results_are_not_timed():
    work = Workload(TINY, TINY.heads[0])
    other = replace(work, routes="random")
    with pytest.raises(AssertionError, match="wrong results"):
        checks.check_attention(work, other.attend)
    with pytest.raises(AssertionError, match="wrong routes"):
        checks.check_selection(work, other.select())


@pytest.mark.skipif(torch.cuda.is_available(), reason="the tiny workload is the interpreter's")
@pytest.mark.parametrize("experts", [False, True])
def test_wrong_int8_results_are_not_timed(experts, monkeypatch):
    pair, real = int8.Pair(TINY, experts), int8_triton.launch
    monkeypatch.setattr(int8_triton, "launch", lambda *x, **y: real(*x, **y | ({"N_IN": 8} if "N_IN" in y else {})))
    with pytest.raises(AssertionError, match="wrong results"):
        pair.check(lambda: pair.feed_forward(pair.int8))


def write_tuned(folder, monkeypatch, content):
    (folder / "sm_90.json").write_text(content if isinstance(content, str) else json.dumps(content))
    monkeypatch.setattr(launch, "TUNED_FOLDER", folder)


def tuned(name, *settings):
    return {"version": 1, "settings": {name: Settings(*settings)._asdict()}}


def test_tuned_settings_apply_to_what_was_tuned_alone(tmp_path, monkeypatch):
    others = [HEADS.float(), HEADS.expand(1, 2, -1).reshape(1, 1, 256)]
    before = [settings_for("sparse_dq", x) for x in others]
    write_tuned(tmp_path, monkeypatch, "\ufeff" + json.dumps(tuned("sparse_dq", 64, 32, 4, 2)))
    assert settings_for("sparse_dq", HEADS) == (64, 32, 4, 2)
    assert settings_for("teacher", HEADS) == default_settings(90)["teacher"]
    assert [settings_for("sparse_dq", x) for x in others] == before
    with launch.recording(80):
        assert settings_for("sparse_dq", HEADS) == default_settings(80)["sparse_dq"]


@pytest.mark.parametrize(
    "content",
    [
        "{",
        [],
        {"version": 2, "settings": {}},
        tuned("unknown", 64, 64, 4, 2),
        tuned("teacher", 64, 64, 4, 2),
        tuned("sparse_dq", 128, 256, 8, 2),
        tuned("sparse_dq", 128.0, 64, 8, 2),
    ],
    ids=str,
)
def test_unusable_settings_are_refused(content, tmp_path, monkeypatch):
    write_tuned(tmp_path, monkeypatch, content)
    with pytest.raises(ValueError, match=r"sm_90\.json holds no usable settings"):
        settings_for("teacher", HEADS)


def test_every_candidate_can_be_stored(tmp_path, monkeypatch):
    for name, candidates in sweep.CANDIDATES.items():
        for settings in candidates:
            folder = tmp_path / f"{name} {settings}"
            folder.mkdir()
            write_tuned(folder, monkeypatch, tuned(name, *settings))
            assert settings_for(name, HEADS) == settings
