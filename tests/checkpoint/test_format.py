"""A stored checkpoint of each format version still opens, and resumes as the run that wrote it went on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sksa_train
from sksa_train.data.corpus import write_corpus
from tests.train.jobs import curve, train_here

VERSION_1 = Path(__file__).with_name("version_1")


def write_its_corpus(prefix):
    write_corpus(prefix, (np.arange(n) ** 3 // 7 % 11 for n in (150, 9, 70, 300, 41)), 11)


def test_version_1_opens_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_its_corpus(tmp_path / "corpus")
    checkpoint = shutil.copytree(VERSION_1 / "step_00000002", tmp_path / "run/checkpoints/step_00000002")
    assert sksa_train.load_model(checkpoint).config.kinds == {"sksa"}
    assert train_here(str(VERSION_1 / "recipe.yaml"))
    for line, expected in zip(curve("run"), json.loads((VERSION_1 / "expected.json").read_text()), strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-4)
