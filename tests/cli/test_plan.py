"""`sksa-train plan`, as a user reads it."""

import re
from itertools import takewhile

import pytest
import torch
import transformers
import yaml
from typer.testing import CliRunner

from sksa_train.cli.app import app
from sksa_train.cli.plan_report import plan_report
from sksa_train.recipe.loading import load_recipe
from sksa_train.train.planning.job import plan_job
from sksa_train.train.sizing.layouts import USABLE_SHARE, best_layouts
from sksa_train.train.sizing.needs import Layout, Needs
from tests.parallel.published import MODEL, published_job
from tests.train.jobs import write_random_corpus


def plan(tmp_path, job, *arguments):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(job.recipe.model_dump(mode="json")))
    result = CliRunner().invoke(app, ["plan", str(tmp_path / "recipe.yaml"), *arguments], catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


def test_a_4b_model_is_planned_from_its_config_alone(tmp_path):
    sizes = {key: value for key, value in MODEL.items() if key != "summary"}
    config = transformers.Qwen3Config(**sizes, num_hidden_layers=36, tie_word_embeddings=True)
    config.save_pretrained(tmp_path / "qwen")
    with torch.device("meta"):
        parameters = transformers.Qwen3ForCausalLM(config).num_parameters()
    settings = [f"init={tmp_path / 'qwen'}", "model={}", f"output_dir={tmp_path / 'run'}", "stages.only.steps=100"]
    output = plan(tmp_path, published_job(["dense"]), *settings, "--world-size", "32", "--card-gib", "40")
    assert re.search(rf"only +100 +32 x 131072 +419M +{parameters / 1e9:.2f}B +{parameters / 1e9:.2f}B", output)
    assert "not read: " in output and "absent.bin" in output and "transformers: yes" in output
    assert "dp 32, cp 1, tp 1, ZeRO-2, in bfloat16: does NOT fit 40.0 GiB" in output
    assert re.search(rf"only +{2 * parameters / 2**30:.1f} GiB", output)
    rows = re.findall(r"cp=(\d+) parallel.tp=(\d+) parallel.zero=\d +(\d+) +([\d.]+) GiB +([\d.]+) GiB", output)
    assert len(rows) == 5 and sorted(rows, key=lambda row: float(row[4])) == rows
    assert all(int(cp) * int(tp) * int(dp) == 32 and float(memory) <= 36 for cp, tp, dp, memory, _ in rows)
    assert not (tmp_path / "run").exists()


def test_data_and_impossible_layouts_are_explained(tmp_path):
    corpus = write_random_corpus(tmp_path / "corpus", [100] * 10 + [9000])
    job = published_job(["dsa"], 8192, batch_size=2, data={"train": corpus})
    output = plan(tmp_path, job, "parallel.cp=2", "--world-size", "3", "--card-gib", "1")
    # 0.9 of tokens are in the long document, 1 - 2048/9000 of those far enough into it, and 3/4 into their sample.
    assert "(2,048) at seq_len 8,192: 52.1%" in output and "most repeated corpus: 1.64" in output
    assert "cannot run on 3 GPU(s): parallel.tp x parallel.cp is 1 x 2" in output
    assert "No layout fits 1.0 GiB" in output


def test_the_recipe_for_qwen3_30b_a3b_fits_32_h100s(tmp_path):
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)  # the other defaults are its sizes
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config)
    job = plan_job(load_recipe("qwen3_30b_a3b_sksa_128k", [f"init={tmp_path}"]))
    sections = plan_report(job, 32, 80 * 2**30, 8)  # the search, which is slow, comes after these
    output = "\n".join(takewhile(lambda section: not section.startswith("Sent"), sections))
    assert re.search(rf"extend_128k .* {model.num_parameters() / 1e9:.1f}B +30.5B", output)
    total, active = map(float, re.search(r"([\d.]+)B of ([\d.]+)B parameters are active", output).groups()[::-1])
    assert total - active == pytest.approx(48 * 120 * 3 * 2048 * 768 / 1e9, abs=0.06)
    assert "dp 4, cp 8, tp 1, ep 8, ZeRO-1, in bfloat16: fits 80.0 GiB" in output


@pytest.mark.parametrize(("card_gib", "experts"), [(5, 0), (12, 0), (12, 6)])
def test_the_search_finds_the_best_of_all_layouts(card_gib, experts):
    model = {"vocab_size": 8192, "moe": {"experts": experts, "intermediate_size": 512 * experts}}
    needs = Needs(published_job(["dense"] * 4, 16384, model=model, batch_size=4), torch.device("cuda"))
    everything = [
        Layout(dp, cp, tp, zero, ep)
        for dp, cp, tp in ((4, 2, 1), (2, 4, 1), (1, 8, 1), (4, 1, 2), (2, 2, 2), (1, 4, 2), (2, 1, 4), (1, 2, 4))
        for zero, ep in [(2, 1), (1, 1), (3, 1)] + [(2, 2), (1, 2)] * bool(experts)
    ]
    fitting = [layout for layout in everything if needs.peak_memory(layout) <= USABLE_SHARE * card_gib * 2**30]
    expected = {}
    for layout in sorted(fitting, key=lambda x: (bool(experts) and x.zero == 3, needs.mean_traffic(x))):
        expected.setdefault(layout._replace(zero=0), layout)
    found = best_layouts(needs, 8, 4, card_gib * 2**30, 2)
    assert len(expected) > 2 and found == list(expected.values())[:2]
    assert any(layout.ep > 1 for layout in found) == bool(experts)
