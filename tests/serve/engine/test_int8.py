from functools import partial
from pathlib import Path

import pytest
import torch

import sksa_train
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.sources import open_source
from sksa_train.model.cache import Cache
from sksa_train.quantize.calibration import choose_samples
from sksa_train.quantize.w8a8 import quantize
from tests.hf.models import RECURRENT
from tests.serve.engine.engines import engine, export, prompt_log_probabilities, served_model


@torch.no_grad()
def sampled_text(model, n_documents, length):
    """The model's own, which any other model would find far less likely."""
    cache, generator = Cache(), torch.Generator().manual_seed(0)
    ids = [torch.randint(model.config.vocab_size, (n_documents, 1), generator=generator)]
    while len(ids) < length:
        ids.append(model(ids[-1], cache=cache).logits[:, 0].softmax(1).multinomial(1, generator=generator))
    return torch.cat(ids, 1)


def assert_our_perplexity(folder, author, **options):
    """vLLM rounds rows to 127 steps and we to 127.5, which changes some routes and experts. So it takes many tokens."""
    model, ids = sksa_train.load_model(folder), sampled_text(sksa_train.load_model(author), 400, 80)
    with engine(folder, max_num_batched_tokens=2000, max_num_seqs=32, **options) as llm:
        served = prompt_log_probabilities(llm, ids)
        assert options or torch.int8 in {x.dtype for x in served_model(llm).parameters()}
    with torch.no_grad():
        ours = model(ids[:, :-1]).logits.log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
    assert abs((ours - served).mean().expm1()) < 0.005


def assert_quantises_and_serves(source, folder, **options):
    """The text is the floating-point model's, since either int8 model's own would favour it."""
    opened = open_source(source)
    samples = choose_samples(opened, None, (), "text", False, lambda _: None)
    export_model(opened, folder, verify=False, quantizer=partial(quantize, samples=samples))
    assert_our_perplexity(folder, source, **options)


@pytest.mark.parametrize("options", [{}, {"tensor_parallel_size": 2}], ids=["one rank", "two ranks"])
def test_every_kind(every_kind, options, tmp_path):
    assert_quantises_and_serves(every_kind, tmp_path / "int8", **options)


def test_recurrent_layers_sink_logits_and_experts_with_biases(tmp_path):
    moe = {"experts": 4, "intermediate_size": 32, "layers": [0, 0, 1, 0], "bias": True, "swiglu_limit": 1}
    source = export(tmp_path / "float", **RECURRENT, sink_logits=True, moe=moe)
    assert_quantises_and_serves(source, tmp_path / "int8")


def test_a_released_export():
    folder = Path(__file__).parents[2] / "hf/format_2_int8"
    assert_our_perplexity(folder, folder)


@pytest.mark.parametrize("experts", [0, 4])
def test_a_dense_export(experts, tmp_path):
    moe = {"experts": experts, "intermediate_size": 8 * experts}
    source = export(tmp_path / "float", layers="dense", num_hidden_layers=2, moe=moe)
    assert_quantises_and_serves(source, tmp_path / "int8")
