from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sksa_train.families.frequencies import scaled_frequencies
from sksa_train.families.recurrence import gated_delta_rule
from sksa_train.model.attention import indexer_loss
from sksa_train.model.config import (
    DeltaNetConfig,
    DsaConfig,
    MlaConfig,
    ModelConfig,
    MoeConfig,
    RopeConfig,
    SksaConfig,
    SummaryConfig,
)
from sksa_train.model.context import ForwardContext, RowSample
from sksa_train.model.decoder import CausalLM
from sksa_train.model.layers.factory import Factory
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.model.roles import named_tensors, tensors_with_roles
from sksa_train.model.sequence import view
from sksa_train.model.sequence.view import View
from sksa_train.ops.lm_loss import IGNORE
from tests.model.reference import Reference
from tests.ops.cases import assert_close

INDEXER = {"heads": 8, "head_dim": 8, "query_rank": 6, "rope_dim": 4}
SKSA = SksaConfig(budget=16, local_window=9, **INDEXER)
BASE = ModelConfig(
    vocab_size=50,
    hidden_size=20,
    intermediate_size=24,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=6,
    max_position_embeddings=256,
    rope=RopeConfig(theta=100),
    layers=("ksa", "sksa", "cksa"),
    summary=SummaryConfig(window_chunks=1, group_size=3),
    sksa=SKSA,
    dsa=DsaConfig(budget=9, **INDEXER),
)
WHOLE_CHUNKS = replace(SKSA, block_size=8, budget=24, local_window=3, include_summary=True)
FROM_BACKBONE = replace(WHOLE_CHUNKS, qk_source="backbone", v_source="backbone")
LONGROPE = RopeConfig(
    theta=100,
    type="longrope",
    original_max_position_embeddings=43,
    attention_factor=1.2,
    short_factor=(1.0, 1.5),
    long_factor=(2.0, 7.0),
    partial_rotary_factor=0.7,
)
SINKS = "sink logits, and experts with biases and a clamped gate"
WINDOWED = "sliding windows, and Gemma's norms and scales"
MLA = replace(
    BASE,
    layers="dsa",
    indexer_layers=(1, 0, 1),
    num_key_value_heads=4,
    head_dim=10,
    qk_norm=False,
    mla=MlaConfig(kv_rank=18, query_rank=12, rope_dim=4, value_dim=6),
    moe=MoeConfig(
        experts=9,
        top_k=3,
        intermediate_size=8,
        layers=(0, 1, 1),
        scoring="sigmoid",
        groups=3,
        top_groups=2,
        routed_scale=2.5,
        shared_intermediate_size=16,
    ),
)
CONFIGS = {
    "MLA": MLA,
    "recurrent layers and gates": replace(
        BASE,
        layers="dsa",
        recurrent_layers=(1, 0, 1),
        attention_gate=True,
        rms_norm_eps=1e-3,  # At the start of a document, the recurrence may give its norm almost nothing.
        deltanet=DeltaNetConfig(key_heads=2, value_heads=4, key_dim=48, value_dim=10),
        moe=MoeConfig(experts=4, intermediate_size=8, shared_intermediate_size=6, shared_gate=True),
    ),
    SINKS: replace(
        BASE,
        layers=("dsa", "sksa", "cksa"),
        sink_logits=True,
        moe=MoeConfig(experts=4, intermediate_size=8, bias=True, swiglu_limit=1.0),
    ),
    "MLA without a query latent": replace(
        MLA,
        layers=("dense", "dsa", "dense"),
        indexer_layers=1,
        attention_bias=True,
        mla=MlaConfig(kv_rank=40, rope_dim=6, value_dim=12, rope_interleaved=False),
        dsa=replace(BASE.dsa, local_window=4, sink_tokens=2),
        moe=MoeConfig(),
    ),
    "published": BASE,
    "own summary projections": replace(BASE, summary=replace(BASE.summary, mix_coeff=0.3), attention_bias=True),
    "scalar pooling, block 2": replace(
        BASE,
        summary=SummaryConfig(window_chunks=(2, 0, 0), group_size=2, pooling="scalar", mass_correction=False),
        sksa=replace(SKSA, block_size=2, v_source="backbone", teacher_pooling="sum", sink_tokens=0),
    ),
    "mean pooling, summary included": replace(BASE, summary=replace(BASE.summary, pooling="mean"), sksa=WHOLE_CHUNKS),
    "backbone keys": replace(BASE, sksa=FROM_BACKBONE, tie_word_embeddings=True),
    "input summary": replace(BASE, sksa=replace(FROM_BACKBONE, key_source="input_summary", rope_dim=0)),
    "dsa": replace(BASE, layers=("dsa", "dense", "dsa"), qk_norm=False, mlp_bias=True),
    "dsa beside summaries": replace(
        BASE,
        layers=("full", "dsa", "ksa"),
        dsa=replace(BASE.dsa, rope_interleaved=True, local_window=4, sink_tokens=2),
    ),
    "shared routes": replace(
        BASE,
        num_hidden_layers=6,
        layers=("dsa", "sksa", "dsa", "sksa", "ksa", "dsa"),
        indexer_layers=(1, 1, 0, 0, 0, 0),
    ),
    "experts": replace(BASE, moe=MoeConfig(experts=6, intermediate_size=12, layers=(1, 1, 0))),
    "experts of an odd width, not renormalised": replace(
        BASE, layers=("dsa", "dense", "dsa"), moe=MoeConfig(experts=5, top_k=3, intermediate_size=7, renormalize=False)
    ),
    WINDOWED: replace(
        BASE,
        num_hidden_layers=4,
        layers=("sliding", "sksa", "cksa", "sliding"),
        sliding_window=(11, 0, 0, 9),
        sliding_rope=RopeConfig(theta=30),
        softmax_scale=0.2,
        hidden_act="gelu_pytorch_tanh",
        **dict.fromkeys(("zero_centered_norms", "output_norms", "scale_embeddings"), True),
    ),
    "LongRoPE on part of a head, and layers without RoPE": replace(
        BASE,
        num_hidden_layers=5,
        layers=("dsa", "sksa", "cksa", "sksa", "dsa"),
        rope_layers=(1, 1, 1, 0, 0),
        attention_bias=True,
        attention_output_bias=False,
        rope=LONGROPE,
    ),
}
ON_THE_KERNELS = ("published", "dsa beside summaries", "shared routes", WINDOWED, "MLA", SINKS)
LENGTHS = [85, 1, 8, 43]


class FirstOfTwo(Factory):
    """Splits the KL's rows as a tensor-parallel rank does, and nothing else."""

    tp = type("OneOfTwo", (TensorParallel,), {"size": 2})()


def random_model(config, device="cpu", factory=None):
    torch.manual_seed(0)
    model = CausalLM(config, factory or Factory(scaled_frequencies, gated_delta_rule))
    for _, parameter, role in tensors_with_roles(model):
        parameter.data.normal_({"ones": 1, "log_rates": -3}.get(role.start, 0), 0.25)
    return model.to(device)


def random_tokens(seed=0):
    return np.random.default_rng(seed).integers(0, 50, sum(LENGTHS))


def run_pack(model, tokens, lengths=LENGTHS, **options):
    """Summed cross-entropy against the tokens reversed, KL per layer, and the layers' states."""
    rows = View(lengths, model.config.chunk_size, model.lm_head.weight.device)
    states = model.model.new_states()
    hidden, losses = model.model(rows.pick(tokens, 0), ForwardContext(rows, kl=True, **options), states)
    result = model.lm_head(hidden, rows.pick(tokens[::-1], IGNORE))
    kl = {layer: sums["kl"] for layer, sums in enumerate(losses) if sums}
    return result, kl, [x.routes[rows.is_real] if x.routes is not None else None for x in states]


@pytest.mark.parametrize("sparse", [True, False], ids=["sparse", "warm-up"])
@pytest.mark.parametrize("name", CONFIGS)
def test_losses_routes_and_every_gradient_match_the_reference(name, sparse, backend, device):
    if backend == "triton" and device.type == "cpu" and name not in ON_THE_KERNELS:
        pytest.skip("these variants reach the kernels no differently")
    model, tokens = random_model(CONFIGS[name], device), random_tokens()
    result, kl, routes = run_pack(model, tokens, sparse=sparse, backend=backend, recompute=sparse)
    (result.weighted + sum(kl.values())).backward()

    weights = {key: value.detach().cpu().double().requires_grad_() for key, value in named_tensors(model)}
    documents = [Reference(model.config, weights)(x, sparse) for x in np.split(tokens, np.cumsum(LENGTHS)[:-1])]
    logits = torch.cat([document[0] for document in documents])
    expected = F.cross_entropy(logits, torch.tensor(tokens[::-1].copy()), reduction="sum")
    assert_close(result.weighted, expected)
    for layer, value in kl.items():
        expected_kl = sum(document[2][layer].sum() for document in documents)
        assert_close(value, expected_kl)
        assert not sparse or routes[layer].tolist() == [row for document in documents for row in document[1][layer]]
        expected = expected + expected_kl
    expected.backward()
    for key, parameter in model.named_parameters():
        # Nothing reads the last layer's summaries, so their queries alone have no gradient.
        assert weights[key].grad.abs().max() > 1e-4 or "2.self_attn.q_proj_summary" in key
        assert_close(parameter.grad, weights[key].grad)


def sampled_rows(lengths, sample):
    """As places among the documents' tokens."""
    rows = View(lengths, 8, torch.device("cpu"))
    return rows.token_index[indexer_loss.kl_rows(ForwardContext(rows, kl_sample=sample)).on_host]


@pytest.mark.parametrize("sparse", [True, False], ids=["sparse", "warm-up"])
@pytest.mark.parametrize("name", ["published", "dsa beside summaries", "MLA without a query latent", SINKS])
def test_a_sampled_kl_is_that_of_its_rows_times_the_stride(name, sparse, backend, device):
    model, tokens, sample = random_model(CONFIGS[name], device), random_tokens(), RowSample(5, (3, 7))
    _, kl, _ = run_pack(model, tokens, sparse=sparse, backend=backend, recompute=True, kl_sample=sample, diagnose=True)
    kl[1].backward()

    weights = {key: value.detach().cpu().double().requires_grad_() for key, value in named_tensors(model)}
    by_row = [Reference(model.config, weights)(x, sparse)[2][1] for x in np.split(tokens, np.cumsum(LENGTHS)[:-1])]
    expected = 5 * torch.cat(by_row)[sampled_rows(LENGTHS, sample)].sum()
    assert_close(kl[1], expected)
    expected.backward()
    for key, parameter in model.named_parameters():
        if "layers.1." in key and "indexer." in key:
            assert_close(parameter.grad, weights[key].grad)


def test_every_row_is_sampled_equally_often_wherever_its_document_lies():
    draws = [sampled_rows(LENGTHS, RowSample(4, (0, step))) for step in range(2000)]
    assert np.abs(np.bincount(np.concatenate(draws), minlength=sum(LENGTHS)) / 2000 - 1 / 4).max() < 0.05
    alone = sampled_rows(LENGTHS[-1:], RowSample(4, (0, 0))) + sum(LENGTHS[:-1])
    assert alone.tolist() == [row for row in draws[0] if row >= sum(LENGTHS[:-1])]


@pytest.mark.parametrize("name", ["published", "backbone keys", "dsa", "MLA"])
def test_kl_reaches_only_the_indexers_and_the_lm_loss_all_else(name):
    model = random_model(CONFIGS[name])
    names, parameters = zip(*model.named_parameters(), strict=True)
    result, kl, _ = run_pack(model, random_tokens())
    for loss, for_indexers in ((result.weighted, False), (sum(kl.values()), True)):
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True, retain_graph=True)
        assert [g is not None for g in gradients] == [("indexer." in name) == for_indexers for name in names]


def test_editing_one_document_changes_no_other():
    model, tokens = random_model(BASE), random_tokens()
    edited = np.r_[tokens[:85][::-1], tokens[85:]]
    rows = View(LENGTHS, 8, torch.device("cpu"))
    others = rows.token_index >= 85
    outputs = []
    for pack in (tokens, edited):
        states = model.model.new_states()
        outputs.append((model.model(rows.pick(pack, 0), ForwardContext(rows), states)[0], states[1].routes))
    assert not torch.allclose(outputs[0][0][~others], outputs[1][0][~others])
    for before, after in zip(*outputs, strict=True):
        torch.testing.assert_close(before[others], after[others])


def test_recompute_selects_and_computes_the_kl_once_per_forward(monkeypatch):
    """Also when two forwards come before their backwards."""
    calls = []
    for module, name in ((view, "select_routes"), (indexer_loss, "indexer_kl")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real, name=name: calls.append(name) or real(*args))
    gradients = []
    for recompute in (False, True):
        model = random_model(BASE)
        passes = [run_pack(model, random_tokens(seed), recompute=recompute) for seed in (0, 1)]
        for result, kl, _ in passes:
            (result.weighted + kl[1]).backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert calls == ["select_routes", "indexer_kl"] * 4
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("factory", [None, FirstOfTwo()], ids=["whole", "split rows"])
def test_warm_up_runs_attention_once_and_no_backbone_backward(factory, monkeypatch):
    model, calls, real = random_model(replace(BASE, layers=("ksa", "sksa", "ksa")), factory=factory), [], view.attend
    monkeypatch.setattr(view, "attend", lambda *args, **options: calls.append(real(*args, **options)) or calls[-1])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("indexer." in name)
    _, kl, _ = run_pack(model, random_tokens(), sparse=False, recompute=True)
    kl[1].backward()
    assert [attended.out.requires_grad for attended in calls] == [False] * 3


def test_a_sampled_warm_up_of_one_document_attends_on_the_vendors_kernel(monkeypatch):
    model = random_model(CONFIGS["dsa"])
    monkeypatch.setattr(view, "attend", None)
    assert run_pack(model, random_tokens(), [sum(LENGTHS)], sparse=False, kl_sample=RowSample(4))[1][0] > 0


def test_documents_within_the_budget_select_nothing(monkeypatch):
    model = random_model(replace(CONFIGS["dsa"], dsa=replace(BASE.dsa, budget=max(LENGTHS))))
    monkeypatch.setattr(view, "select_routes", None)
    (result, kl, routes), (dense_result, dense_kl, _) = (run_pack(model, random_tokens(), sparse=x) for x in (1, 0))
    assert torch.equal(result.weighted, dense_result.weighted) and kl == dense_kl
    assert (routes[0] >= 0).sum(1).tolist() == [t + 1 for length in LENGTHS for t in range(length)]


def test_a_budget_that_covers_the_document_is_dense_attention():
    model = random_model(
        replace(BASE, layers=("dsa", "sksa", "full"), dsa=replace(BASE.dsa, budget=40), sksa=replace(SKSA, budget=32))
    )
    input_ids = torch.from_numpy(random_tokens()[:120]).view(2, 60)
    sparse, dense = (model(input_ids, sparse=flag).logits for flag in (True, False))
    torch.testing.assert_close(sparse[:, :40], dense[:, :40])
    assert not torch.allclose(sparse[:, 40:], dense[:, 40:], atol=1e-3)
