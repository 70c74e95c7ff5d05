"""What only some families have: windows, LongRoPE, Gemma's norms and a multimodal wrapper."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

import sksa_train
from sksa_train.errors import UserError
from sksa_train.families import registry
from sksa_train.families.registry import export_family, read_config
from sksa_train.hf.carried.origin import carried_by
from sksa_train.hf.export.config import write_config as file_of
from sksa_train.hf.export.runtimes import KSA, loadable_by
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.remote_code.modeling_sksa import SksaForCausalLM
from sksa_train.hf.sources import open_source
from sksa_train.model.cache import Cache
from sksa_train.recipe.loading import load_recipe
from sksa_train.train.planning.job import plan_job
from tests.families.cases import CASES, SWITCH, VOCAB, WINDOW, save_random, write_config
from tests.hf.models import ModelSource, config_with, random_model
from tests.hf.test_export import FOR_KSA
from tests.hf.test_moe import tensors_in

IDS = torch.randint(3, VOCAB, (2, 90), generator=torch.Generator().manual_seed(0))
GEMMA, PHI = CASES["Gemma-3-27B"].file, CASES["Phi-4-mini"].file
WINDOWS = {"use_sliding_window": True, "sliding_window": WINDOW}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA_ROPES = {"full_attention": YARN | {"rope_theta": 900.0}, "sliding_attention": YARN | {"rope_theta": 50.0}}
MINISTRAL = {"head_dim": 8, "layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}
VARIANTS = {
    "Qwen2 with windows from layer 1": ("Qwen2.5-7B", WINDOWS | {"max_window_layers": 1}),
    "Qwen2 with YaRN": ("Qwen2.5-7B", {"rope_scaling": YARN}),
    "Qwen3 with windows": ("Qwen3-4B", WINDOWS | {"max_window_layers": 2}),
    "Qwen3-MoE with a window": ("Qwen3-30B-A3B", WINDOWS),
    "Mixtral with a window": ("Mixtral-8x7B", {"sliding_window": WINDOW}),
    "Ministral under Mistral's type": ("Mistral-7B-v0.1", MINISTRAL),
    "Ministral": ("Mistral-7B-v0.1", MINISTRAL | {"model_type": "ministral"}),
    "Llama with GELU": ("Llama-3.1-8B", {"hidden_act": "gelu_pytorch_tanh"}),
    "Phi-3-mini-4k": ("Phi-4-mini", {"rope_scaling": None, "partial_rotary_factor": 1.0, "sliding_window": WINDOW}),
    "Phi-3 in its first spelling": ("Phi-4-mini", {"rope_scaling": PHI["rope_scaling"] | {"type": "su"}}),
    "Phi-3 with its own factor": ("Phi-4-mini", {"rope_scaling": PHI["rope_scaling"] | {"factor": 2.0}}),
    "SmolLM3 with windows": ("SmolLM3-3B", WINDOWS | {"layer_types": None, "no_rope_layers": None, "mlp_bias": True}),
    "Gemma by its pattern": ("Gemma-3-27B", {"layer_types": None, "sliding_window_pattern": 3, "rope_scaling": None}),
    "Gemma with a window of the whole length": ("Gemma-3-27B", {"sliding_window": 256, "attention_bias": True}),
    "Gemma with a window of one": ("Gemma-3-27B", {"sliding_window": 1, "layer_types": None}),
    "Gemma without windows": ("Gemma-3-27B", {"layer_types": ["full_attention"] * 5}),
    "Gemma with both RoPEs scaled": ("Gemma-3-27B", {"rope_scaling": None, "rope_parameters": GEMMA_ROPES}),
}
SIGLIP = {"model_type": "siglip_vision_model", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
SIGLIP |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
WRAPPED = {"gemma3": (GEMMA, {"mm_tokens_per_image": 4}), "llava": (CASES["Qwen2.5-7B"].file, {})}
WRAPPED["mistral3"] = CASES["Mistral-7B-v0.3"].file, {"vision_config": SIGLIP | {"model_type": "pixtral"}}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_transformers_logits_and_is_exported_as_its_own_type(variant, tmp_path, monkeypatch):
    monkeypatch.setattr("sksa_train.hf.export.weights.SHARD_BYTES", 5000)  # less than a fused projection
    name, changes = VARIANTS[variant]
    theirs = save_random(tmp_path / "in", CASES[name].file | changes)
    assert_close(sksa_train.load_model(tmp_path / "in")(IDS).logits, theirs(IDS).logits)
    export_model(open_source(tmp_path / "in"), tmp_path / "out", verify=False)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=False)
    assert type(again) is type(theirs)
    assert_close(again(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPED)
def test_of_a_multimodal_checkpoint_the_language_model_is_taken_with_one_notice(wrapper, as_published, tmp_path):
    text, keys = WRAPPED[wrapper]
    file = {"model_type": wrapper, "text_config": text, "vision_config": SIGLIP, "eos_token_id": [2, 7]} | keys
    theirs = save_random(
        tmp_path / "in", file, transformers.AutoModelForImageTextToText, save_original_format=as_published
    )
    with pytest.warns(UserWarning) as notices:
        assert_close(sksa_train.load_model(tmp_path / "in")(IDS).logits, theirs(IDS).logits)
    assert [str(x.message) for x in notices] == [
        f"{tmp_path / 'in'} is multimodal ({wrapper}); only its language model is taken"
    ]
    with pytest.warns(UserWarning):
        export_model(source := open_source(tmp_path / "in"), tmp_path / "out")
    assert carried_by(source).special_ids["eos_token_id"] == [2, 7]
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=False)
    assert again.config.model_type == text["model_type"] and not any(
        "vision" in x for x in tensors_in(tmp_path / "out")
    )
    assert_close(again(IDS).logits, theirs(IDS).logits)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (GEMMA | {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        (GEMMA | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0"),
        (GEMMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA | {"hidden_activation": "relu"}, "hidden_activation is 'relu'"),
        (GEMMA | {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar is 0"),
        (GEMMA | {"sliding_window": None}, "sliding_window is None"),
        (GEMMA | {"sliding_window": -4}, "sliding_window is -4"),
        (GEMMA | {"layer_types": ["chunked_attention"] * 5}, "layer_types holds 'chunked_attention'"),
        (PHI | {"partial_rotary_factor": 0.5}, "short_factor field must have length 2"),
        (PHI | {"rope_scaling": PHI["rope_scaling"] | {"long_factor": [1, 0, 2]}}, "3 positive numbers"),
        (PHI | {"rope_scaling": None, "partial_rotary_factor": 0.4}, "leaves 3 of a head's 8 dimensions"),
        (CASES["SmolLM3-3B"].file | {"no_rope_layers": [1]}, "no_rope_layers"),
        ({"model_type": "gemma3"}, "text_config is None"),
        ({"model_type": "llava", "text_config": {"model_type": "olmo"}}, "model_type 'olmo' is not supported"),
        ({"model_type": "gemma3", "text_config": {}, "quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(file, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(file))
    with pytest.raises(UserError, match=message):
        open_source(tmp_path)


@pytest.mark.parametrize("repository", ["", "microsoft/Phi-4-mini-instruct--"])
def test_the_code_that_phi_is_published_with_is_passed_over_and_no_other(repository, tmp_path):
    names = {"AutoConfig": "configuration_phi3.Phi3Config", "AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    auto_map = {key: repository + name for key, name in names.items()} | {"AutoTokenizer": "Xenova/gpt-4o"}
    for module in ("configuration_phi3", "modeling_phi3", "mine"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit")
    (tmp_path / "config.json").write_text(json.dumps(PHI | {"auto_map": auto_map}))
    with pytest.warns(UserWarning, match="its own code is not run, and is taken to be a stock phi3"):
        assert open_source(tmp_path).config == read_config(PHI)
    (tmp_path / "config.json").write_text(json.dumps(PHI | {"auto_map": auto_map | {"AutoModel": "mine.Model"}}))
    with pytest.raises(UserError, match="the model's own code"):
        open_source(tmp_path)


def test_every_family_has_a_case_or_a_variant():
    files = [*(case.published for case in CASES.values()), *(changes for _, changes in VARIANTS.values())]
    assert {file.get("model_type") for file in files} >= {family.model_type for family in registry.STOCK_FAMILIES}


def test_an_unknown_family_gets_one_line_with_the_known_ones():
    with pytest.raises(UserError, match="model_type 'olmo3' is not supported") as refusal:
        read_config({"model_type": "olmo3"})
    assert "\n" not in str(refusal.value)
    assert all(case.published["model_type"] in str(refusal.value) for case in CASES.values())


def planned(folder, file, *overrides):
    write_config(folder, file)
    return plan_job(load_recipe("qwen3_4b_dsa_32k", [f"init={folder}", f"output_dir={folder / 'run'}", *overrides]))


def test_a_conversion_gives_indexers_to_the_layers_that_reach_all_text(tmp_path):
    gemma = CASES["Gemma-3-27B"].published
    assert list(planned(tmp_path, gemma).final_config.indexers) == list(range(5, 62, 6))
    with pytest.raises(UserError, match=r"model.layers names dsa only for sliding layers.* others are \[5, 11, "):
        planned(tmp_path, gemma, "model.layers=[dsa, sksa]")
    with pytest.raises(UserError, match=r"model.sliding_window is 0 in layer 5"):
        planned(tmp_path, gemma, "model.layers=sliding")


def test_a_model_with_only_windowed_layers_is_told_that_it_has_nothing_to_convert(tmp_path):
    windowed = CASES["Phi-4-mini"].published | {"sliding_window": 2047}
    with pytest.raises(UserError, match="every layer has a sliding window, so there is nothing to convert"):
        planned(tmp_path, windowed)
    assert len(planned(tmp_path, windowed, "model.sliding_window=0").final_config.indexers) == 32


def test_a_sliding_layers_cache_is_the_size_of_its_window():
    model, sizes = random_model(layers="dense", sliding_window=WINDOW, num_hidden_layers=1), []
    for length in (200, 500):
        model(torch.zeros(1, length, dtype=torch.long), cache=(cache := Cache()))
        sizes.append(cache.nbytes)
    assert sizes == [(WINDOW + 64) * 2 * 2 * 8 * 4] * 2  # It slides once in 64 tokens.


def test_a_cache_fixes_longropes_factors_and_refuses_to_outgrow_the_short_ones(tmp_path):
    theirs, ours = save_random(tmp_path, PHI), sksa_train.load_model(tmp_path)
    short, long = theirs(IDS[:, :20]).logits, theirs(IDS).logits[:, :20]
    assert not torch.allclose(short, long, atol=1e-2)
    assert_close(ours(IDS[:, :20], cache=Cache(SWITCH + 1)).logits, long)
    for cache in (Cache(SWITCH), Cache()):
        assert_close(ours(IDS[:, :20], cache=cache).logits, short)
        with pytest.raises(ValueError, match=f"short factors, which serve up to {SWITCH} tokens"):
            ours(IDS[:, 20 : SWITCH + 1], cache=cache)
        assert_close(ours(IDS[:, 20:SWITCH], cache=cache).logits, theirs(IDS[:, :SWITCH]).logits[:, 20:])

    cache, mask = Cache(), torch.arange(60) < torch.tensor([[20], [60]])
    ours(IDS[:, :60], attention_mask=mask, cache=cache)
    cache.reorder([1, 0])
    expected = torch.cat([theirs(IDS[1:, :61]).logits[:, -1:], theirs(IDS[:1, :21]).logits[:, -1:]])
    assert_close(ours(torch.stack([IDS[1, 60], IDS[0, 20]])[:, None], cache=cache).logits, expected)


def test_an_export_with_longrope_generates_past_the_switch_and_is_saved_again(tmp_path):
    rope = {"type": "longrope", "original_max_position_embeddings": SWITCH, "factor": 4.0}
    rope |= {"short_factor": (1.0, 2.0, 3.0), "long_factor": (2.0, 9.0, 30.0), "partial_rotary_factor": 0.75}
    reference = random_model(rope=rope, sliding_window=(0, 0, 0, 0, WINDOW))
    export_model(ModelSource(reference), tmp_path / "out")
    model = SksaForCausalLM.from_pretrained(tmp_path / "out")
    tokens = model.generate(IDS[:1, :40], max_new_tokens=20, do_sample=False, pad_token_id=0)
    assert reference(tokens).logits[0, 39:-1].argmax(1).equal(tokens[0, 40:])
    # Padding does not count towards the switch, whatever the beams or the pieces of the prompt.
    padded, mask = IDS[:, :60], (torch.arange(60) >= torch.tensor([[55], [0]])).long()
    for beams in (1, 2):
        options = {"max_new_tokens": 4, "num_beams": beams, "output_logits": True, "return_dict_in_generate": True}
        options |= {"do_sample": False, "pad_token_id": 0}
        together = model.generate(padded[:2], attention_mask=mask, prefill_chunk_size=32, **options).logits
        assert_close(torch.stack(together)[:, :beams], torch.stack(model.generate(padded[:1, 55:], **options).logits))
    model.save_pretrained(tmp_path / "saved")
    assert sksa_train.load_model(tmp_path / "saved")(IDS).logits.equal(reference(IDS).logits)


@pytest.mark.parametrize(
    ("changes", "model_type"),
    [
        ({"family": "smollm3", "qk_norm": False}, "smollm3"),
        ({"family": "qwen2", "qk_norm": False}, "llama"),
        ({"qk_norm": False, "attention_bias": True, "attention_output_bias": False}, "qwen2"),
        ({"qk_norm": False, "rope": {"partial_rotary_factor": 0.5}}, "phi3"),
        ({"family": "phi3", "qk_norm": False, "rope": {"type": "linear", "factor": 2.0}}, "llama"),
        ({"rope": {"partial_rotary_factor": 0.5}}, "sksa"),
        ({"sliding_window": (9, 0)}, "qwen3"),
        ({"sliding_window": (9, 5)}, "sksa"),
        ({"family": "gemma3_text", "zero_centered_norms": True, "output_norms": True}, "sksa"),
        ({"softmax_scale": 0.5}, "sksa"),
    ],
)
def test_a_model_is_exported_as_a_family_that_computes_it(changes, model_type, tmp_path):
    model = random_model(**changes, layers="dense", num_hidden_layers=2)
    assert export_family(model.config).model_type == model_type
    export_model(ModelSource(model), tmp_path)
    assert sksa_train.load_model(tmp_path)(IDS).logits.equal(model(IDS).logits)


@pytest.mark.parametrize(
    "option",
    [
        {"sliding_window": (0, 0, 9)},
        {"rope_layers": (1, 0, 1)},
        {"zero_centered_norms": True},
        {"hidden_act": "gelu_pytorch_tanh"},
        {"rope": {"partial_rotary_factor": 0.5}},
    ],
)
def test_readers_that_would_miss_an_option_refuse_the_export(option, monkeypatch):
    config = config_with(**FOR_KSA | {"layers": ["cksa", "sksa", "full"], "num_hidden_layers": 3} | option)
    assert "Qwen3 backbone" in loadable_by(config)[KSA]
    assert read_config(file_of(config)).layer_specs == config.layer_specs
    with pytest.raises(UserError, match="'a_later_option'; upgrade"):
        read_config(file_of(config) | {"backbone_options": {"a_later_option": 1}})
    monkeypatch.setattr("sksa_train.families.family.FORMAT_VERSION", 2)
    with pytest.raises(UserError, match="upgrade sksa-train"):
        read_config(file_of(config))


def test_gemmas_norms_keep_small_weights_in_bf16():
    model = random_model(zero_centered_norms=True, layers="dense", num_hidden_layers=1).bfloat16()
    model.model.norm.weight.fill_(2**-9)  # In bf16, 1 + this is 1.
    theirs = transformers.models.gemma3.modeling_gemma3.Gemma3RMSNorm(32).bfloat16()
    theirs.weight.fill_(2**-9)
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert (model.model.norm(x) != theirs(x)).float().mean() < 0.01


def test_a_model_that_was_not_handed_scaled_frequencies_says_so():
    model = random_model(layers="dense")
    config = replace(model.config, rope=replace(model.config.rope, type="linear", factor=2.0))
    with pytest.raises(ValueError, match="scaled_frequencies"):
        type(model)(config)(IDS)


@pytest.mark.filterwarnings("ignore:.* is multimodal")
@pytest.mark.parametrize("head", ["language_model.lm_head.weight", None])
def test_a_wrapper_that_states_no_tie_follows_its_index_before_any_weights_are_fetched(head, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--org--model", "a" * 40
    text = {key: x for key, x in CASES["Mistral-7B-v0.3"].file.items() if key != "tie_word_embeddings"}
    write_config(snapshot := repository / "snapshots" / commit, {"model_type": "mistral3", "text_config": text})
    names = ["language_model.model.embed_tokens.weight", *filter(None, [head])]
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(names, "shard")}))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert open_source("org/model", verify=False).config.tie_word_embeddings == (head is None)
