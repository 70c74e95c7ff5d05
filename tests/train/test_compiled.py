"""Training with `compile` on, as on a GPU, through the C++ that Inductor generates."""

import pytest
import torch
from torch._dynamo.utils import counters

from sksa_train.ops.runtime import fusion
from tests.train.faults import assert_same_run, copy_run
from tests.train.jobs import assert_tensors_close, curve, stored_tensors

pytestmark = pytest.mark.xdist_group("one rank")
STAGES = "stages=[{name: short, steps: 1, lr: 0.02, seq_len: 32},"
STAGES += "{name: sparse, attention: sparse, steps: 3, lr: 0.02, losses: {lm: 1, kl: 1}}]"
SETTINGS = [
    STAGES,
    "model.num_hidden_layers=1",
    "model.layers=[sksa]",
    "model.summary.mix_coeff=0",
    "data.held_out=null",
]


def test_a_compiled_run_follows_the_plain_one_and_resumes_bit_for_bit(train_small, tmp_path, monkeypatch):
    plain, whole, resumed = (tmp_path / name for name in ("plain", "whole", "resumed"))
    monkeypatch.setattr(fusion, "_UNHINTED_DEVICES", ())
    monkeypatch.setattr(fusion, "_enabled", False)  # put back afterwards
    train_small(plain, *SETTINGS)
    counters.clear()
    train_small(whole, *SETTINGS, "compile=true")
    assert counters["inductor"]["fxgraph_cache_miss"] + counters["inductor"]["fxgraph_cache_hit"] > 10
    assert not counters["graph_break"]
    assert curve(whole) == [pytest.approx(line, rel=1e-4) for line in curve(plain)]
    assert_tensors_close(stored_tensors(whole, 4), stored_tensors(plain, 4))

    torch._dynamo.reset()  # a new process compiles on meeting another step's rows
    train_small(copy_run(whole, resumed, 2), *SETTINGS, "compile=true")
    assert_same_run(resumed, whole)
