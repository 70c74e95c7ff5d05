"""gpt-oss's MXFP4 weights, from its files through a run into exports. transformers' own decoding is the oracle."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import sksa_train
from sksa_train.checkpoint.pieces import Piece
from sksa_train.errors import UserError
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.remote_code.modeling_sksa import SksaForCausalLM
from sksa_train.hf.sources import open_source
from tests.families.cases import CASES, save_random
from tests.families.test_contract import IDS, INDEXER, assert_close
from tests.hf.test_carried_tensors import WARM_UP, assert_same_bytes, train
from tests.hf.test_moe import tensors_in

FILE = CASES["gpt-oss-20b"].file | {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96}
KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]  # as published


def publish_mxfp4(folder):
    """Writes `mxfp4` with every code in it, and returns transformers' model with the decoded weights."""
    save_random(folder / "float", FILE)
    floats, stored = tensors_in(folder / "float"), {}
    for name, x in floats.items():
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stored[name] = x
            continue
        grid = (len(x), x.shape[2], x.shape[1] // 32)
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(120, 124, grid, dtype=torch.uint8)
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    (folder / "mxfp4").mkdir()
    stated = {"quant_method": "mxfp4", "modules_to_not_convert": KEPT}
    (folder / "mxfp4/config.json").write_text(json.dumps(FILE | {"quantization_config": stated}))
    for tensors, place in ((stored, "mxfp4"), (floats, "float")):
        save_file(tensors, folder / place / "model.safetensors", {"format": "pt"})
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "float", dtype=torch.float32)


@torch.no_grad()
def test_it_is_decoded_as_it_loads_and_exported_as_it_came(tmp_path):
    theirs = publish_mxfp4(tmp_path)
    assert_close(sksa_train.load_model(tmp_path / "mxfp4")(IDS[:2]).logits, theirs(IDS[:2]).logits)
    export_model(source := open_source(tmp_path / "mxfp4"), tmp_path / "same")
    assert tensors_in(tmp_path / "same").keys() == tensors_in(tmp_path / "mxfp4").keys()
    assert_same_bytes(tensors_in(tmp_path / "same"), tensors_in(tmp_path / "mxfp4"))
    export_model(source, tmp_path / "decoded", torch.float32)
    torch.testing.assert_close(tensors_in(tmp_path / "decoded"), tensors_in(tmp_path / "float"), rtol=0, atol=0)


def test_a_box_that_cuts_blocks_and_bytes_is_that_part_of_the_whole(tmp_path):
    publish_mxfp4(tmp_path)
    name, box = "model.layers.1.mlp.experts.gate_up_proj", torch.empty(2, 1, 13, 40)
    open_source(tmp_path / "mxfp4").fill([Piece(name, (4, 2, 96, 64), (1, 1, 5, 15), box)])
    assert box[:, 0].equal(tensors_in(tmp_path / "float")[name][1:3, 15:55, 1::2][..., 5:18].mT)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_frozen_experts_stay_in_four_bits_through_a_conversion(dtype, tmp_path):
    theirs = publish_mxfp4(tmp_path)
    train(tmp_path, WARM_UP, init=str(tmp_path / "mxfp4"), model={"layers": "dsa", "dsa": INDEXER}, dtype=dtype)
    found, published = tensors_in(export := tmp_path / "run/export"), tensors_in(tmp_path / "mxfp4")
    name = "model.layers.1.mlp.experts.gate_up_proj_blocks"
    assert found[name].equal(published[name].unflatten(1, (-1, 2)).transpose(1, 2))
    model, report = SksaForCausalLM.from_pretrained(export, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    ours = sksa_train.load_model(export, dtype=torch.float32)
    assert ours.model.layers[1].mlp.experts.down_proj.equal(theirs.model.layers[1].mlp.experts.down_proj.mT)
    with torch.no_grad():
        assert_close(model(IDS[:2]).logits, ours(IDS[:2]).logits)
        if dtype == "float32":
            assert_close(ours(IDS[:2], sparse=False).logits, theirs(IDS[:2]).logits)


def test_experts_that_have_trained_are_exported_in_floating_point(tmp_path):
    publish_mxfp4(tmp_path)
    train(tmp_path, {"name": "lm"}, init=str(tmp_path / "mxfp4"))
    assert tensors_in(tmp_path / "run/export").keys() == tensors_in(tmp_path / "float").keys()


def test_blocks_without_their_config_are_refused(tmp_path):
    publish_mxfp4(tmp_path)
    (tmp_path / "mxfp4/config.json").write_text(json.dumps(FILE))
    with pytest.raises(UserError, match="_blocks"):
        sksa_train.load_model(tmp_path / "mxfp4")
