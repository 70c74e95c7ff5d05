import os
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import sksa_train
from sksa_train.families.registry import read_config
from tests.families.cases import CASES, SWITCH, VOCAB
from tests.families.test_gpt_oss import publish_mxfp4
from tests.hf.models import CONFORMANCE, INDEXER, RECURRENT
from tests.hf.test_carried_tensors import WARM_UP, publish, train
from tests.serve.engine.engines import (
    assert_same_as,
    check_scheduling,
    engine,
    export,
    fill_with_nan,
    generate,
    in_transformers,
    metric,
    prompt_log_probabilities,
    prompts_of,
    served_model,
)

ROOT = Path(__file__).parents[3]


def test_batches_chunks_and_prefix_hits_give_transformers_tokens(every_kind):
    with engine(every_kind) as llm:
        fill_with_nan(llm)
        check_scheduling(llm, in_transformers(every_kind), 30)


def test_a_request_may_hit_pages_that_are_filled_in_the_same_step(every_kind):
    (long,) = prompts_of(100)
    with engine(every_kind, max_num_batched_tokens=256) as llm:
        fill_with_nan(llm)
        requests = generate(llm, [long, [*long[:96], 7], long[:96] + long[:20]], 3)
    assert [x.num_cached_tokens for x in requests] == [0, 96, 96]
    assert_same_as(in_transformers(every_kind), requests)


def test_preempted_requests_go_on_as_if_they_had_not_been(every_kind):
    with engine(every_kind, max_model_len=192) as llm:
        groups = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_config.kv_cache_groups
        for_one = sum(x.max_allocated_blocks_per_request(llm.llm_engine.vllm_config) for x in groups)
    with engine(every_kind, max_model_len=192, num_gpu_blocks_override=for_one + 1) as llm:
        requests = generate(llm, prompts_of(20, 31, 9), 150)
        assert metric(llm, "num_preemptions") > 0
    assert_same_as(in_transformers(every_kind), requests)


def test_the_runner_for_gpus_with_our_kernels(every_kind):
    """vLLM's kernels and ours run in Triton's interpreter."""
    interpreted = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.serve.engine.engines", every_kind]
    run = subprocess.run(command, env=interpreted, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert {"GPUModelRunner", "AsyncScheduler", "step_attention_kernel", "step_scores_kernel"} <= set(
        run.stdout.split()
    )


def test_two_tensor_parallel_ranks(every_kind):
    with engine(every_kind, tensor_parallel_size=2) as llm:
        check_scheduling(llm, in_transformers(every_kind), 12)


def test_windowed_layers_free_their_pages(tmp_path):
    folder = export(tmp_path / "export", layers=["ksa", "cksa"], num_hidden_layers=2)
    # 512 tokens are 22 blocks. The summaries keep theirs, and four windows of other sizes would need as many each.
    with engine(folder, num_gpu_blocks_override=50) as llm:
        assert_same_as(in_transformers(folder), generate(llm, prompts_of(480), 32))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.published.get("sliding_window") != 4096])
def test_each_family_with_sparse_layers(name, tmp_path):
    config = asdict(read_config(CASES[name].file))
    sparse = {"layers": "dsa", "dsa": INDEXER | {"budget": 12, "local_window": 4}, "vocab_size": 257}
    # The test platform's experts want a multiple of 32.
    experts = config["moe"] | {"intermediate_size": 32} if config["moe"]["experts"] else config["moe"]
    folder = export(tmp_path / "export", **config | sparse | {"moe": experts})
    has_longrope = config["rope"]["type"] == "longrope"
    with engine(folder) as llm:
        assert llm.llm_engine.model_config.max_model_len == (SWITCH if has_longrope else 256)
        assert_same_as(in_transformers(folder), generate(llm, prompts_of(35, 3, vocab_size=VOCAB), 12))
    if has_longrope:
        with engine(folder, max_model_len=256) as llm:
            assert_same_as(in_transformers(folder), generate(llm, prompts_of(70, vocab_size=VOCAB), 12))


def test_mla_with_fp8_weights_and_a_draft_layer_on_two_ranks(tmp_path):
    publish(tmp_path, "DeepSeek-V3", draft=True, q_lora_rank=None, moe_intermediate_size=64)
    train(tmp_path, WARM_UP, model={"layers": "dsa", "dsa": INDEXER | {"budget": 12}})
    with engine(tmp_path / "run/export", tensor_parallel_size=2) as llm:
        assert_same_as(in_transformers(tmp_path / "run/export"), generate(llm, prompts_of(70, 3, vocab_size=VOCAB), 12))


def test_gpt_oss_with_mxfp4_experts_on_two_ranks(tmp_path):
    publish_mxfp4(tmp_path)
    train(tmp_path, WARM_UP, init=str(tmp_path / "mxfp4"), model={"layers": "dsa", "dsa": INDEXER | {"budget": 12}})
    with engine(tmp_path / "run/export", tensor_parallel_size=2) as llm:
        assert_same_as(in_transformers(tmp_path / "run/export"), generate(llm, prompts_of(70, 3, vocab_size=VOCAB), 12))
        settings = llm.llm_engine.vllm_config
    chats = settings.model_config.hf_config.model_type, settings.structured_outputs_config.reasoning_parser
    assert chats == ("gpt_oss", "openai_gptoss")


@pytest.mark.parametrize("ranks", [1, 2])
def test_recurrent_states_follow_batches_chunks_and_prefix_hits(ranks, tmp_path):
    folder = export(tmp_path / "export", **RECURRENT)
    with engine(folder, tensor_parallel_size=ranks, enable_prefix_caching=True) as llm:
        if ranks == 1:
            fill_with_nan(llm)
        long, other, one_token = prompts_of(470, 30, 1)
        first = generate(llm, [long, long[:77] + other, one_token], 8)
        second = generate(llm, [long + other], 8)
        assert_same_as(in_transformers(folder), first + second)
        assert llm.llm_engine.model_config.hf_text_config.linear_key_head_dim == 64
        assert second[0].num_cached_tokens >= 200  # A block has as many tokens as fill the page of a state.


@pytest.mark.parametrize("case", CONFORMANCE, ids=lambda path: path.name)
def test_a_model_that_calls_itself_qwen3_has_the_published_logits(case, tmp_path):
    expected = load_file(case / "expected.safetensors")
    ids, log_probabilities = expected["input_ids"][0], expected["logits"][0].log_softmax(1)
    with engine(shutil.copytree(case, tmp_path / "model", ignore=shutil.ignore_patterns("expected.*"))) as llm:
        (served,) = prompt_log_probabilities(llm, ids[None])
    torch.testing.assert_close(served, log_probabilities.gather(1, ids[1:, None])[:, 0], rtol=0, atol=2e-4)


def test_an_export_for_ksas_runtime(tmp_path):
    folder = export(tmp_path / "export", for_ksa=True, layers=["ksa", "full"], num_hidden_layers=2)
    with engine(folder) as llm:
        assert_same_as(sksa_train.load_model(folder), generate(llm, prompts_of(60), 12))


def test_a_released_export():
    folder = ROOT / "tests/hf/format_1"
    model = sksa_train.load_model(folder)
    with engine(folder) as llm:
        assert_same_as(model, generate(llm, prompts_of(60, 5, vocab_size=model.config.vocab_size), 12))


def test_a_dense_export_is_one_of_vllms_own_models(tmp_path):
    folder = export(tmp_path / "export", layers="dense", num_hidden_layers=2)
    with engine(folder) as llm:
        assert type(served_model(llm)).__module__.startswith("vllm.")
        check_scheduling(llm, in_transformers(folder), 12)


def test_an_override_changes_the_budget(tmp_path):
    folder, smaller = (
        export(tmp_path / str(budget), layers="dsa", num_hidden_layers=2, dsa={"budget": budget}) for budget in (12, 5)
    )
    with engine(folder, hf_overrides={"index_topk": 5}) as llm:
        assert_same_as(in_transformers(smaller), generate(llm, prompts_of(60), 12))


def test_the_run_that_measures_memory_needs_no_cache(every_kind):
    with engine(every_kind, max_model_len=128, max_num_batched_tokens=300) as llm:
        runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
        hidden, _ = runner._dummy_run(300, skip_attn=True, is_profile=True)
    assert hidden.shape == (300, 32) and hidden.isfinite().all()


def test_a_missing_tensor_is_named(every_kind, tmp_path):
    folder = shutil.copytree(every_kind, tmp_path / "export")
    (file,) = folder.glob("*.safetensors")
    save_file({name: x for name, x in load_file(file).items() if "3.self_attn.indexer.wk" not in name}, file)
    with (
        pytest.raises(ValueError, match=r"lacks 1 .* model\.layers\.3\.self_attn\.indexer\.wk\.weight"),
        engine(folder),
    ):
        pass
