"""Every tensor has a declared role, and a buffer goes wherever weights go."""

import pytest
import torch

import sksa_train
from sksa_train.model.decoder import CausalLM
from sksa_train.model.feed_forward.mlp import MLP
from sksa_train.model.layers.int8 import Int8Factory
from sksa_train.model.roles import Role, declare, tensors_with_roles
from sksa_train.model.tensors import tensor_specs
from tests.model.test_decoder import BASE, CONFIGS
from tests.train.faults import SMALL
from tests.train.jobs import stored_tensors, train_here, write_random_corpus


def expected_group(name):
    """As docs/exports.md names the tensors."""
    marks = {"indexer.": "indexer", "meta_pool_": "pooling", "summary_embedding": "summary", "_summary.": "summary"}
    return next((group for mark, group in marks.items() if mark in name), "backbone")


@pytest.mark.parametrize("case", CONFIGS)
def test_roles_agree_with_the_documented_names_and_with_what_int8_rounds(case):
    rounded = {name: x for name, x, _ in tensors_with_roles(CausalLM(CONFIGS[case], Int8Factory()))}
    for name, (_, role, layer) in tensor_specs(CONFIGS[case]).items():
        assert role.group == expected_group(name)
        assert role.decays != name.endswith(("norm.weight", "bias", "A_log", "sinks"))
        assert role.per_expert == (".experts." in name)
        assert role.quantized == (rounded[name].dtype == torch.int8)
        assert (layer is None and ".layers." not in name) or name.startswith(f"model.layers.{layer}.")


def test_a_tensor_without_a_role_is_named():
    model = CausalLM(BASE)
    model.model.layers[1].mlp.register_buffer("forgotten", torch.zeros(1))
    with pytest.raises(TypeError, match=r"layers\.1\.mlp\.forgotten has no role"):
        list(tensors_with_roles(model))


@pytest.mark.parametrize("zero", [2, 3])
def test_a_buffer_is_started_saved_resumed_and_exported_in_fp32_and_never_optimised(zero, tmp_path, monkeypatch):
    def with_a_counter(self, *arguments, build=MLP.__init__):
        build(self, *arguments)
        self.register_buffer("calls", torch.empty(1, dtype=torch.float32))
        declare(self, calls=Role("state", "ones"))
        self.register_forward_hook(count)

    def count(module, *_):
        if torch.is_grad_enabled():
            module.calls += 2**-12  # bf16 would round this away

    monkeypatch.setattr(MLP, "__init__", with_a_counter)
    corpus, name = write_random_corpus(tmp_path / "text", [64] * 8), "model.layers.1.mlp.calls"
    settings = [f"output_dir={tmp_path / 'run'}", f"data.train={corpus}", "recompute=false", "micro_batch_size=2"]
    settings += ["dtype=bfloat16", f"parallel.zero={zero}"]
    train_here(SMALL, *settings, "stop_after=2")
    train_here(SMALL, *settings)
    for step in (2, 4, 9):
        stored = stored_tensors(tmp_path / "run", step)
        assert [key for key in stored if key.endswith("1.mlp.calls")] == [name]
        assert stored[name] == 1 + step * 2**-12
    assert sksa_train.load_model(tmp_path / "run" / "export", torch.bfloat16).get_buffer(name) == stored[name]
