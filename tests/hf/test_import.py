"""Stock checkpoints, written by transformers itself."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sksa_train
from sksa_train.errors import UserError

SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 64}
ROPES = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | STRETCHED,
    "yarn": {"rope_type": "yarn"} | STRETCHED,
    "tuned yarn": {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.3}
    | STRETCHED,
}
TOKENS = torch.randint(61, (2, 90), generator=torch.Generator().manual_seed(0))


def save(folder, family="Qwen3", rope="default", shard="1GB", stacked=False, **options):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        **SIZES | options, rope_parameters=ROPES[rope] | {"rope_theta": 500.0}
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(float(name.endswith("norm.weight")), 0.25)
    model.save_pretrained(folder, max_shard_size=shard, save_original_format=not stacked)
    return model


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})


@torch.no_grad()
def assert_same_logits(folder):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.testing.assert_close(sksa_train.load_model(folder)(TOKENS).logits, theirs(TOKENS).logits, atol=5e-5, rtol=0)


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("family", ["Qwen3", "Llama"])
def test_every_rope_as_transformers_5_and_4_write_it(family, rope, tmp_path):
    save(tmp_path, family, rope)
    assert_same_logits(tmp_path)
    config = sksa_train.load_model(tmp_path).config
    older = {"type" if key == "rope_type" and rope == "linear" else key: x for key, x in ROPES[rope].items()}
    scaling = None if rope == "default" else older
    edit_config(tmp_path, ("rope_parameters", "layer_types", "dtype"), rope_theta=500, rope_scaling=scaling)
    assert sksa_train.load_model(tmp_path).config == config


@pytest.mark.parametrize("shard", ["1GB", "20KB"])
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", ["Qwen3", "Llama"])
def test_sharded_or_not_and_tied_or_not(family, tied, shard, tmp_path):
    save(tmp_path, family, shard=shard, tie_word_embeddings=tied, attention_bias=tied, mlp_bias=family == "Llama")
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard == "20KB")
    assert_same_logits(tmp_path)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("Llama", {"head_dim": 8, "num_key_value_heads": 4}),
        ("Qwen3", {"head_dim": 128, "num_attention_heads": 64, "num_key_value_heads": 32, "hidden_size": 64}),
    ],
)
def test_keys_that_are_left_out_mean_what_they_do_to_transformers(family, sizes, tmp_path):
    save(tmp_path, family, **sizes | {"num_hidden_layers": 1})
    optional = ("head_dim", "num_key_value_heads", "rope_parameters", "rms_norm_eps", "tie_word_embeddings")
    edit_config(tmp_path, (*optional, "max_position_embeddings"))
    assert_same_logits(tmp_path)


def test_yarn_added_by_hand_as_qwen3s_model_card_says(tmp_path):
    save(tmp_path)
    edit_config(tmp_path, ["rope_parameters"], rope_theta=500, rope_scaling={"rope_type": "yarn", "factor": 4.0})
    assert_same_logits(tmp_path)


def test_a_config_with_a_byte_order_mark_and_weights_in_half_precision(tmp_path):
    save(tmp_path).bfloat16().save_pretrained(tmp_path)
    assert_same_logits(tmp_path)
    config = sksa_train.load_model(tmp_path).config
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    assert sksa_train.load_model(tmp_path).config == config


def test_whole_weights_win_over_a_stale_index(tmp_path):
    save(tmp_path / "stale", shard="20KB")
    save(tmp_path / "model")
    edit_weights(tmp_path / "model", lambda tensors: tensors["model.norm.weight"].neg_())
    for path in (tmp_path / "stale").glob("model*"):
        path.rename(tmp_path / "model" / path.name)
    assert_same_logits(tmp_path / "model")


def test_a_tied_model_may_store_its_head_but_no_other(tmp_path):
    save(tmp_path, tie_word_embeddings=True)
    edit_weights(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"]}))
    assert_same_logits(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors["lm_head.weight"].neg_())
    with pytest.raises(UserError, match="tie_word_embeddings"):
        sksa_train.load_model(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mistral"}, "model_type 'mistral'"),
        ({"model_type": ["qwen3"]}, "model_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Other"}}, "auto_map"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope_type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 1}}, "mscale"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "rope_scaling and rope_parameters differ"),
        ({"rope_parameters": "yarn"}, "wrong type"),
        ({"rope_parameters": {"rope_theta": None}}, "rope_theta is null"),
        ({"rope_parameters": None, "rope_theta": None}, "rope_theta is null"),
        ({"rms_norm_eps": None}, "rms_norm_eps is null"),
        ({"vocab_size": 10**24}, "vocab_size is 10+; it must be positive and at most"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"vocab_size": None}, "'vocab_size' is missing"),
        ({"num_hidden_layers": 1}, r"layers\.1\..* in the weights, but absent"),
        ({"attention_bias": True}, r"bias is absent in the weights"),
        ({"intermediate_size": 25}, r"down_proj.weight is \[32, 24\] in the weights, but \[32, 25\]"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(changes, message, tmp_path):
    save(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        sksa_train.load_model(tmp_path)


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b"\xff\xfe{"])
@pytest.mark.parametrize("file", ["config.json", "model.safetensors.index.json", "model-00001-*"])
def test_a_damaged_file_is_named(file, content, tmp_path):
    save(tmp_path, shard="20KB")
    path = next(tmp_path.glob(file))
    path.write_bytes(content)
    with pytest.raises(UserError, match=path.name):
        sksa_train.load_model(tmp_path)
