"""A stored checkpoint of each format version still opens, and resumes as the run that wrote it went on."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sksa_train
from sksa_train.checkpoint.store import Checkpoint, manifest_text
from sksa_train.data.corpus import write_corpus
from sksa_train.errors import UserError
from tests.train.jobs import curve, train_here

VERSION_1, VERSION_2 = (Path(__file__).with_name(f"version_{n}") for n in (1, 2))


def write_its_corpus(prefix):
    write_corpus(prefix, (np.arange(n) ** 3 // 7 % 11 for n in (150, 9, 70, 300, 41)), 11)


@pytest.mark.parametrize("stored", [VERSION_1, VERSION_2], ids=lambda path: path.name)
def test_it_opens_and_resumes(stored, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_its_corpus(tmp_path / "corpus")
    checkpoint = shutil.copytree(stored / "step_00000002", tmp_path / "run/checkpoints/step_00000002")
    assert sksa_train.load_model(checkpoint).config.kinds == {"sksa"}
    assert train_here(str(stored / "recipe.yaml"))
    assert ("new order" in capsys.readouterr().out) == (stored == VERSION_1)
    for line, expected in zip(curve("run"), json.loads((stored / "expected.json").read_text()), strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("version", ["2", 1.5, True, [1], -1])
@pytest.mark.parametrize("by_hand", [True, False])
def test_an_odd_format_version_is_named(version, by_hand, tmp_path):
    edited = json.dumps(json.loads(manifest_text({}, {})) | {"version": version})
    (tmp_path / "manifest.json").write_text(edited if by_hand else manifest_text({}, {}, version))
    with pytest.raises(UserError, match=r"has the format version .*; it must be a plain whole number"):
        sksa_train.load_model(tmp_path)


def test_a_file_that_cannot_be_read_is_not_called_damaged(monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr("sksa_train.checkpoint.store.file_checksum", refuse)
    with pytest.raises(UserError, match=r"cannot read .*\(Permission denied\)"):
        Checkpoint(VERSION_1 / "step_00000002").damage()
