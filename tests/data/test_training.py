"""Real runs on each kind of data."""

import numpy as np
import pytest

from sksa_train.data.corpus import write_batches
from sksa_train.errors import UserError
from tests.data.corpora import numbered_corpus, train_tokenizer, write_flat
from tests.train.jobs import curve, train_here


def train(*overrides):
    train_here("smoke", "output_dir=run", "data.held_out=null", "wandb.mode=disabled", *overrides)


def test_a_run_reads_a_list_of_both_formats_and_notices_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbered_corpus(tmp_path / "documents", [100, 3, 90])
    (tmp_path / "documents.idx.json").unlink()
    write_flat(tmp_path / "flat", np.arange(600) % 257, mask=np.zeros(600))
    (tmp_path / "mix.json").write_text('[1, "documents", 1, "flat"]')
    options = ("data.train=mix.json", "batch_size=1")
    train(*options, "stop_after=2")
    # A new model guesses evenly, and a sample that is all masked has no loss.
    assert [line["lm_loss"] for line in curve("run")] == [pytest.approx(np.log(257), rel=0.05), 0]
    (tmp_path / "mix.json").write_text('[1, "documents", 2, "flat"]')
    with pytest.raises(UserError, match=r"data\.train was"):
        train(*options)


def test_a_corpus_of_another_tokenizer_is_refused_before_the_run_has_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = train_tokenizer("unrelated words", "other")
    write_batches(tmp_path / "c", [(np.full(200, 5), np.array([200]))], len(other), other)
    with pytest.raises(UserError, match=r"data\.train: c was prepared with the tokenizer other"):
        train("data.train=c")
    assert not (tmp_path / "run").exists()
