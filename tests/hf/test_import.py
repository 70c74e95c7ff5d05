"""Stock checkpoints, written by transformers itself."""

import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sksa_train
from sksa_train.errors import UserError
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.sources import open_source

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
WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "layer_types": None}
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


@pytest.mark.parametrize(
    ("stated", "scaling", "length"),
    [
        (80, ROPES["yarn"], 256),  # as Qwen3's model card says
        (80, {"type": "yarn", "factor": 4.0}, 320),
        (300, ROPES["yarn"], 300),
        (80, ROPES["linear"], 320),
        (64, ROPES["llama3"], 256),
        (128, ROPES["llama3"], 128),  # as in Llama 3.2
    ],
)
def test_scaling_added_by_hand_gives_its_length_once(stated, scaling, length, tmp_path):
    save(tmp_path / "in", max_position_embeddings=stated)
    edit_config(tmp_path / "in", ["rope_parameters"], rope_theta=500, rope_scaling=scaling)
    assert_same_logits(tmp_path / "in")
    export_model(source := open_source(tmp_path / "in"), tmp_path / "out", verify=False)
    assert source.config.max_position_embeddings == length and open_source(tmp_path / "out").config == source.config


@pytest.mark.filterwarnings("ignore:dynamic RoPE")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Llama", {"attention_dropout": 0.1, "hidden_act": "swish", "pretraining_tp": 2, "num_labels": 3}),
        ("Llama", {"qk_norm": True, "rope_interleaved": True, "use_sliding_window": True}),
        ("Llama", {"auto_map": {"AutoModelForCausalLM": "gone.Model", "AutoTokenizer": ["tokenization_x.X", None]}}),
        ("Llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("Llama", {"rope_parameters": {"rope_type": "default", "factor": 2.0}}),
        ("Llama", {"rope_parameters": ROPES["yarn"] | {"finetuned": True, "mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("Llama", {"rope_scaling": ROPES["yarn"] | {"rope_theta": 500.0}, "original_max_position_embeddings": 32}),
        ("Qwen3", {"mlp_bias": True, "qk_norm": False}),
        ("Qwen3", WINDOWS | {"max_window_layers": 1}),
        ("Qwen3", WINDOWS | {"max_window_layers": 2}),
        ("Qwen3", WINDOWS | {"max_window_layers": 0, "sliding_window": 256}),
    ],
)
def test_options_that_leave_a_model_which_we_compute(family, changes, tmp_path):
    save(tmp_path, family)
    edit_config(tmp_path, **changes)
    assert_same_logits(tmp_path)


def test_the_config_that_config_json_points_to(tmp_path):
    save(tmp_path)
    (tmp_path / "config.4.0.0.json").write_bytes((tmp_path / "config.json").read_bytes())
    edit_config(tmp_path, rms_norm_eps=0.5, configuration_files=["config.4.0.0.json"])
    assert_same_logits(tmp_path)


def replace_by_pickles(folder, count=1, **options):
    tensors = list(load_file(folder / "model.safetensors").items())
    (folder / "model.safetensors").unlink()
    names = [f"part-{n}.bin" for n in range(count)] if count > 1 else ["pytorch_model.bin"]
    for number, name in enumerate(names):
        torch.save(dict(tensors[number::count]), folder / name, **options)
    if count > 1:
        index = {"metadata": {}, "weight_map": {key: names[n % count] for n, (key, _) in enumerate(tensors)}}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def rename_weights(folder, rename):
    edit_weights(folder, lambda tensors: tensors.update({rename(name): tensors.pop(name) for name in list(tensors)}))


def name_the_weights(folder):
    (folder / "mine.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    edit_weights(folder, lambda tensors: tensors["model.norm.weight"].neg_())
    edit_config(folder, transformers_weights="mine.safetensors")


LAYOUTS = {
    "a pickle": replace_by_pickles,
    "sharded pickles": lambda folder: replace_by_pickles(folder, 3),
    "a stale pickle": lambda folder: torch.save({}, folder / "pytorch_model.bin"),
    "no prefix": lambda folder: rename_weights(folder, lambda name: name.removeprefix("model.")),
    "a wrapper's prefix": lambda folder: rename_weights(folder, lambda name: f"model.{name}"),
    "a named file": name_the_weights,
    "old buffers": lambda folder: edit_weights(
        folder, lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    ),
}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_in_each_form_that_transformers_reads(layout, tied, tmp_path):
    save(tmp_path, tie_word_embeddings=tied)
    LAYOUTS[layout](tmp_path)
    assert_same_logits(tmp_path)


def test_a_pickle_that_pytorch_no_longer_reads_safely_is_named_as_such(tmp_path):
    save(tmp_path)
    replace_by_pickles(tmp_path, 2, _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match=r"format of PyTorch before 1\.6"):
        sksa_train.load_model(tmp_path)


def test_tensors_outside_the_model_are_left_out_by_name_and_those_inside_refused(tmp_path):
    save(tmp_path, "Llama")
    edit_weights(tmp_path, lambda tensors: tensors.update({"v_head.weight": torch.ones(1, 32)}))
    edit_config(tmp_path, num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"left out model\.layers\.1\.input_layernorm\.weight and 9 more"):
        assert_same_logits(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.update({"model.layers.0.mlp.up_proj.lora_A": torch.ones(2, 32)}))
    with pytest.raises(UserError, match=r"lora_A is \[2, 32\] in the weights, but absent"):
        sksa_train.load_model(tmp_path)


def test_without_a_stated_dtype_it_is_that_of_the_weights(tmp_path):
    save(tmp_path).bfloat16().save_pretrained(tmp_path)
    edit_config(tmp_path, ["dtype"])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    assert open_source(tmp_path).dtype == theirs.dtype == torch.bfloat16


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_of_the_models_runs(tmp_path):
    save(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({"weight": Trap(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match=r"pytorch_model\.bin: it holds objects other than tensors"):
        sksa_train.load_model(tmp_path)
    (tmp_path / "mine.py").write_text(f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    edit_config(tmp_path, auto_map={"AutoConfig": "mine.Config"})
    with pytest.raises(UserError, match=r"auto_map names mine\.py"):
        sksa_train.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_is_refused_by_name(file, alone, tmp_path):
    if not alone:
        save(tmp_path)
    (tmp_path / file).write_text("{}")
    with pytest.raises(UserError, match=rf"holds an adapter \({file}\).* Merge it"):
        open_source(tmp_path)


def test_weights_that_were_never_fetched_are_not_called_damaged(tmp_path):
    save(tmp_path, tie_word_embeddings=True)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert open_source(tmp_path).config.tie_word_embeddings, "a plan needs no weights"
    with pytest.raises(UserError, match="Git LFS pointer"):
        sksa_train.load_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match="has no weights"):
        sksa_train.load_model(tmp_path)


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


def test_a_tie_holds_unless_the_stored_head_differs(tmp_path):
    save(tmp_path, tie_word_embeddings=True)
    for change, tied in (
        (lambda tensors: tensors.update({"lm_head.weight": tensors.pop("model.embed_tokens.weight")}), True),
        (lambda tensors: tensors.update({"model.embed_tokens.weight": tensors["lm_head.weight"]}), True),
        (lambda tensors: tensors["lm_head.weight"][-1].neg_(), False),
    ):
        edit_weights(tmp_path, change)
        assert_same_logits(tmp_path)
        assert open_source(tmp_path).config.tie_word_embeddings == tied


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "olmo3"}, "model_type 'olmo3'"),
        ({"model_type": ["qwen3"]}, "model_type"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"is_causal": False}, "is_causal"),
        ({"auto_map": {"AutoModelForCausalLM": "someone/else--modeling.Other"}}, "auto_map"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "rope_type 'proportional'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "transformers refuses it: .*factor"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": "2"}}, "wrong type"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "rope_theta of 10000 for 500"),
        ({"rope_parameters": "yarn"}, "transformers refuses it"),
        ({"rope_parameters": {"rope_theta": None}}, "rope_theta is null"),
        ({"rope_parameters": None, "rope_theta": None}, "rope_theta is null"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"vocab_size": 10**24}, "vocab_size is 10+; it must be positive and at most"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"vocab_size": None}, "vocab_size"),
        ({"sksa_format_version": "1"}, "sksa_format_version is '1'; .* without quotes"),
        ({"sksa_format_version": None}, "sksa_format_version is None"),
        ({"transformers_weights": "../model.safetensors"}, "outside the model's folder"),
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
