"""Layers that reuse an earlier layer's routes. test_decoder, test_cache and test_layouts hold their results."""

import json
import weakref
from collections import Counter

import pytest
import torch
import transformers

import sksa_train
from sksa_train.errors import UserError
from sksa_train.families.registry import read_config
from sksa_train.hf.export.config import write_config
from sksa_train.hf.export.runtimes import KSA, loadable_by
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.remote_code.modeling_sksa import SksaForCausalLM
from sksa_train.model.cache import Cache
from sksa_train.model.context import RowSample
from sksa_train.model.sections import ConfigError
from sksa_train.model.sequence import view
from sksa_train.ops.attention.twin import TorchAttention
from tests.hf.models import ModelSource, config_with, random_ids, random_model
from tests.model import test_decoder

SHARED = {"layers": "dsa", "indexer_layers": [1, 0, 0, 1, 0]}


def test_each_indexer_selects_and_plans_once_and_nothing_of_that_waits_for_backward(monkeypatch):
    calls, plans, select, plan = Counter(), [], view.select_routes, TorchAttention.__init__
    monkeypatch.setattr(view, "select_routes", lambda *x: calls.update(["select"]) or select(*x))
    monkeypatch.setattr(TorchAttention, "__init__", lambda self, *x: plans.append(weakref.ref(self)) or plan(self, *x))
    model = random_model(**SHARED).requires_grad_()
    result, kl, routes = test_decoder.run_pack(model, test_decoder.random_tokens(), recompute=True)
    assert (calls["select"], len(plans)) == (2, 2) and not any(x() for x in plans)
    assert [x.equal(routes[0]) for x in routes] == [True] * 3 + [False] * 2
    (result.weighted + sum(kl.values())).backward()
    assert calls["select"] == 2 and list(kl) == list(range(5))


@pytest.mark.parametrize("sparse", [True, False], ids=["sparse", "warm-up"])
def test_every_layer_measures_the_routes_against_its_own_attention(sparse):
    model, rows = random_model(**SHARED), test_decoder.View([90], 1, torch.device("cpu"))
    states, options = model.model.new_states(), {"kl": True, "kl_sample": RowSample(4), "diagnose": True}
    model.model(random_ids(90), test_decoder.ForwardContext(rows, sparse=sparse, **options), states)
    assert len({tuple(x.route_quality.tolist()) for x in states}) == 5
    assert [x.ties is not None for x in states] == [True, False, False, True, False]


def test_they_have_no_indexer_and_no_index_keys():
    model, cache = random_model(**SHARED), Cache()
    assert {name.split(".")[2] for name, _ in model.named_parameters() if "indexer" in name} == {"0", "3"}
    model(random_ids(1, 30), cache=cache)
    held = Counter(layer for store in cache.stores.values() for layer, _ in store.arrays)
    assert held == {0: 2, 1: 1, 2: 1, 3: 2, 4: 1}


def test_the_first_layer_of_a_kind_needs_an_indexer():
    with pytest.raises(ConfigError, match="indexer_layers is 0 in layer 3, the first dsa layer"):
        config_with(indexer_layers=[0, 1, 0, 0, 0])


@pytest.mark.parametrize("layers", ["dsa", "sksa"])
def test_an_export_keeps_the_sharing(layers, tmp_path):
    model, ids = random_model(**SHARED | {"layers": layers, "num_key_value_heads": 4}), random_ids(1, 70)
    export_model(ModelSource(model), tmp_path)
    file = json.loads((tmp_path / "config.json").read_text())
    assert (file["index_topk_pattern"], file["sksa_format_version"]) == ("FSSFS", 3)
    assert file["indexer_types"] == ["full", "shared", "shared", "full", "shared"]
    wrapped = SksaForCausalLM.from_pretrained(tmp_path)
    for loaded in (sksa_train.load_model(tmp_path), wrapped):
        torch.testing.assert_close(loaded(ids).logits, model(ids).logits, rtol=0, atol=2e-4)
    assert layers == "dsa" or "shared routes" in loadable_by(model.config)[KSA]


@pytest.mark.parametrize(
    "keys",
    [
        {"indexer_types": ["full", "full", "shared", "full", "shared"], "index_topk_pattern": "FSSSS"},
        {"index_topk_pattern": "FSFSS", "index_topk_freq": 4},
        {"index_topk_freq": 2},
        {"index_topk_freq": 3, "index_skip_topk_offset": 1},
    ],
)
def test_each_spelling_means_what_it_does_in_transformers(keys):
    config = read_config(write_config(config_with(layers="dsa")) | keys)
    theirs = transformers.GlmMoeDsaConfig(num_hidden_layers=5, **keys).indexer_types
    assert list(config.indexers) == [index for index, kind in enumerate(theirs) if kind == "full"]


@pytest.mark.parametrize("keys", [{"index_topk_pattern": "FS"}, {"indexer_types": ["full", "own"] * 2 + ["full"]}])
def test_a_spelling_that_does_not_fit_is_refused(keys):
    with pytest.raises(UserError, match="for each of the 5 layers"):
        read_config(write_config(config_with(layers="dsa")) | keys)
