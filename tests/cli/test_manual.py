"""The manual's offline commands, run from the wheel by the `followed` fixture."""

import re

import pytest

from sksa_train.cli.app import app
from sksa_train.train.logging.metrics import read_metrics
from tests.data.corpora import documents_of
from tests.manual import ROOT

pytestmark = pytest.mark.xdist_group("smoke")
LIBRARY_LOG = re.compile(r"\[(INFO|WARNING|Gloo|Rank)|Warning|^wandb:|^\[\d{4}-|it/s", re.MULTILINE)


def files_in(folder, *patterns):
    return {path.relative_to(folder): path.read_bytes() for pattern in patterns for path in folder.rglob(pattern)}


def test_the_wheel_has_the_source_the_recipes_and_the_program(installed):
    assert files_in(installed / "sksa_train", "*.py", "py.typed") == files_in(ROOT / "sksa_train", "*.py", "py.typed")
    assert files_in(installed / "sksa_train/recipes", "*.yaml") == files_in(ROOT / "recipes", "*.yaml") != {}
    (information,) = (path for path in installed.iterdir() if path.name != "sksa_train")
    assert "sksa-train = sksa_train.cli.app:main" in (information / "entry_points.txt").read_text()
    assert (information / "licenses/LICENSE").exists()


def test_every_command_runs_from_the_wheel_without_noise(followed, installed):
    assert followed.stdout.startswith(f"package: {installed / 'sksa_train'}\n")
    not_run = {command.callback.__name__ for command in app.registered_commands} - {x[0] for x in followed.steps}
    assert not_run == {"check", "launch", "convert"}  # test_ranks.py and tests/convert run those
    assert followed.stderr.replace("\n[stopped at the model's length of 128 tokens]\n", "") == ""
    assert LIBRARY_LOG.findall(followed.stdout) == []


def test_the_first_run_leaves_what_its_page_says(followed):
    listed = "export checkpoints metrics.jsonl curves.png wandb recipe.resolved.yaml data"
    assert {path.name for path in (followed.folder / "runs/smoke").glob("[!.]*")} == set(listed.split())
    assert "stopped by stop_after at step 5" in followed.stdout and "continuing from step 5" in followed.stdout
    assert [line["step"] for line in read_metrics(followed.folder / "runs/books")] == list(range(1, 21))
    assert (followed.folder / "eval/books/report.json").exists()
    assert documents_of(followed.folder / "data/chats") == [[72, 105, 256], [79, 75, 33, 256]]
