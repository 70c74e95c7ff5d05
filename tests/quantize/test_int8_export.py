"""W8A8 exports: their files, who can read them, and what the export reports."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import sksa_train
from sksa_train.errors import UserError
from sksa_train.hf.export import writer
from sksa_train.hf.export.config import write_int8_config
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.files import tensor_names
from sksa_train.hf.remote_code.modeling_sksa import SksaForCausalLM
from sksa_train.hf.sources import open_source
from sksa_train.quantize.report import Sample
from sksa_train.quantize.w8a8 import Samples, quantize
from tests.hf.models import ModelSource, random_ids
from tests.hf.test_export import config_of
from tests.hf.test_import import edit_config, save
from tests.hf.test_moe import FAMILIES, tensors_in
from tests.quantize.test_smoothing import EVERY_KIND, MOE, with_outliers
from tests.train.jobs import run

pytestmark = pytest.mark.xdist_group("int8 export")

IDS = random_ids(6, 64) % 61
SAMPLES = Samples(Sample(IDS[:4], "/home/me/secret"), Sample(IDS[4:], "/home/me/other"))
TO_W8A8 = partial(quantize, samples=SAMPLES)
STOCK = {
    "Llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "Qwen3": {},
    "Mixtral": FAMILIES["Mixtral"],
    "Qwen3Moe": FAMILIES["Qwen3Moe"] | {"mlp_only_layers": [0]},
}
PROJECTIONS = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """By name: the floating-point model, its export and the report."""
    root, made = tmp_path_factory.mktemp("int8"), {}
    for name in (*STOCK, "sparse"):
        model = save(root / f"float_{name}", name, **STOCK[name]) if name in STOCK else with_outliers(**EVERY_KIND)
        source = open_source(root / f"float_{name}") if name in STOCK else ModelSource(model)
        made[name] = model, root / name, export_model(source, root / name, quantizer=TO_W8A8)
    return made


def error(logits, expected):
    """Of the median token: in a random model, one that changes an expert is far off."""
    return float(((logits - expected).norm(dim=2) / expected.norm(dim=2)).median())


@pytest.mark.parametrize("name", [*STOCK, "sparse"])
def test_the_ignore_list_names_exactly_the_projections_that_are_not_int8(name, exports):
    model, folder, report = exports[name]
    tensors, stated = tensors_in(folder), config_of(folder)["quantization_config"]
    matrices = {key.removesuffix(".weight"): x for key, x in tensors.items() if key.endswith("weight") and x.dim() == 2}
    kept = {key for key, x in matrices.items() if x.is_floating_point()}
    assert set(stated["ignore"]) == kept - {"model.embed_tokens"} | {"lm_head"}
    assert matrices.keys() - kept == {key for key in matrices if key.rpartition(".")[2] in PROJECTIONS}
    for key, x in tensors.items():
        assert (x.dtype == torch.int8) == (f"{key}_scale" in tensors)
        if x.dtype == torch.int8:
            assert (tensors[f"{key}_scale"].dtype, tensors[f"{key}_scale"].shape) == (torch.float32, (*x.shape[:-1], 1))
    if name in STOCK:
        assert {key for key in tensors if "_scale" not in key} == tensors_in(folder.with_name(f"float_{name}")).keys()
    assert report.n_bytes[1] == sum(x.nbytes for x in tensors.values())
    ours = sksa_train.load_model(folder)
    assert ours.model.layers[0].self_attn.q_proj.weight.dtype == torch.int8
    assert 0 < error(ours(IDS[4:]).logits, model(IDS[4:]).logits) < 0.06


@pytest.mark.parametrize("name", ["Llama", "Qwen3"])
def test_compressed_tensors_loads_a_dense_export(name, exports, monkeypatch):
    pytest.importorskip("compressed_tensors")
    # Its loader fails beside a process group, which an earlier test's training leaves in this process.
    monkeypatch.setattr("compressed_tensors.distributed.utils._force_single_threaded", True)
    folder = exports[name][1]
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and type(theirs).__name__ == f"{name}ForCausalLM"
    ours, compared = sksa_train.load_model(folder), []

    def compare(module, inputs, out):
        own = ours.get_submodule(names[module])
        assert module.weight.equal(own.weight * own.weight_scale)
        x = inputs[0].flatten(0, 1)
        differences = own(ours.model.layers[0].mlp.arithmetic.operand(x, "torch")) - out.flatten(0, 1)
        # A negative peak is a tie, which the library rounds either way. Rounding no activation would give 0.005.
        compared.append(float((differences.norm(dim=1) / out.flatten(0, 1).norm(dim=1)).quantile(0.6)))

    names = {module: key for key, module in theirs.named_modules() if key.rpartition(".")[2] in PROJECTIONS}
    for module in names:
        module.register_forward_hook(compare)
    logits = theirs(IDS[4:]).logits
    assert len(compared) == 14 and max(compared) < 1e-5
    assert error(ours(IDS[4:]).logits, logits) < error(exports[name][0](IDS[4:]).logits, logits)


@pytest.mark.parametrize("name", FAMILIES)
def test_experts_that_compressed_tensors_unpacks_give_the_float_model(name, exports, tmp_path):
    """transformers' own classes refuse int8 experts, so they get the tensors after the library's decompression."""
    library = pytest.importorskip("compressed_tensors")
    model, folder, _ = exports[name]
    stated = library.QuantizationConfig.model_validate(config_of(folder)["quantization_config"])
    (scheme,), tensors = stated.config_groups.values(), tensors_in(folder)
    preset = library.quantization.preset_name_to_scheme("W8A8", ["Linear"])
    assert (scheme.weights, scheme.input_activations) == (preset.weights, preset.input_activations)
    compressor = library.compressors.BaseCompressor.get_value_from_registry(stated.format)
    for key in [key for key, x in tensors.items() if x.dtype == torch.int8]:
        stored = {"weight": tensors[key], "weight_scale": tensors.pop(f"{key}_scale")}
        tensors[key] = compressor.decompress(stored, scheme)["weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model.config.save_pretrained(tmp_path)
    unpacked = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert 0 < error(unpacked(IDS[4:]).logits, model(IDS[4:]).logits) < 0.05


def test_the_exported_runtime_needs_neither_this_package_nor_compressed_tensors(exports, tmp_path):
    folders = [exports[name][1] for name in (*FAMILIES, "sparse")]
    torch.save(IDS[4:], tmp_path / "ids.pt")
    script = Path(__file__).with_name("bare_int8_user.py")
    run([sys.executable, script, tmp_path, *folders], HF_MODULES_CACHE=str(tmp_path / "modules"), HF_HUB_OFFLINE="1")
    results = torch.load(tmp_path / "results.pt")
    for folder in folders:
        ours = sksa_train.load_model(folder)(IDS[4:]).logits
        assert error(results[str(folder)], ours) < 1e-4
    assert results["saved"].equal(results[str(folders[-1])])
    assert config_of(tmp_path / "saved")["quantization_config"] == config_of(folders[-1])["quantization_config"]


def test_a_lower_dtype_leaves_weights_and_scales_as_stored(exports):
    folder = exports["sparse"][1]
    wrapped = SksaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    for model in (wrapped, sksa_train.load_model(folder, torch.bfloat16)):
        for key, x in tensors_in(folder).items():
            if x.dtype == torch.int8 or key.endswith("_scale"):
                torch.testing.assert_close(model.get_parameter(key), x, rtol=0, atol=0)
        assert model(IDS[4:]).logits.dtype == torch.bfloat16


def test_the_report_is_true_to_the_files(exports):
    model, folder, report = exports["sparse"]
    ids, outputs, experts = IDS[4:], [], []
    for each in (model, sksa_train.load_model(folder)):
        experts.append(chosen := [])
        hooks = [
            each.model.layers[n].mlp.gate.register_forward_hook(lambda *x, to=chosen: to.extend(x[2].topk(2).indices))
            for n in (0, 3)
        ]
        outputs.append(each(ids, return_routes=True))
        [hook.remove() for hook in hooks]
    losses = [F.cross_entropy(x.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()) for x in outputs]
    assert report.perplexity == pytest.approx([float(x.exp()) for x in losses], rel=1e-5)
    # S-KSA has a fifth block of 4 behind its window of 8 from position 27 on, and DSA a 13th token from 12 on.
    blocks = [[*x.routes[1][:, 27:].flatten(0, 1), *x.routes[3][:, 12:].flatten(0, 1)] for x in outputs]
    for figure, (before, after) in ((report.blocks, blocks), (report.experts, experts)):
        changed = sum(len(set(old.tolist()) - set(new.tolist())) for old, new in zip(before, after, strict=True))
        assert figure == (changed, sum(map(len, before))) and changed
    card = (folder / "README.md").read_text()
    assert f"selected experts changed: {report.experts}" in card and "/home/me" not in card


def test_dead_channels_and_an_unseen_expert_get_finite_scales_and_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("sksa_train.hf.export.weights.SHARD_BYTES", 3000)
    model = with_outliers(layers="dense", num_hidden_layers=2, moe=MOE | {"layers": [0, 1], "top_k": 1})
    dense, sparse = model.model.layers
    dense.input_layernorm.weight[3] = dense.self_attn.q_proj.weight[5] = dense.mlp.up_proj.weight[2] = 0
    dense.mlp.down_proj.weight[:, 7] = sparse.mlp.experts.gate_up_proj[1] = sparse.mlp.experts.down_proj[1] = 0
    sparse.mlp.gate.weight[3] = sparse.mlp.gate.weight[2]  # the lower index wins every tie
    report = export_model(ModelSource(model), tmp_path, torch.float16, quantizer=TO_W8A8)
    assert report.unseen_experts == {1: [3]} and "(3 in layer 1)" in report.warning()
    tensors = tensors_in(tmp_path)
    assert all(x.isfinite().all() for x in tensors.values())
    assert all((x > 0).all() for key, x in tensors.items() if key.endswith("_scale"))
    assert {x.dtype for key, x in tensors.items() if ".experts." in key and key.endswith("weight")} == {torch.int8}
    assert error(sksa_train.load_model(tmp_path)(IDS[4:]).logits, model(IDS[4:]).logits) < 0.05


def test_a_wrong_int8_export_is_caught_and_leaves_nothing(exports, tmp_path, monkeypatch):
    def swapping_gate_and_up(piece, naming, shapes):
        gate, up, down = naming.per_expert
        return tensor_names.stored_pieces(piece, naming._replace(per_expert=(up, gate, down)), shapes)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="logits differ"):
        patch.setattr("sksa_train.hf.export.weights.stored_pieces", swapping_gate_and_up)
        export_model(open_source(exports["Mixtral"][1].with_name("float_Mixtral")), tmp_path / "a", quantizer=TO_W8A8)
    monkeypatch.setattr(writer, "write_int8_config", lambda *given: write_int8_config(*given) | {"rope_theta": 110.0})
    with pytest.raises(UserError, match="logits differ"):
        export_model(ModelSource(exports["sparse"][0]), tmp_path / "b", quantizer=TO_W8A8)
    assert not list(tmp_path.iterdir())


def test_an_int8_export_of_format_2_still_gives_its_sample():
    folder = Path(__file__).parents[1] / "hf" / "format_2_int8"
    sample = load_file(folder / "verification/sample.safetensors")
    logits = sksa_train.load_model(folder)(sample["input_ids"]).logits[:, sample["positions"]]
    # On another processor one activation may round the other way, and then later tokens differ by int8's noise.
    torch.testing.assert_close(logits[:, 0], sample["logits"][:, 0], rtol=0, atol=2e-4)
    assert error(logits, sample["logits"]) < 0.03


def test_a_reader_of_format_1_refuses_it(exports, monkeypatch):
    monkeypatch.setattr("sksa_train.families.family.FORMAT_VERSION", 1)
    with pytest.raises(UserError, match="upgrade sksa-train"):
        open_source(exports["Llama"][1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"dynamic": true', '"dynamic": false', r"input_activations\.dynamic is False"),
        ('"num_bits": 8', '"num_bits": 4', "num_bits is 4"),
        ('"compressed-tensors"', '"awq"', "quant_method is 'awq'"),
        ('"kv_cache_scheme": null', '"kv_cache_scheme": {"num_bits": 8}', "kv_cache_scheme"),
        ('"config_groups"', '"groups"', "group_0 is None"),
    ],
)
def test_other_quantisation_is_refused_by_name(old, new, message, exports, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of(exports["Llama"][1])).replace(old, new))
    with pytest.raises(UserError, match=message):
        open_source(tmp_path)


def test_int8_values_are_never_taken_for_floats_nor_floats_for_int8(exports, tmp_path):
    folder = exports["Llama"][1]
    tensors = tensors_in(folder)
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    save_file({key: x.float() for key, x in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="is not int8, though it has a scale"):
        sksa_train.load_model(tmp_path)
    edit_config(tmp_path, ["quantization_config"])
    save_file({key: x for key, x in tensors.items() if "_scale" not in key}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="is int8, and has no scale"):
        sksa_train.load_model(tmp_path)
