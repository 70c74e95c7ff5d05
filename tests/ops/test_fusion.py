from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config as inductor
from torch._inductor.graph import GraphLowering

from sksa_train.model.config import MoeConfig
from sksa_train.ops.runtime import fusion
from sksa_train.ops.runtime.fusion import expect_rows, fused, set_fusion
from tests.model.test_decoder import BASE, random_model, random_tokens, run_pack

LAST_LAYER = (*[0] * (BASE.num_hidden_layers - 1), 1)


@pytest.fixture
def hinted(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(fusion, "_UNHINTED_DEVICES", ())
    monkeypatch.setattr(fusion, "_expected_rows", 1000)
    yield
    set_fusion(False)


@pytest.fixture
def traced(hinted, monkeypatch):
    """Graphs are captured and differentiated, but no code is generated for them."""
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, dynamic, options: compile(function, dynamic=dynamic, backend="aot_eager")
    )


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


def test_inductor_sees_the_stages_rows_and_is_deterministic_in_every_compile(hinted, monkeypatch):
    seen, codegen = [], GraphLowering.codegen

    def watched(graph):
        (rows,) = {x.get_size()[0] for x in graph.graph_inputs.values() if len(getattr(x, "shape", ())) == 2}
        seen.append((graph.is_backward, graph.sizevars.shape_env.backed_var_to_val[rows], inductor.deterministic))
        return codegen(graph)

    @fused
    def scaled(x, weight):
        return (x * weight).sin()

    monkeypatch.setattr(GraphLowering, "codegen", watched)
    set_fusion(True)
    weight = torch.randn(8, requires_grad=True)
    with inductor.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        for tokens, rows in [(100, 7), (100, 150), (100, 151), (800, 7), (20, 7), (100, 90)]:
            expect_rows(tokens)
            x = torch.randn(rows, 8)
            (gradient,) = torch.autograd.grad(scaled(x, weight).sum(), weight)
            torch.testing.assert_close(gradient, ((x * weight).cos() * x).sum(0))
    assert seen == [(backward, hint, True) for hint in (150, 1200, 30) for backward in (False, True)]
