import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import sksa_train
from sksa_train.errors import UserError
from sksa_train.hf.export import writer
from sksa_train.hf.export.config import write_config
from sksa_train.hf.export.runtimes import KSA, loadable_by
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.sources import open_source
from tests.hf.ksa_validator import broken_rules
from tests.hf.models import CONFORMANCE, ModelSource, config_with, random_ids, random_model

FOR_KSA = {"layers": ["cksa", "sksa"], "num_hidden_layers": 2, "num_key_value_heads": 4}
FROM_BACKBONE = {"block_size": 8, "qk_source": "backbone", "v_source": "backbone"}
EXPERTS = {"experts": 4, "top_k": 2, "intermediate_size": 16}
ROPES = [
    {"theta": 5000.0},
    {"type": "linear", "factor": 2.0},
    {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "beta_fast": 8.0},
    {"type": "llama3", "factor": 4.0, "original_max_position_embeddings": 32},
]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("tied", [False, True])
def test_shards_hold_the_weights_in_the_dtype_asked_for_with_a_true_sample(tied, tmp_path, monkeypatch):
    monkeypatch.setattr("sksa_train.hf.export.weights.SHARD_BYTES", 20_000)
    model = random_model(tie_word_embeddings=tied, attention_bias=True)
    export_model(ModelSource(model), tmp_path, torch.bfloat16)
    shards = [load_file(path) for path in tmp_path.glob("*.safetensors")]
    assert len(shards) > 2 and all(sum(x.nbytes for x in shard.values()) <= 20_000 for shard in shards)
    assert {x.dtype for shard in shards for x in shard.values()} == {torch.bfloat16}
    assert any("lm_head.weight" in shard for shard in shards) != tied == config_of(tmp_path)["tie_word_embeddings"]
    sample = load_file(tmp_path / "verification/sample.safetensors")
    out = model.bfloat16().float()(sample["input_ids"], return_routes=True)
    torch.testing.assert_close(sample["logits"], out.logits[:, sample["positions"]])
    for layer, routes in out.routes.items():
        assert sample[f"routes.{layer}"].equal(routes[:, sample["positions"]])
        assert routes[0, -1, -1] >= routes.shape[2], "the indexer had a choice"


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope.get("type", "default"))
def test_rope_reaches_stock_transformers_and_the_wrapper(rope, tmp_path):
    ids, is_qwen = random_ids(1, 70), rope.get("type") != "llama3"
    dense = random_model(layers="dense", num_hidden_layers=1, rope=rope, qk_norm=is_qwen)
    export_model(ModelSource(dense), tmp_path / "dense")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", trust_remote_code=False)
    assert stock.config.model_type == ("qwen3" if is_qwen else "llama") and not list(tmp_path.glob("dense/*.py"))
    torch.testing.assert_close(stock(ids).logits, dense(ids).logits, rtol=0, atol=2e-4)
    file = config_of(tmp_path / "dense")  # transformers 4 reads these two keys alone
    assert file["rope_theta"] == dense.config.rope.theta
    assert file.get("rope_scaling", {}).get("rope_type") == rope.get("type")
    export_model(ModelSource(random_model(**FOR_KSA, rope=rope)), tmp_path / "sparse")
    assert open_source(tmp_path / "sparse").config.rope == dense.config.rope


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"rope_theta": 101.0}, "logits differ"),
        ({"sksa_indexer_rope_dim": 2}, "differ"),
        ({"attention_bias": True}, "missing_keys"),
    ],
)
def test_a_wrong_export_is_caught_and_leaves_nothing(mistake, message, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "write_config", lambda config: write_config(config) | mistake)
    with pytest.raises(UserError, match=message):
        export_model(ModelSource(random_model(**FOR_KSA)), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_an_export_of_format_1_still_gives_its_sample():
    folder = Path(__file__).with_name("format_1")
    sample = load_file(folder / "verification/sample.safetensors")
    out = sksa_train.load_model(folder)(sample.pop("input_ids"), return_routes=True)
    results, positions = {f"routes.{n}": x for n, x in out.routes.items()}, sample.pop("positions")
    results = {name: x[:, positions] for name, x in (results | {"logits": out.logits}).items()}
    torch.testing.assert_close(results, sample, rtol=0, atol=2e-4)


def test_refusals_lose_nothing(tmp_path):
    (tmp_path / "mine").write_text("kept")
    with pytest.raises(UserError, match="already exists"):
        export_model(ModelSource(random_model()), tmp_path)
    with pytest.raises(UserError, match=r"mix_coeff is 0\.5.*stage with `anneal_steps`"):
        export_model(ModelSource(random_model(summary={"mix_coeff": 0.5})), tmp_path / "out")
    with pytest.raises(UserError, match="no DSA layers"):
        export_model(ModelSource(random_model()), tmp_path / "out", for_ksa=True)
    too_large = random_model(**FOR_KSA)
    too_large.model.norm.weight.fill_(1e6)
    with pytest.raises(UserError, match="not finite"):
        export_model(ModelSource(too_large), tmp_path / "out", torch.float16)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"max_position_embeddings": 509, "sksa": {"block_size": 2, "budget": 2, "sink_tokens": 0, "rope_dim": 0}},
        {"layers": "sksa", "sksa": FROM_BACKBONE | {"key_source": "input_summary", "local_window": 1}},
    ],
)
def test_every_sksa_config_passes_the_validator(changes):
    file = write_config(config_with(**changes))
    assert broken_rules(file) == []
    assert broken_rules(file | {"mix_coeff": 0.1, "max_position_embeddings": 513}) == [2, 12]


def test_only_the_runtimes_own_code_loads_a_ksa_target(tmp_path, monkeypatch):
    """The stand-in declares its config as KSA's `modeling_qwen3.py` does."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    out, load = tmp_path / "out", transformers.AutoModelForCausalLM.from_pretrained
    export_model(ModelSource(random_model(**FOR_KSA | {"layers": ["ksa", "full"]})), out, for_ksa=True)
    assert not hasattr(transformers, config_of(out)["architectures"][0]), "serving engines choose by this name"
    with pytest.raises(ValueError, match="trust_remote_code"):
        load(out, trust_remote_code=False)
    (out / "modeling_qwen3.py").write_text(
        "import transformers\n"
        "class Qwen3ForCausalLM(transformers.Qwen3ForCausalLM):\n"
        "    config: transformers.Qwen3Config\n"
    )
    model, report = load(out, trust_remote_code=True, output_loading_info=True)
    assert type(model).__module__.endswith("modeling_qwen3") and not any(report.values())
    assert isinstance(model.config, transformers.Qwen3Config) and model.config.summary_chunk_size == 8


@pytest.mark.parametrize("changes", [FOR_KSA, {"layers": "dense"}, {"layers": "dense", "moe": EXPERTS}])
def test_activations_that_overflow_the_exports_dtype_are_refused(changes, tmp_path):
    model = random_model(**changes | {"num_hidden_layers": 2})
    for name, parameter in model.model.layers[1].mlp.named_parameters():
        parameter *= 1 if name == "gate.weight" else 60
    assert model(random_ids(1, 48)).logits.isfinite().all()
    with pytest.raises(UserError, match="not finite in float16; use --dtype bfloat16"):
        export_model(ModelSource(model), tmp_path / "out", torch.float16)
    export_model(ModelSource(model), tmp_path / "out", torch.bfloat16)
    export_model(ModelSource(random_model(**changes | {"num_hidden_layers": 2})), tmp_path / "tame", torch.float16)


def test_the_ksa_target_writes_the_published_config(tmp_path):
    (case,) = (path for path in CONFORMANCE if path.name == "sksa_block4_paper")
    export_model(open_source(case), tmp_path, for_ksa=True)
    ours, published = config_of(tmp_path), config_of(case)
    assert broken_rules(ours) == [] and [path.name for path in tmp_path.glob("*.py")] == ["configuration_for_ksa.py"]
    assert ours["auto_map"]["AutoModelForCausalLM"] == "modeling_qwen3.Qwen3ForCausalLM"
    speed_only = ("query_block_size", "pool_block_size", "scorer_backend", "transformers_version")
    patterns = ("layer_freq", "sliding_chunk_num", "pool_group_size")
    unread = ("model_type", "architectures")
    plain = {key: value for key, value in published.items() if not key.endswith(speed_only + patterns + unread)}
    assert {key: ours.get(key) for key in plain} == plain
    ids = load_file(case / "expected.safetensors")["input_ids"]
    assert sksa_train.load_model(tmp_path)(ids).logits.equal(sksa_train.load_model(case)(ids).logits)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
        ({"head_dim": 16}, "hidden_size"),
        ({"sksa": {"sink_tokens": 4}}, "8 sink tokens"),
        ({"summary": {"window_chunks": 0}}, "at least 1"),
        ({"layers": "ksa", "summary": {"window_chunks": (1, 2)}}, "as Full layers"),
        ({"layers": "ksa", "summary": {"chunk_size": 4}}, "chunk_size"),
        ({"qk_norm": False}, "Qwen3 backbone"),
        ({"rope": ROPES[1]}, "RoPE scaling"),
        ({"layers": "dense"}, "summary rows"),
    ],
)
def test_what_the_ksa_runtime_would_reject_or_misread_is_named(changes, reason):
    assert loadable_by(config_with(**FOR_KSA))[KSA] is None
    assert reason in loadable_by(config_with(**FOR_KSA | changes))[KSA]
