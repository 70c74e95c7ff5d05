"""Every bundled recipe, scaled down by overrides. `smoke` has tests of its own."""

import math

import pytest
import torch

import sksa_train
from sksa_train.families.registry import is_stock
from sksa_train.hf.sources import open_source
from sksa_train.recipe.loading import bundled_recipes, load_recipe
from sksa_train.train.logging.metrics import read_metrics
from sksa_train.train.planning.job import plan_job
from sksa_train.train.sizing.layouts import USABLE_SHARE, recipe_layout
from sksa_train.train.sizing.needs import Needs
from tests.families.cases import CASES, save_random, write_config
from tests.hf.test_import import SIZES, save
from tests.hf.test_moe import FAMILIES
from tests.train.jobs import train_here, write_random_corpus

HYBRID = {"cksa", "sksa"}
# The layer kinds at the end, and billions of tokens at full size.
EXPECTED = {
    "demo": (HYBRID, 0),
    "moe_demo": (HYBRID, 0),
    "ksa_1_9b": ({"ksa", "full"}, 338),
    "ksa_1_9b_v2": (HYBRID, 29),
    "qwen3_4b_sksa_128k": (HYBRID, 114),
    "qwen3_4b_sksa_128k_20b": (HYBRID, 20),
    "qwen3_30b_a3b_sksa_128k": (HYBRID, 114),
    "llama3_8b_dsa_128k": ({"dsa"}, 946),
    "qwen3_4b_dsa_32k": ({"dsa"}, 12),
    "smollm2_135m_sksa": ({"sksa"}, 0),
    "glm_4_7_flash_dsa": ({"dsa"}, 12),
    "deepseek_v32_continue": ({"dsa"}, 10),
    "qwen3_5_9b_dsa": ({"dsa", "recurrent"}, 12),
    "sft": ({"dsa"}, 0),
    "smollm2_135m_dsa": ({"dsa"}, 0),
    "smollm2_135m_cksa": ({"cksa", "full"}, 0),
}
SMALL = [
    *(
        "seq_len=64",
        "batch_size=1",
        "micro_batch_size=1",
        "parallel.cp=1",
        "parallel.ep=1",
        "parallel.tp=1",
        "tokenizer=null",
        "dtype=float32",
        "eval.samples=1",
        "wandb.mode=disabled",
    ),
    *("model.summary.window_chunks=1", "model.summary.group_size=2", "compile=false"),
    *(f"model.{kind}.{setting}" for kind in ("sksa", "dsa") for setting in ("budget=16", "local_window=8")),
    *(f"stages.*.{setting}" for setting in ("seq_len=null", "batch_size=null", "warmup=0", "decay=0")),
]
TINY = SIZES | {"vocab_size": 97, "num_hidden_layers": 4}


@pytest.mark.parametrize(
    ("name", "world_size"), [("glm_4_7_flash_dsa", 32), ("deepseek_v32_continue", 512), ("qwen3_5_9b_dsa", 8)]
)
def test_a_recipe_fits_the_gpus_that_it_names(name, world_size, tmp_path):
    write_config(tmp_path, CASES[load_recipe(name).init.rpartition("/")[2]].published)
    job = plan_job(load_recipe(name, [f"init={tmp_path}"]))
    assert Needs(job, torch.device("cuda")).peak_memory(recipe_layout(job, world_size)) < USABLE_SHARE * 80 * 2**30
    assert is_stock(job.final_config) == bool(job.final_config.mla)


def scaled_down(name, folder):
    recipe = load_recipe(name)
    overrides = [*SMALL, f"output_dir={folder / name}"]
    for stage in recipe.stages:
        overrides += [f"stages.{stage.name}.steps=1"] * bool(stage.steps)
        overrides += [f"stages.{stage.name}.anneal_steps=1"] * bool(stage.anneal_steps)
    if not recipe.init:
        return overrides + [f"model.{key}={value}" for key, value in TINY.items()]
    if name == "sft":
        return [*overrides, f"init={folder / 'smollm2_135m_dsa/export'}"]
    if recipe.init.startswith("runs/"):
        return [*overrides, f"init={folder / recipe.init.removeprefix('runs/')}"]
    if case := CASES.get(recipe.init.rpartition("/")[2]):
        save_random(folder / "dense", case.file)
        return [*overrides, f"init={folder / 'dense'}", "model.indexer_layers=1"]
    family, depth = "Qwen3" if "Qwen" in recipe.init else "Llama", 30 if name == "smollm2_135m_cksa" else 4
    family += "Moe" * ("A3B" in recipe.init)
    save(folder / "dense", family, **TINY | FAMILIES.get(family, {}) | {"num_hidden_layers": depth})
    return [*overrides, f"init={folder / 'dense'}"]


@pytest.mark.parametrize("name", sorted(set(bundled_recipes()) - {"smoke", "ksa_1_9b"}))
def test_it_runs_to_the_model_that_it_promises(name, tmp_path, capsys):
    # A stage has one sample here, which must be long enough to learn from.
    corpus = [f"data.{key}={write_random_corpus(tmp_path / key, [2**14])}" for key in ("train", "held_out")]
    for each in {"ksa_1_9b_v2": ["ksa_1_9b"], "sft": ["smollm2_135m_dsa"]}.get(name, []) + [name]:  # noqa: RUF005
        recipe, (kinds, billions) = load_recipe(each), EXPECTED[each]
        tokens = sum(
            x.steps * (x.seq_len or recipe.seq_len) * (x.batch_size or recipe.batch_size) for x in recipe.stages
        )
        assert round(tokens / 1e9) == billions
        assert train_here(each, *scaled_down(each, tmp_path), *corpus)
        lines = read_metrics(tmp_path / each)
        assert [line["stage"] for line in lines] == [stage.name for stage in recipe.stages if stage.steps]
        assert all(0 < line["grad_norm"] < math.inf for line in lines)
        assert sksa_train.load_model(tmp_path / each).config.kinds == kinds
    assert (tmp_path / name / "export").exists() == (name != "smollm2_135m_cksa")
    if name == "smollm2_135m_cksa":
        assert "no export: model.summary.mix_coeff is 1" in capsys.readouterr().out
        go_on = ["stages=[{name: anneal, steps: 1, anneal_steps: 1, lr: 0.001}]", "model={}", f"init={tmp_path / name}"]
        assert train_here(name, *SMALL, *corpus, *go_on, f"output_dir={tmp_path / 'annealed'}")
        before, after = (open_source(tmp_path / x).config for x in (name, "annealed/export"))
        assert (before.summary.mix_coeff, after.summary.mix_coeff, after.kinds) == (1, 0, kinds)
