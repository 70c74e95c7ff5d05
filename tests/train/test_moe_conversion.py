"""From a checkpoint that transformers wrote, through every kind of stage, to an export that it loads."""

import json
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import sksa_train
from sksa_train.data.corpus import write_corpus
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.remote_code.modeling_sksa import SksaForCausalLM
from sksa_train.hf.sources import open_source
from sksa_train.train.logging.metrics import read_metrics
from tests.hf.test_moe import save_moe
from tests.train.jobs import EVERY_KIND, stored_tensors, train_here

INDEXER = {"budget": 16, "local_window": 8, "heads": 2, "head_dim": 20, "query_rank": 40, "rope_dim": 4}
SUMMARY = {"window_chunks": 1, "group_size": 2, "mix_coeff": 1}
STAGES = {
    "dense": {"losses": {"lm": 1, "balance": 0.01}},
    "distill": {
        "model": {"layers": ["full", "ksa", "full"], "summary": SUMMARY},
        "train": ["summary"],
        "losses": {"lm": 1, "distill_logits": 5, "distill_attention": 5},
    },
    "anneal": {"anneal_steps": 1, "losses": {"lm": 1, "balance": 0.01}},
    "compress": {"model": {"layers": ["full", "cksa", "full"]}, "train": ["pooling"], "losses": {"compress": 5}},
    "warmup": {
        "model": {"layers": ["sksa", "cksa", "dsa"]} | dict.fromkeys(("sksa", "dsa"), INDEXER | {"start": "backbone"}),
        "losses": {"kl": 1},
    },
    "sparse": {"attention": "sparse", "losses": {"lm": 1, "kl": 1, "balance": 0.01}},
}


@pytest.mark.parametrize(("family", "options"), [("Mixtral", {}), ("Qwen3Moe", {"mlp_only_layers": [0]})])
def test_a_published_model_goes_through_every_stage(family, options, tmp_path):
    theirs, run = save_moe(tmp_path / "model", family, num_hidden_layers=3, **options), tmp_path / "run"
    tokens = np.resize(np.random.default_rng(0).integers(0, 61, 64), 64 * 100 + 1)  # every sample is the same
    write_corpus(tmp_path / "text", [tokens], 61)
    stages = [{"name": name, "steps": 1, "lr": 0.01} | stage for name, stage in STAGES.items()]
    settings = [f"init={tmp_path / 'model'}", f"data.train={tmp_path / 'text'}", f"output_dir={run}", "model={}"]
    assert train_here(EVERY_KIND, *settings, "seq_len=64", "batch_size=1", f"stages={json.dumps(stages)}")

    lines, ids = read_metrics(run), torch.tensor(tokens[None, :64])
    out = theirs(ids)
    assert lines[0]["lm_loss"] == pytest.approx(F.cross_entropy(out.logits[0], torch.tensor(tokens[1:65])).item(), 1e-5)
    assert [line["stage"] for line in lines] == list(STAGES) and all(line["grad_norm"] > 0 for line in lines)
    weights = [stored_tensors(run, step) for step in range(1, len(STAGES) + 1)]
    for name in ("gate.weight", "experts.gate_up_proj", "experts.down_proj"):
        values = [x[f"model.layers.2.mlp.{name}"] for x in weights]
        assert [not a.equal(b) for a, b in pairwise(values)] == [False, True, False, False, True]

    model, report = SksaForCausalLM.from_pretrained(run / "export", output_loading_info=True)
    assert not any(report.values()) and model.model.config.expert_layers == ((1, 2) if options else (0, 1, 2))
    torch.testing.assert_close(model(ids).logits, sksa_train.load_model(run)(ids).logits)

    export_model(open_source(run / "checkpoints/step_00000001"), tmp_path / "stock")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "stock")
    expected = sksa_train.load_model(run / "checkpoints/step_00000001")(ids).logits
    assert type(stock) is type(theirs) and not torch.allclose(expected, out.logits, atol=1e-3)
    torch.testing.assert_close(stock(ids).logits, expected, rtol=0, atol=5e-5)
