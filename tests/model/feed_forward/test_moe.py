from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from sksa_train.model.context import ForwardContext
from sksa_train.model.feed_forward import router
from sksa_train.model.inference import read_batch
from sksa_train.model.layers import arithmetic
from sksa_train.model.sections import MoeConfig
from sksa_train.model.sequence.view import View
from sksa_train.recipe.schema import LossWeights
from sksa_train.train.batches import Counts, Pack
from sksa_train.train.losses.objective import Objective, Request
from tests.model.reference import Reference
from tests.model.test_decoder import CONFIGS, LENGTHS, random_model, random_tokens, run_pack
from tests.ops.cases import assert_close

CONFIG = CONFIGS["experts"]


def test_the_balance_loss_is_that_of_transformers_on_each_samples_text_over_top_k():
    """Samples count by their tokens. Padding and summary rows, which the pack has, do not count."""
    model, tokens, measures = random_model(CONFIG), random_tokens(), {}
    pack, run = Pack(np.array(LENGTHS), tokens, tokens, (0, 2)), ForwardContext(View(LENGTHS, 8, torch.device("cpu")))
    counts = Counts(len(tokens), len(tokens), {})
    Objective(model)(pack, Request(run, LossWeights(balance=1), counts, False), measures).backward()

    weights = {key: value.detach().double().requires_grad_() for key, value in model.named_parameters()}
    documents = [Reference(CONFIG, weights) for _ in LENGTHS]
    for reference, document in zip(documents, np.split(tokens, np.cumsum(LENGTHS)[:-1]), strict=True):
        reference(document, True)
    expected = 0
    for layer in CONFIG.expert_layers:
        for sample in (documents[:2], documents[2:]):
            logits = torch.cat([document.routing[layer][0] for document in sample]).log()
            expected += load_balancing_loss_func((logits,), 6, 2) / 2 * len(logits) / len(tokens) / 2
        assert measures[f"experts/{layer}"].tolist() == sum(x.routing[layer][1].sum(0) for x in documents).tolist()
    assert_close(measures["balance_loss"], expected.double())
    expected.backward()
    for name, parameter in model.named_parameters():
        if parameter.grad is not None or ".gate." in name:
            assert_close(parameter.grad, weights[name].grad)


def test_the_lower_expert_wins_a_tie():
    probabilities = torch.tensor([1.0, 3, 2, 3]).repeat(5, 16)
    assert arithmetic.top_experts(probabilities, 3).tolist() == [[1, 3, 5]] * 5


def test_routing_is_fp32_in_a_bf16_model():
    gate = router.Router(2, MoeConfig(experts=2, intermediate_size=1))
    gate.weight.data = torch.tensor([[256, 0], [256, 1]], dtype=torch.bfloat16)  # 257 is not a bf16
    assert_close(gate(torch.ones(1, 2, dtype=torch.bfloat16)), torch.tensor([[0.0, 1.0]]).double().softmax(1))


def test_recompute_keeps_each_forwards_own_experts(monkeypatch):
    calls, real = [], arithmetic.top_experts
    monkeypatch.setattr(arithmetic, "top_experts", lambda *arguments: calls.append(1) or real(*arguments))
    gradients = []
    for recompute in (False, True):
        model = random_model(CONFIG)
        for result, *_ in [run_pack(model, random_tokens(seed), recompute=recompute) for seed in (0, 1)]:
            result.weighted.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert len(calls) == 2 * 2 * len(CONFIG.expert_layers)
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_expert_without_rows_gets_a_gradient_of_zero(dtype):
    model = random_model(replace(CONFIG, layers="dense")).to(dtype)
    block = model.model.layers[0].mlp
    block.gate.weight.data.zero_()
    run_pack(model, random_tokens())[0].weighted.backward()
    for parameter in block.experts.parameters():
        assert parameter.grad.flatten(1).any(1).tolist() == [True, True, False, False, False, False]


def test_backward_keeps_the_experts_themselves_and_no_view_that_zero_3_could_not_release():
    model, saved = random_model(CONFIG), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        run_pack(model, random_tokens())
    for parameter in model.model.layers[0].mlp.experts.parameters():
        assert [x is parameter for x in saved if x.data_ptr() == parameter.data_ptr()] == [True]


@torch.no_grad()
def test_autocast_and_fp64_change_no_route():
    model, ids = random_model(CONFIG), torch.from_numpy(random_tokens())[None]
    expected = read_batch(model.model, ids)[0]
    with torch.autocast("cpu"):
        assert read_batch(model.model, ids)[0].equal(expected)
    assert_close(expected, read_batch(model.double().model, ids)[0])
