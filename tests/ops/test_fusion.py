from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from sksa_train.model.config import MoeConfig
from sksa_train.ops.runtime.fusion import set_fusion
from tests.model.test_decoder import BASE, random_model, random_tokens, run_pack

LAST_LAYER = (*[0] * (BASE.num_hidden_layers - 1), 1)


@pytest.fixture
def traced(monkeypatch):
    """Graphs are captured and differentiated as on a GPU, but no code is generated for them."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    yield
    set_fusion(False)


def gradients(lengths, fuse):
    set_fusion(fuse)
    model = random_model(replace(BASE, moe=MoeConfig(experts=4, intermediate_size=12, layers=LAST_LAYER)))
    result, kl, _ = run_pack(model, random_tokens()[: sum(lengths)], lengths, recompute=True)
    (result.weighted + kl[1]).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def test_fused_layers_match_under_recompute_and_compile_once(traced):
    graphs = []
    for lengths in ([64], [90, 31], [48], [7], [50, 5, 77]):
        torch.testing.assert_close(gradients(lengths, True), gradients(lengths, False), rtol=1e-4, atol=1e-4)
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] > 0
    assert len(set(graphs)) == 1
