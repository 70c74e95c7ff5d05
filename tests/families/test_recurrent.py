"""What Qwen3.5 has beyond the contract: its wrappers, the states in the cache, and the recurrence from outside."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import sksa_train
from sksa_train.errors import UserError
from sksa_train.families import recurrence
from sksa_train.families.registry import read_config
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.remote_code.modeling_sksa import SksaForCausalLM
from sksa_train.hf.sources import open_source
from sksa_train.model.cache import Cache
from sksa_train.model.sections import ConfigError, DeltaNetConfig
from sksa_train.train.startup.kernel_check import check_recurrence
from tests.families.cases import CASES, save_random
from tests.families.test_contract import IDS, INDEXER, assert_close
from tests.hf.models import RECURRENT, ModelSource, config_with, random_model
from tests.hf.test_carried_tensors import WARM_UP, train
from tests.hf.test_moe import tensors_in

DENSE, WITH_EXPERTS = (CASES[x].file for x in ("Qwen3.5-9B", "Qwen3.5-35B-A3B"))
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
GREEDY = {"max_new_tokens": 10, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}


@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("text", [DENSE, WITH_EXPERTS], ids=["dense", "experts"])
@torch.no_grad()
def test_a_multimodal_checkpoint_gives_its_language_model(text, as_published, tmp_path):
    file = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, "vision_config": VISION}
    options = {"save_original_format": as_published}
    theirs = save_random(tmp_path / "in", file, transformers.AutoModelForImageTextToText, **options)
    stored = tensors_in(tmp_path / "in") | {"mtp.fc.weight": torch.zeros(32, 64)}
    save_file(stored, tmp_path / "in/model.safetensors", {"format": "pt"})
    with pytest.warns(UserWarning, match="only its language model is taken"):
        assert_close(sksa_train.load_model(tmp_path / "in")(IDS[:2]).logits, theirs(IDS[:2]).logits)
        export_model(open_source(tmp_path / "in"), tmp_path / "out")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=False)
    assert_close(again(IDS[:2]).logits, theirs(IDS[:2]).logits)


@torch.no_grad()
def test_a_document_of_several_calls_has_transformers_logits_and_a_state_of_fixed_size(tmp_path):
    theirs, ids = save_random(tmp_path, DENSE | {"max_position_embeddings": 2048}), IDS.repeat(1, 13)[:1, :1100]
    model, cache = sksa_train.load_model(tmp_path), Cache(1100)
    assert_close(model(ids, cache=cache).logits, theirs(ids).logits)
    keys_and_values, state, history = 1100 * 2 * 2 * 16, 4 * 64 * 24, 3 * (2 * 2 * 64 + 4 * 24)
    assert cache.nbytes == 2 * 4 * (keys_and_values + state + history)


def test_the_rates_of_decay_stay_in_fp32_through_a_run_in_bf16(tmp_path):
    save_random(tmp_path / "in", DENSE)
    sparse = {"name": "sparse", "attention": "sparse", "losses": {"lm": 1}}
    model = {"layers": "dsa", "dsa": INDEXER}
    train(tmp_path, WARM_UP, sparse, init=str(tmp_path / "in"), model=model, dtype="bfloat16")
    name, loaded = "model.layers.2.linear_attn.A_log", SksaForCausalLM.from_pretrained(tmp_path / "run/export")
    assert loaded.dtype == torch.bfloat16 and loaded.half().get_buffer(name).equal(tensors_in(tmp_path / "in")[name])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    export_model(ModelSource(random_model(**RECURRENT)), folder := tmp_path_factory.mktemp("recurrent") / "export")
    return SksaForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"num_beams": 2, "prefill_chunk_size": 11}, {}])
def test_beams_padding_and_pieces_keep_each_sequence_its_own_state(options, exported):
    mask = (torch.arange(37) >= torch.tensor([[0], [25], [36]])).long()
    together = exported.generate(IDS[:3, :37], attention_mask=mask, **GREEDY, **options)
    for ids, real, found in zip(IDS[:3, :37], mask.bool(), together, strict=True):
        alone = exported.generate(ids[real][None], use_cache=False, num_beams=options.get("num_beams", 1), **GREEDY)
        assert found[-10:].equal(alone[0, -10:])


def test_a_cache_changes_no_gradient(exported):
    table = exported.model.embed_tokens.weight
    outs = (exported(IDS[:2], use_cache=x).logits.square().mean() for x in (True, False))
    torch.testing.assert_close(*(torch.autograd.grad(x, table) for x in outs))


@pytest.mark.parametrize("kind", ["full", "ksa", "cksa", "sksa"])
def test_summary_rows_are_refused_by_name(kind):
    with pytest.raises(ConfigError, match=f"names {kind}, whose summary rows would disturb a recurrent state"):
        config_with(**RECURRENT | {"layers": kind, "indexer_layers": 1})


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (DENSE | {"attn_output_gate": False}, "attn_output_gate is False"),
        (DENSE | {"linear_allow_neg_eigval": True}, "linear_allow_neg_eigval is True"),
        (DENSE | {"linear_num_value_heads": 3}, "must divide value_heads"),
        (DENSE | {"layer_types": ["sliding_attention"] * 4}, "layer_types holds 'sliding_attention'"),
        (WITH_EXPERTS | {"mlp_only_layers": [0]}, "mlp_only_layers"),
    ],
)
def test_what_would_be_computed_differently_is_refused_by_name(file, message):
    with pytest.raises(UserError, match=message):
        read_config(file)


@pytest.mark.parametrize("fault", [None, "reads across documents", "loses the decay's gradient"])
def test_a_run_checks_the_librarys_kernels_before_it_trusts_them(fault, monkeypatch):
    def kernels(inputs, lengths, _):
        state = torch.zeros(len(lengths), 2, 128, 128)
        if fault == "reads across documents":
            return recurrence._in_pytorch(inputs, np.array([lengths.sum()]), state[:1])[0], state
        decay = inputs[3] * 0 + inputs[3].detach() if fault else inputs[3]
        return recurrence._in_pytorch((*inputs[:3], decay, inputs[4]), lengths, state)

    monkeypatch.setattr(recurrence, "uses_kernels", lambda backend, _: backend != "torch")
    monkeypatch.setattr(recurrence, "_on_kernels", kernels)
    arguments = (DeltaNetConfig(key_heads=1, value_heads=1), torch.device("cpu"), torch.bfloat16)
    if fault:
        with pytest.raises(UserError, match="silently wrong"):
            check_recurrence(*arguments)
    else:
        check_recurrence(*arguments)
