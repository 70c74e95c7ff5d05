"""Loss masks and damage in the corpora that `eval` and calibration read."""

import math

import numpy as np
import pytest

from sksa_train.data.corpus import Corpus, write_corpus
from sksa_train.errors import UserError
from sksa_train.evaluate.report import _figures
from sksa_train.evaluate.scoring import Scores
from sksa_train.evaluate.texts import targets
from sksa_train.quantize.calibration import _Reader


def test_only_the_targets_of_a_loss_mask_are_scored(tmp_path):
    write_corpus(tmp_path / "c", [np.arange(5)] * 3, 100)
    np.array([1, 0, 0, 1, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0], "<u2").tofile(tmp_path / "c_loss_mask.bin")
    scores = [Scores(row, {}, {}, {}) for row in np.arange(12.0).reshape(3, 4)]
    figures = _figures(scores, targets(Corpus(f"{tmp_path}/c"), 5, 3), np.array([0, 2, 4]))
    assert (figures["loss"], figures["loss_by_sample"]) == (4, [2.5, 7, None])
    assert figures["perplexity_by_position"] == [None, math.exp(4)]


def test_calibration_refuses_a_half_zeroed_corpus(tmp_path):
    write_corpus(tmp_path / "c", [np.full(600, 7)], 100)
    np.repeat([7, 0], 300).astype("<u2").tofile(tmp_path / "c.bin")
    with pytest.raises(UserError, match="is not as it was prepared"):
        _Reader(100, None, "text").named(f"{tmp_path}/c")
