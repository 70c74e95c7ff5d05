import pytest

import sksa_train
from sksa_train.errors import UserError
from tests.train.jobs import EVERY_KIND, train_here

LM = "stages=[{name: lm, steps: 2, lr: 0.01}]"
KL = "stages=[{name: kl, steps: 2, lr: 0.01, losses: {kl: 1}}]"


@pytest.fixture
def train(tmp_path, corpus):
    shared = [*corpus, "data.held_out=null", "batch_size=1", "model.summary.mix_coeff=0"]
    return lambda name, *overrides: train_here(EVERY_KIND, f"output_dir={tmp_path / name}", *shared, *overrides)


def test_indexers_route_only_once_they_have_trained(train, tmp_path, capsys):
    train("dense", LM)
    assert "no stage trains the indexers" in capsys.readouterr().out
    train("sparse", KL, f"init={tmp_path / 'dense/export'}")
    assert [sksa_train.load_model(tmp_path / x / "export").config.sparse for x in ("dense", "sparse")] == [False, True]


def test_an_unfinished_run_is_no_init_and_a_moved_one_is_not_missed(train, tmp_path):
    init = f"init={tmp_path / 'parent'}"
    train("parent", LM, "stop_after=1")
    with pytest.raises(UserError, match=r"init: that run has not finished; .* name .*step_00000001"):
        train("child", KL, init)
    train("parent", LM)
    assert not train("child", KL, init, "stop_after=1")
    (tmp_path / "parent").rename(tmp_path / "elsewhere")
    assert train("child", KL, init)


def test_a_run_shortened_to_its_present_step_has_finished(train, tmp_path):
    train("parent", LM, "stop_after=1")
    assert train("parent", LM, "stages.lm.steps=1")
    assert not train("child", KL, f"init={tmp_path / 'parent'}", "stop_after=1")
