"""vLLM's own MLA models need a GPU. This builds their attention as far as a CPU can, to see how it reads our config."""

import json
from types import SimpleNamespace

import pytest
import torch

from sksa_train.families.frequencies import scaled_frequencies
from sksa_train.families.registry import read_config
from sksa_train.hf.export.config import write_config
from tests.families.cases import CASES

V32 = CASES["DeepSeek-V3.2"].published


@pytest.mark.parametrize("changes", [{}, {"mscale": 0.707}, {"mscale": None}, {"mscale_all_dim": 0}, {"factor": 64}])
def test_vllm_reads_our_softmax_scale_and_rope_from_an_export(changes, tmp_path, monkeypatch):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding import get_rope
    from vllm.models.deepseek_v32 import attention
    from vllm.transformers_utils.config import get_config

    def stop(self, scale, **_):
        raise StopIteration(scale)

    monkeypatch.setattr(attention.MLAAttention, "__init__", stop)
    monkeypatch.setattr(attention, "get_tensor_model_parallel_world_size", lambda: 1)
    monkeypatch.setattr(attention, "ColumnParallelLinear", lambda *_, **__: None)
    monkeypatch.setattr(attention.DeepseekV32Attention, "indexer_cls", staticmethod(lambda *_, **__: None))
    ours = read_config(V32 | {"rope_scaling": V32["rope_scaling"] | changes})
    (tmp_path / "config.json").write_text(json.dumps(write_config(ours)))
    theirs, one_rank = get_config(tmp_path, False), SimpleNamespace(decode_context_parallel_size=1)
    settings = SimpleNamespace(quant_config=None, cache_config=None, parallel_config=one_rank)
    with pytest.raises(StopIteration) as stopped:
        attention.DeepseekV32Attention(settings, theirs, "model.layers.0.self_attn")
    assert stopped.value.value == pytest.approx(ours.attention_scale, rel=1e-7)

    with set_current_vllm_config(VllmConfig()):
        table = get_rope(64, 4096, rope_parameters=theirs.rope_parameters, dtype=torch.float32).cos_sin_cache
    frequencies, factor = scaled_frequencies(ours.rope, 64, False)
    torch.testing.assert_close(table[7], factor * torch.cat([(7 * frequencies).cos(), (7 * frequencies).sin()]))
