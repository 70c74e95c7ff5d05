"""Mixtral and Qwen3-MoE, in and out. transformers writes the checkpoints and reads the exports."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import sksa_train
from sksa_train.checkpoint.pieces import flat_pieces
from sksa_train.errors import UserError
from sksa_train.families import registry
from sksa_train.families.naming import Naming
from sksa_train.families.qwen3_moe import Qwen3Moe
from sksa_train.hf import sources
from sksa_train.hf.export import stock_by_layer, writer
from sksa_train.hf.export.config import write_config
from sksa_train.hf.export.runtimes import STOCK, loadable_by
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.files import weights
from sksa_train.hf.remote_code.modeling_sksa import SksaForCausalLM
from sksa_train.hf.sources import open_source
from tests.hf.models import ModelSource, random_ids, random_model
from tests.hf.remote_code.test_wrapper import GREEDY, greedy
from tests.hf.test_import import TOKENS, assert_same_logits, edit_config, edit_weights, save

# More than ten experts, because "10" sorts before "2".
FAMILIES = {
    "Mixtral": {"num_local_experts": 12, "num_experts_per_tok": 2},
    "Qwen3Moe": {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 8},
}
MIXED = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]}
MOE = {"experts": 4, "top_k": 2, "intermediate_size": 12, "renormalize": True}
DENSE_ATTENTION = {"layers": "dense", "num_hidden_layers": 2}


def save_moe(folder, family, **options):
    return save(folder, family, **FAMILIES[family] | options)


def with_experts(moe=None, **changes):
    return random_model(**changes, moe=MOE | (moe or {}))


def tensors_in(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Mixtral", {"shard": "40KB"}),
        ("Mixtral", {"stacked": True, "tie_word_embeddings": True, "sliding_window": 256, "rope": "yarn"}),
        ("Qwen3Moe", {"shard": "40KB", "norm_topk_prob": True, "attention_bias": True}),
        ("Qwen3Moe", MIXED),
        ("Qwen3Moe", {"stacked": True, "mlp_only_layers": [0], "norm_topk_prob": True}),
    ],
)
def test_a_checkpoint_gives_transformers_logits_and_exports_as_published(family, options, tmp_path):
    theirs = save_moe(tmp_path / "in", family, **options)
    assert any(name.endswith("gate_up_proj") for name in tensors_in(tmp_path / "in")) == ("stacked" in options)
    assert_same_logits(tmp_path / "in")
    export_model(open_source(tmp_path / "in"), tmp_path / "out")
    theirs.save_pretrained(tmp_path / "published")
    torch.testing.assert_close(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "published"), rtol=0, atol=0)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=False)
    assert type(again) is type(theirs) and again.config.architectures == [type(theirs).__name__]
    torch.testing.assert_close(again(TOKENS).logits, theirs(TOKENS).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_keys_that_are_left_out_mean_what_they_do_to_transformers(family):
    theirs = getattr(transformers, f"{family}Config")()
    ours = registry.read_config({"model_type": theirs.model_type})
    assert ours == registry.read_config(theirs.to_dict())
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    assert sum(torch.Size(shape).numel() for shape in sources.stored_shapes(ours).values()) == model.num_parameters()


def test_options_of_another_family_are_ignored_as_transformers_does(tmp_path):
    save_moe(tmp_path / "mixtral", "Mixtral")
    edit_config(tmp_path / "mixtral", norm_topk_prob=False, mlp_only_layers=[0], moe_intermediate_size=8)
    edit_config(tmp_path / "mixtral", router_jitter_noise=0.01)  # which acts only in training
    save(tmp_path / "qwen3")
    edit_config(tmp_path / "qwen3", num_experts=4)
    for folder in tmp_path.iterdir():
        assert_same_logits(folder)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("Mixtral", {"num_local_experts": 10**12}, "num_local_experts"),
        ("Mixtral", {"num_local_experts": 13}, r"block_sparse_moe.experts.12.w1.weight is absent in the weights"),
        ("Qwen3Moe", {"num_experts_per_tok": 13}, "num_experts_per_tok is 13"),
        ("Qwen3Moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("Qwen3Moe", {"norm_topk_prob": "false"}, "norm_topk_prob"),
        ("Qwen3Moe", {"mlp_only_layers": [0]}, r"layers.0.mlp.down_proj.weight is absent in the weights"),
        ("Qwen3Moe", {"model_type": "qwen2_moe"}, "model_type 'qwen2_moe'"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(family, changes, message, tmp_path):
    save_moe(tmp_path, family, num_hidden_layers=1)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        sksa_train.load_model(tmp_path)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_ranks_share_is_read_with_each_file_opened_once(stacked, tmp_path, monkeypatch):
    """The share is ZeRO's, of the second expert-parallel rank's second tensor-parallel slice."""
    experts = save_moe(tmp_path, "Mixtral", stacked=stacked, shard="40KB").model.layers[1].mlp.experts
    source, opened, safe_open = open_source(tmp_path), [], weights.safe_open
    assert source.naming.joined == stacked
    monkeypatch.setattr(weights, "safe_open", lambda path, kind: opened.append(path) or safe_open(path, kind))
    for name, whole in (("gate_up_proj", experts.gate_up_proj.unflatten(1, (2, 24))), ("down_proj", experts.down_proj)):
        shard, flat = whole[6:, :, 12:], torch.full((1500,), torch.nan)
        offset = (6, 0, 12, 0)[: whole.dim()]
        source.fill(flat_pieces(f"model.layers.1.mlp.experts.{name}", whole.shape, shard.shape, offset, 401, flat))
        assert flat.equal(shard.flatten()[401:1901]) and 0 < len(opened) == len(set(opened))
        opened.clear()


@pytest.mark.parametrize(
    ("changes", "moe", "model_type"),
    [
        ({"qk_norm": False}, {}, "mixtral"),
        ({"qk_norm": False}, {"renormalize": False}, "sksa"),
        ({"qk_norm": False}, {"layers": [0, 1]}, "sksa"),
        ({"qk_norm": False, "attention_bias": True}, {}, "sksa"),
        ({}, {"layers": [1, 0], "renormalize": False, "intermediate_size": 7}, "qwen3_moe"),
    ],
)
def test_a_stock_type_is_used_only_where_it_computes_the_model(changes, moe, model_type, tmp_path):
    model, ids = with_experts(moe, **DENSE_ATTENTION, **changes), random_ids(1, 20)
    export_model(ModelSource(model), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == model_type
    assert bool(list(tmp_path.glob("*.py"))) == bool(loadable_by(model.config)[STOCK]) == (model_type == "sksa")
    assert sksa_train.load_model(tmp_path)(ids).logits.equal(model(ids).logits)


def test_sparse_attention_with_experts_runs_in_transformers(tmp_path, monkeypatch):
    reference, ids, out = with_experts({"layers": [1, 1, 0, 1, 1]}), random_ids(1, 40), tmp_path / "out"
    export_model(ModelSource(reference), out)
    model = stock_by_layer.loaded(SksaForCausalLM, out)
    torch.testing.assert_close(model(ids).logits, reference(ids).logits)
    assert model.generate(ids, **GREEDY | {"max_new_tokens": 9})[0, 40:].equal(greedy(reference, ids[0], 9))
    model.save_pretrained(tmp_path / "saved")
    assert sksa_train.load_model(tmp_path / "saved")(ids).logits.equal(reference(ids).logits)
    assert "2 of 4 per token, in 4 of the layers" in (out / "README.md").read_text()
    with pytest.raises(UserError, match="no mixture of experts"):
        export_model(ModelSource(reference), tmp_path / "ksa", for_ksa=True)

    monkeypatch.setattr("sksa_train.families.family.FORMAT_VERSION", 1)  # as in a release that knows no experts
    assert not registry.read_config(write_config(random_model().config)).expert_layers
    with pytest.raises(UserError, match="upgrade sksa-train"):
        open_source(out)


def test_the_sample_holds_transformers_experts(tmp_path):
    theirs = save_moe(tmp_path / "in", "Qwen3Moe", **MIXED)
    export_model(open_source(tmp_path / "in"), tmp_path / "out")
    sample = load_file(tmp_path / "out/verification/sample.safetensors")
    (logits,) = theirs.model(sample["input_ids"], output_router_logits=True).router_logits
    assert sample["experts.3"][0].equal(logits.topk(3).indices.sort().values[sample["positions"]].int())


def test_verifying_stacks_one_layer_at_a_time_and_lets_ties_pass(tmp_path, monkeypatch):
    save_moe(tmp_path / "in", "Mixtral")
    edit_weights(tmp_path / "in", lambda tensors: tensors["model.layers.0.block_sparse_moe.gate.weight"].zero_())
    depths, loaded = [], stock_by_layer.loaded

    def counting(*arguments, **options):
        model = loaded(*arguments, **options)
        depths.append(len(model.layers))
        return model

    monkeypatch.setattr(stock_by_layer, "loaded", counting)
    export_model(open_source(tmp_path / "in"), tmp_path / "out")
    assert depths == [1, 1]


@pytest.mark.parametrize(
    ("mistake", "names", "message"),
    [
        ({"norm_topk_prob": False}, ("gate_proj", "up_proj", "down_proj"), "logits differ"),
        ({"num_experts_per_tok": 1}, ("gate_proj", "up_proj", "down_proj"), "logits differ"),
        ({"mlp_only_layers": [1]}, ("gate_proj", "up_proj", "down_proj"), "missing_keys"),
        ({}, ("up_proj", "gate_proj", "down_proj"), "logits differ"),
        ({}, ("w1", "w3", "w2"), "missing_keys"),
    ],
)
def test_a_wrong_stock_export_is_caught(mistake, names, message, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "write_config", lambda config: write_config(config) | mistake)
    monkeypatch.setattr(Qwen3Moe, "namings", [Naming(per_expert=names)])
    with pytest.raises(UserError, match=message):
        export_model(ModelSource(with_experts(**DENSE_ATTENTION)), tmp_path / "out")
    assert not list(tmp_path.iterdir())
