import json
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.manual import DOCS, PAGES, ROOT, blocks, commands
from tests.train.jobs import clean_environment

FIRST_RUN = DOCS / "first-run.md"


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The wheel, unpacked as pip would."""
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def offline_steps():
    """All of the first page, what the others do with `smoke` and its results, and the start of each demo."""
    steps = commands(FIRST_RUN)
    for words in (words for page in PAGES for words in commands(page)):
        if "smoke" in " ".join(words) and words not in steps:
            steps.append(words)
        elif words[0] == "train" and words[1].endswith("demo"):
            steps.append([*words, "stop_after=1", "wandb.mode=disabled"])
    examples = [code for page in PAGES for code in blocks(page, "python") if "smoke" in code or "write_corpus" in code]
    # TRL would take the process group of our commands for its own, so test_fine_tuning.py runs its example.
    examples = [code for code in examples if "SFTTrainer" not in code]
    return [step for step in steps if step[0] != "launch"] + examples  # test_ranks.py starts ranks


@pytest.fixture(scope="session")
def followed(installed, tmp_path_factory):
    """What a reader has after those steps, run from the wheel in an empty folder."""
    folder, steps = tmp_path_factory.mktemp("reader"), offline_steps()
    (folder / "books.jsonl").write_text("".join(json.dumps({"text": page.read_text()}) + "\n" for page in PAGES))
    (folder / "steps.json").write_text(json.dumps(steps))
    settings = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": str(folder / "modules")}
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("reader.py"), "steps.json"],
        cwd=folder,
        env=clean_environment(PYTHONPATH=str(installed), **settings),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=900,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-8000:]
    return SimpleNamespace(folder=folder, steps=steps, stdout=result.stdout, stderr=result.stderr)
