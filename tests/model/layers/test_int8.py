from dataclasses import replace

import pytest
import torch

from sksa_train.families.frequencies import scaled_frequencies
from sksa_train.families.recurrence import gated_delta_rule
from sksa_train.model.cache import Cache
from sksa_train.model.config import MoeConfig
from sksa_train.model.decoder import CausalLM
from sksa_train.model.layers.int8 import Int8Factory
from sksa_train.model.roles import named_tensors
from sksa_train.ops.int8.function import quantize_rows
from sksa_train.ops.runtime.launch import recording
from tests.model.reference import Reference
from tests.model.test_decoder import CONFIGS, WINDOWED, random_model
from tests.ops.reference import rounded_to_int8


def scale_name(name):
    return name + "_scale"


def int8_model(config):
    model = CausalLM(config, Int8Factory(scaled_frequencies, gated_delta_rule))
    weights = dict(named_tensors(random_model(config)))
    for name, parameter in named_tensors(model):
        if parameter.dtype == torch.int8:
            weights[name], weights[scale_name(name)] = quantize_rows(weights[name])
        parameter.data.copy_(weights[name])
    return model


class Int8Reference(Reference):
    """Rounds the input of whatever has a scale, and multiplies in fp64."""

    def __init__(self, model):
        stored = {name: x.detach().double() for name, x in named_tensors(model)}
        super().__init__(model.config, {name: x * stored.get(scale_name(name), 1) for name, x in stored.items()})

    def linear(self, name, x):
        return super().linear(name, rounded_to_int8(x) if f"{self.prefix}{name}.weight_scale" in self.weights else x)

    def into_experts(self, x):
        return rounded_to_int8(x)


def assert_agree_on_half_of_the_texts(found, expected, length=34):
    """About one text in five has a value so near a tie that the last bit decides it, and then all that follows."""
    errors = []
    for seed in range(8):
        tokens = torch.randint(50, (1, length), generator=torch.Generator().manual_seed(seed))
        with torch.no_grad():
            errors.append(float((found(tokens).cpu() - expected(tokens)).abs().max()))
        if sum(error < 3e-5 for error in errors) == 4:
            return
    pytest.fail(f"the logits differ by {errors}")


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_the_reference(name):
    model = int8_model(CONFIGS[name])
    assert_agree_on_half_of_the_texts(
        lambda x: model(x).logits[0], lambda x: Int8Reference(model)(x[0].tolist(), True)[0]
    )


def test_only_projections_and_experts_are_int8():
    own = [f"self_attn.{x}_proj{kind}.weight" for x in "qkv" for kind in ("", "_summary")]
    dense = [f"mlp.{x}_proj.weight" for x in ("gate", "up", "down")]
    expected = {*own, *dense, "self_attn.o_proj.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    expected |= {f"self_attn.{x}.weight" for x in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa")}
    expected |= {f"linear_attn.{x}.weight" for x in ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z", "out_proj")}
    expected |= {x.replace("mlp.", "mlp.shared_experts.") for x in dense}
    found = set()
    for config in CONFIGS.values():
        parameters = dict(CausalLM(config, Int8Factory(), torch.bfloat16).named_parameters())
        for name in [name for name, x in parameters.items() if x.dtype == torch.int8]:
            weight, scale = parameters.pop(name), parameters.pop(scale_name(name))
            assert (scale.dtype, scale.shape) == (torch.float32, (*weight.shape[:-1], 1))
            found.add(name.split(".", 3)[3])
        assert {x.dtype for x in parameters.values()} == {torch.bfloat16}
    assert found == expected


@pytest.mark.parametrize("name", ["own summary projections", "experts"])
def test_decoding_matches_one_pass(name):
    model = int8_model(CONFIGS[name])

    def in_steps(tokens):
        cache = Cache()
        return torch.cat([model(piece, cache=cache).logits for piece in tokens.split([21, *[1] * 13], 1)], 1)

    assert_agree_on_half_of_the_texts(in_steps, lambda x: model(x).logits)


@pytest.mark.parametrize("cast", [lambda x: x.to(torch.bfloat16), lambda x: x.half(), lambda x: x.type(torch.half)])
def test_casting_keeps_weights_and_scales(cast):
    model = int8_model(CONFIGS["experts"])
    before = {name: x.clone() for name, x in model.named_parameters()}
    kept = {name for name, x in before.items() if x.dtype == torch.int8 or name.endswith("_scale")}
    for name, parameter in cast(model).named_parameters():
        if name in kept:
            torch.testing.assert_close(parameter, before[name], rtol=0, atol=0)
        else:
            assert parameter.element_size() == 2
    logits = model(torch.arange(20)[None]).logits
    assert logits.element_size() == 2 and logits.isfinite().all()
    assert all(x.is_meta for x in model.to("meta", torch.float32).parameters())


def test_backward_is_refused():
    logits = int8_model(CONFIGS["experts"])(torch.arange(20)[None]).logits
    with pytest.raises(RuntimeError, match="an int8 model has no gradients"):
        logits.sum().backward()


@pytest.mark.parametrize("backend", ["triton"])
def test_the_kernels_match_their_twins_in_a_whole_model(backend, device):
    config = replace(CONFIGS["own summary projections"], num_hidden_layers=2, layers=("cksa", "sksa"))
    config = replace(config, moe=MoeConfig(experts=3, intermediate_size=12, layers=(1, 0)))
    model, twin = int8_model(config).to(device), int8_model(config)
    assert_agree_on_half_of_the_texts(lambda x: model(x.to(device), backend=backend).logits, lambda x: twin(x).logits)


def test_the_kernels_take_gemmas_norms_and_activation(backend, device):
    config = replace(CONFIGS[WINDOWED], num_hidden_layers=1, layers="dense", sliding_window=5)
    model, twin = int8_model(config).to(device), int8_model(config)
    assert_agree_on_half_of_the_texts(lambda x: model(x.to(device), backend=backend).logits, lambda x: twin(x).logits)


def test_on_a_device_each_input_is_rounded_once_and_nothing_waits():
    """A meta tensor has no value to wait for, so asking for one raises."""
    with torch.device("meta"):
        model = CausalLM(replace(CONFIGS["experts"], layers="dense"), Int8Factory(), torch.bfloat16)
    with recording() as launches, torch.no_grad():
        model(torch.zeros(1, 64, dtype=torch.long, device="meta"))
    attention = ["norm_quantize", *["int8_product"] * 3, "query_tile", "quantize", "int8_product", "norm_quantize"]
    mlp = ["int8_product", "int8_product", "swiglu_quantize", "int8_product"]
    experts = ["top_experts", "sort_slots", "int8_product", "swiglu_quantize", "int8_product", "weighted_sum"]
    assert [x.kernel.__name__.removesuffix("_kernel") for x in launches] == (attention + experts) * 2 + attention + mlp
