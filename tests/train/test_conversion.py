"""The losses and starting weights of a conversion, against plain PyTorch and transformers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import sksa_train
from sksa_train.data.corpus import write_corpus
from sksa_train.errors import UserError
from sksa_train.hf.sources import open_source
from sksa_train.model.attention import indexer_loss
from sksa_train.model.attention.indexers import IndexerInputs
from sksa_train.model.attention.rope import Rotary
from sksa_train.model.config import DsaConfig, SksaConfig, SummaryConfig
from sksa_train.model.context import ForwardContext
from sksa_train.model.decoder import CausalLM
from sksa_train.model.sequence.view import ALL_ROWS, View
from sksa_train.model.tensors import tensor_specs
from sksa_train.ops.lm_loss import IGNORE
from sksa_train.recipe.loading import load_recipe
from sksa_train.recipe.schema import LossWeights
from sksa_train.train.batches import Batches, Counts, Pack
from sksa_train.train.logging.metrics import read_metrics
from sksa_train.train.losses.objective import Objective, Request
from sksa_train.train.planning.job import plan_job
from sksa_train.train.startup.new_weights import starting_value
from tests.hf.test_import import save
from tests.model.reference import Reference
from tests.train.jobs import train_here

CPU, TOKENS = torch.device("cpu"), np.random.default_rng(0).integers(0, 61, 83)
INDEXER = {"budget": 16, "local_window": 8, "sink_tokens": 4, "heads": 2, "head_dim": 20, "query_rank": 40}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    save(folder)
    return folder


def converted(dense, **changes):
    source, old = open_source(dense), sksa_train.load_model(dense).state_dict()
    model = CausalLM(replace(source.config, **changes))
    for name, spec in tensor_specs(model.config).items():
        parameter = model.get_parameter(name)
        parameter.data = old[name] if name in old else starting_value(name, spec, model.config, 0, source)
        if "meta_pool" in name:
            parameter.data.normal_(generator=torch.Generator().manual_seed(0))
    return model


def measured(model, weights, **options):
    pack, measures = Pack(np.array([len(TOKENS)]), TOKENS, np.append(TOKENS[1:], IGNORE)), {}
    run = ForwardContext(View(pack.lengths, model.config.chunk_size, CPU), **options)
    loss = Objective(model)(pack, Request(run, weights, Counts(len(TOKENS), len(TOKENS) - 1, {}), False), measures)
    return loss.item(), {name: value.item() for name, value in measures.items()}


class Recording(Reference):
    """Keeps the text rows of what goes into each layer's `o_proj`, and of what comes out."""

    def __init__(self, model):
        super().__init__(model.config, {name: x.detach().double() for name, x in model.named_parameters()})
        self.before, self.after = [], []
        self.logits = self(TOKENS, False)[0]

    def linear(self, name, x):
        out = super().linear(name, x)
        if name.endswith("o_proj"):
            self.before.append(x[self.text])
            self.after.append(out[self.text])
        return out


def capped_mse(a, b):
    squares = (a - b) ** 2
    assert (squares > 0.1).any() and ((squares < 0.1) & (squares > 1e-4)).any()
    return squares.clamp(max=0.1).mean().item()


@torch.no_grad()
def test_distillation_compares_with_transformers_on_the_same_weights(dense):
    model = converted(dense, layers=("ksa", "full"), summary=SummaryConfig(window_chunks=1, mix_coeff=1))
    teacher, outputs = transformers.AutoModelForCausalLM.from_pretrained(dense), []
    for layer in teacher.model.layers:
        layer.self_attn.o_proj.register_forward_hook(lambda _, __, out: outputs.append(out[0]))
    tokens, student = torch.tensor(TOKENS), Recording(model)
    p, q = teacher(tokens[None]).logits[0, :-1].log_softmax(1), student.logits[:-1].log_softmax(1)
    lm, kl = F.nll_loss(q, tokens[1:]).item(), (p.exp() * (p - q)).sum(1).mean().item()
    attention = np.mean([capped_mse(a, b) for a, b in zip(student.after, outputs, strict=True)])
    loss, parts = measured(model, LossWeights(lm=1, distill_logits=5, distill_attention=3))
    assert parts == pytest.approx({"lm_loss": lm, "distill_logits_loss": kl, "distill_attention_loss": attention}, 1e-4)
    assert loss == pytest.approx(lm + 5 * kl + 3 * attention, 1e-4)


@torch.no_grad()
def test_the_compress_loss_compares_with_ksa_before_the_output_projection(dense):
    summary = SummaryConfig(window_chunks=1, group_size=2)
    models = [converted(dense, layers=("ksa", last), summary=summary) for last in ("cksa", "ksa")]
    expected = capped_mse(*(Recording(model).before[1] for model in models))
    loss, parts = measured(models[0], LossWeights(compress=5))
    assert (loss, parts["compress_loss"]) == pytest.approx((5 * expected, expected), 1e-4)


@pytest.mark.parametrize("sparse", [False, True], ids=["warm-up", "sparse"])
@pytest.mark.parametrize("kind", ["sksa", "dsa"])
def test_the_kl_can_leave_out_the_sinks(kind, sparse, dense, backend, device, monkeypatch):
    monkeypatch.setattr(indexer_loss, "_reviving", lambda d_query, *_: d_query)  # which has tests of its own
    own = (SksaConfig if kind == "sksa" else DsaConfig)(**INDEXER, rope_dim=4, kl_on_sinks=False)
    model, seen = converted(dense, layers=(kind, "dense"), **{kind: own}).to(device), {}
    layer = model.model.layers[0].self_attn
    module = layer.sksa_indexer if kind == "sksa" else layer.indexer
    module.register_forward_hook(lambda _, __, out: seen.update(indexer=out))
    view, states = View([16, 64], model.config.chunk_size, device), model.model.new_states()
    kl = model.model(view.pick(TOKENS, 0), ForwardContext(view, backend, sparse, kl=True), states)[1][0]["kl"]

    theirs, expected = transformers.AutoModelForCausalLM.from_pretrained(dense, attn_implementation="eager"), 0
    (query, key, weight), size = seen["indexer"], own.block_size
    for start, stop in ((0, 16), (16, 80)):
        heads = theirs(torch.tensor(TOKENS[None, start:stop]), output_attentions=True).attentions[0][0].detach()
        for t in range(stop - start):
            n_blocks, row = max(0, t - 7) // size, start + t
            blocks = [b for b in (states[0].routes[row].tolist() if sparse else range(n_blocks)) if b >= 0]
            visible = [s for s in range(t + 1) if s // size in blocks or s >= n_blocks * size]
            mean = (heads[:, t] / heads[:, t, visible].sum(1, keepdim=True)).mean(0)
            if blocks := [b for b in blocks if b * size >= 4]:
                p = mean.view(-1, size).amax(1)[blocks].to(device)
                scores = weight[row] @ (query[row] @ key[start // size :][blocks].T).relu()
                expected += F.kl_div(scores.log_softmax(0), p / p.sum(), reduction="sum")
    torch.testing.assert_close(kl, expected, rtol=1e-4, atol=0)
    gradients = [torch.autograd.grad(loss, (query, key, weight), retain_graph=True) for loss in (kl, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["sksa", "dsa"])
def test_an_indexer_that_starts_from_the_backbone_scores_content_as_its_layer_does(kind, dense):
    correlations = {}
    for start in ("random", "backbone"):
        own = (SksaConfig if kind == "sksa" else DsaConfig)(**INDEXER, rope_dim=4, start=start)
        layer = converted(dense, layers=kind, **{kind: own}).model.layers[1].self_attn
        x, module = (
            torch.randn(90, 32, generator=torch.Generator().manual_seed(0)),
            layer.get_submodule("sksa_indexer" if kind == "sksa" else "indexer"),
        )
        inputs = IndexerInputs(x[:80], x[80:], x, x, x, lambda *text: [y.unflatten(0, (-1, 8)) for y in text], None)
        query, key, weight = module(inputs, Rotary(View([80], 8, CPU), layer.spec.rope, 16), ALL_ROWS)
        assert weight.any() != ((kind, start) == ("sksa", "backbone"))
        slow = [4, 5, 6, 7, 12, 13, 14, 15]
        q = (layer.q_proj(x[:80]).view(80, 2, 2, 16) * layer.q_norm.weight).sum(2)[..., slow]
        k = (layer.k_proj(x[:80]).view(-1, own.block_size, 2, 16) * layer.k_norm.weight).mean(1)[..., slow]
        pair = [(query @ key.T).flatten(), -torch.einsum("thd,shd->ths", q, k).flatten()]
        correlations[start] = torch.stack(pair).corrcoef()[0, 1]
    assert abs(correlations["random"]) < 0.2 < 0.8 < correlations["backbone"]


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("demo", "model.layers=sksa", "needs a trained one"),
        ("smollm2_135m_sksa", "model.sksa.v_source=backbone", "needs v_source: independent"),
        ("smollm2_135m_dsa", "model.dsa.rope_dim=104", "rope_dim of at least 4"),
    ],
)
def test_a_start_from_the_backbone_that_cannot_work_is_refused(recipe, override, message, dense):
    starts = [f"model.{kind}.start=backbone" for kind in ("sksa", "dsa")]
    with pytest.raises(UserError, match=message):
        plan_job(load_recipe(recipe, [*starts, override, f"init={'null' if recipe == 'demo' else dense}"]))


def test_a_stage_extends_the_length_and_trains_with_its_own_rope(dense, tmp_path):
    """At so low a rate the weights stay, so each stage's loss is transformers' under that stage's RoPE."""
    tokens = np.random.default_rng(0).integers(0, 61, 2**20)
    write_corpus(tmp_path / "text", [tokens], 61)
    rope = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
    still = {"steps": 1, "lr": 1e-12}
    stages = [{"name": "short"} | still, {"name": "long", "seq_len": 512, "model": {"rope": rope}} | still]
    changes = [f"init={dense}", f"data={{train: {tmp_path}/text}}", f"output_dir={tmp_path}/run", "wandb.mode=disabled"]
    train_here("smollm2_135m_dsa", *changes, "seq_len=128", "dtype=float32", "model={}", f"stages={json.dumps(stages)}")
    before, after = map(transformers.AutoModelForCausalLM.from_pretrained, (dense, tmp_path / "run" / "export"))
    assert (after.config.max_position_embeddings, after.config.rope_parameters["rope_type"]) == (512, "yarn")
    job = plan_job(load_recipe(str(tmp_path / "run/recipe.resolved.yaml")))
    for line, model, stage in zip(read_metrics(tmp_path / "run"), (before, after), job.stages, strict=True):
        [(_, batch)] = Batches(job, 0, 1).from_step(stage, stage.first_step)
        [pack] = batch.packs
        expected = F.cross_entropy(model(torch.tensor(pack.tokens[None])).logits[0], torch.tensor(pack.labels))
        assert line["lm_loss"] == pytest.approx(expected.item(), 1e-5)
