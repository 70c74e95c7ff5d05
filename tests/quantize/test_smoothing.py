"""Smoothing must change nothing before rounding, and must pay off after it."""

import pytest
import torch

from sksa_train.errors import UserError
from sksa_train.hf.load import build_model
from sksa_train.model.roles import declared_roles
from sksa_train.quantize import smoothing
from sksa_train.quantize.report import Sample
from sksa_train.quantize.smoothing import calibrate, channel_scales
from sksa_train.quantize.w8a8 import Samples, SmoothedSource, count_changed, quantize
from tests.hf.models import ModelSource, random_ids, random_model
from tests.hf.test_export import FROM_BACKBONE

MOE = {"experts": 4, "top_k": 2, "intermediate_size": 16, "layers": [1, 0, 0, 1, 0]}
# Summary rows are all alike in the first layer, so what reads them comes later.
EVERY_KIND = {"layers": ["ksa", "sksa", "cksa", "dsa", "full"], "moe": MOE}
SKSA, CKSA = ({"layers": ["full", kind], "num_hidden_layers": 2} for kind in ("sksa", "cksa"))
VARIANTS = {
    "every kind": EVERY_KIND | {"attention_bias": True, "mlp_bias": True},
    "Gemma": SKSA | {"zero_centered_norms": True, "output_norms": True, "hidden_act": "gelu_pytorch_tanh"},
    "scalar pooling": CKSA | {"summary": {"pooling": "scalar", "mix_coeff": 0.5}},
    "input summary": SKSA | {"sksa": FROM_BACKBONE | {"key_source": "input_summary"}},
    "backbone attention": SKSA | {"sksa": FROM_BACKBONE | {"include_summary": True}},
    "backbone values": SKSA | {"sksa": {"v_source": "backbone", "block_size": 8, "include_summary": True}},
}
IDS = random_ids(6, 64)
SAMPLES = Samples(Sample(IDS[:4], "some"), Sample(IDS[4:], "other"))


def with_outliers(**changes):
    """As in trained models, a few channels of each norm and MLP are far louder than the rest, and read more weakly."""
    model = random_model(**changes)
    for name, x in model.named_parameters():
        if name.endswith("layernorm.weight"):
            x[::8] *= 30
        elif name.endswith(("down_proj", "mlp.down_proj.weight")):
            x[..., ::8] /= 30
        elif x.dim() > 1 and ".layers." in name and not any(part in name for part in ("o_proj", "key_proj", "bias")):
            x[..., ::8] /= 30 if x.shape[-1] == model.config.hidden_size else 1
            if name.endswith("mlp.up_proj.weight"):
                x[::8] *= 30
            elif name.endswith("gate_up_proj"):
                x[:, 1, ::8] *= 30
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_smoothed_model_gives_the_same_bits_even_from_bf16_weights(variant):
    model = with_outliers(**VARIANTS[variant]).bfloat16().float()
    source = SmoothedSource(ModelSource(model), torch.bfloat16, calibrate(model, IDS[:4], torch.bfloat16), int8=False)
    smoothed = build_model(source, torch.bfloat16).float()
    for name, x in model.named_parameters():
        if name.endswith(("layernorm.weight", "mlp.down_proj.weight", "experts.down_proj")):
            assert not smoothed.get_parameter(name).equal(x), name
    before, after = (vars(x(IDS[4:], return_routes=True)) for x in (model, smoothed))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@pytest.mark.parametrize("forgotten", ["meta_pool_scorer", "sksa_indexer.chunk_k_proj", "indexer.weights_proj", "gate"])
def test_a_reader_that_is_not_compensated_stops_the_export(forgotten, monkeypatch):
    def all_but_one(block):
        return {name: role for name, role in declared_roles(block).items() if name != f"{forgotten}.weight"}

    monkeypatch.setattr(smoothing, "declared_roles", all_but_one)
    with pytest.raises(UserError, match=r"smoothing changed the model's .* before any rounding"):
        quantize(ModelSource(with_outliers(**EVERY_KIND)), torch.float32, SAMPLES)


def test_smoothing_bounds_the_change_in_logits_blocks_and_experts():
    model = with_outliers(**EVERY_KIND)
    expected, results = model(IDS[4:]).logits, []
    for samples in (SAMPLES, SAMPLES._replace(calibration=None)):
        source, report = quantize(ModelSource(model), torch.float32, samples)
        errors = (build_model(source, torch.float32)(IDS[4:]).logits - expected).norm(dim=2) / expected.norm(dim=2)
        results.append(
            [float(errors.median().detach()), *(x.changed / x.total for x in (report.blocks, report.experts))]
        )
    for smoothed, plain in zip(*results, strict=True):
        assert 0 < smoothed < min(0.1, plain / 4)


def test_scales_balance_peaks_against_weights_and_leave_dead_channels():
    peaks = torch.tensor([1.0, 1.0, 1.0, 64.0, 1.0, 1e-9, 1e30, 0.0, 1.0])
    weights = torch.tensor([[1.0, 1.0, 1.0, 1.0, 4.0, 1.0, 1.0, 1.0, 0.0]])
    assert channel_scales(5 * peaks, [weights, weights]).tolist() == [1, 1, 1, 8, 1 / 2, 1 / 4, 256, 1, 1]
    assert channel_scales(0 * peaks, [weights]).tolist() == [1] * 9


def test_a_choice_counts_as_changed_only_if_it_is_no_longer_made():
    before, after = torch.tensor([[0, 1, 2], [4, 5, 6], [7, 8, 9]]), torch.tensor([[2, 0, 1], [3, 4, 5], [0, 1, 2]])
    assert count_changed({0: before, 3: before}, {0: after, 3: before}) == (4, 18)
