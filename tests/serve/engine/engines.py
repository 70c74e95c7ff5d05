"""Exports of small random models, vLLM's engine on them, and the comparison with transformers."""

import sys
from contextlib import contextmanager

import torch

from sksa_train.data.tokenizer import load_tokenizer
from sksa_train.hf.export.writer import export_model
from tests.hf.models import ModelSource, random_ids, random_model

# 29 tokens a step cut chunks of 8 and groups of 24 everywhere.
SMALL = {"max_num_batched_tokens": 29, "max_num_seqs": 4, "block_size": 8, "kv_cache_memory_bytes": 2**24}


def export(folder, for_ksa=False, **changes):
    source = ModelSource(random_model(**changes))
    export_model(source, folder, tokenizer=load_tokenizer("bytes"), for_ksa=for_ksa, verify=False)
    return folder


@contextmanager
def engine(folder, **options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    options = {"skip_tokenizer_init": True, "dtype": "float32", "disable_log_stats": False} | SMALL | options
    llm = LLM(str(folder), **options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


def generate(llm, prompts, n_tokens, **options):
    from vllm import SamplingParams

    greedy = SamplingParams(
        temperature=0, max_tokens=n_tokens, ignore_eos=True, detokenize=False, logprobs=5, **options
    )
    return llm.generate([{"prompt_token_ids": x} for x in prompts], greedy, use_tqdm=False)


def prompt_log_probabilities(llm, ids):
    """Of each token of ids [documents, T] but the first."""
    requests = generate(llm, ids.tolist(), 1, prompt_logprobs=0)
    return torch.tensor([[x.logprob for each in one.prompt_logprobs[1:] for x in each.values()] for one in requests])


def in_transformers(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32)


@torch.no_grad()
def assert_same_as(model, requests):
    """Each token is the model's greedy one, and the five likeliest have its log-probabilities."""
    for request in requests:
        prompt, (answer,) = request.prompt_token_ids, request.outputs
        logits = model(torch.tensor([prompt + list(answer.token_ids)[:-1]])).logits[0, len(prompt) - 1 :]
        assert list(answer.token_ids) == logits.argmax(1).tolist()
        for served, expected in zip(answer.logprobs, logits.log_softmax(1), strict=True):
            actual = torch.tensor([x.logprob for x in served.values()])
            torch.testing.assert_close(actual, expected[list(served)], rtol=0, atol=1e-4)


def prompts_of(*lengths, vocab_size=256):
    return [row[:n].tolist() for row, n in zip(random_ids(len(lengths), 512) % vocab_size, lengths, strict=True)]


def metric(llm, name):
    return sum(x.value for x in llm.get_metrics() if x.name == f"vllm:{name}")


def served_model(llm):
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner.get_model()


def fill_with_nan(llm):
    """A page holds whatever its last user left. So nothing that a request has not written may reach its result."""
    for layers in served_model(llm).cache_layers.values():
        for layer in layers:
            layer.kv_cache.fill_(torch.nan)


def check_scheduling(llm, reference, n_tokens):
    """A batch in which one request starts as another does, and then one that goes on from both."""
    long, other, one_token = prompts_of(131, 50, 1)
    first = generate(llm, [long, long[:77] + other, one_token], n_tokens)
    second = generate(llm, [long + list(first[0].outputs[0].token_ids) + other[:9]], n_tokens)
    assert_same_as(reference, first + second)
    assert second[0].num_cached_tokens >= 120


def check_as_on_a_gpu(folder):
    """The runner for GPUs with our kernels, and with the scheduling and warm-ups that vLLM leaves out on a CPU."""
    from vllm.v1.worker.gpu import warmup
    from vllm_test_platform.platform import TorchPlatform

    from sksa_train.ops.runtime.launch import recording
    from sksa_train.serve.model import ServedModel

    TorchPlatform.schedules_ahead = True
    with engine(folder, max_model_len=192) as llm:
        worker = llm.llm_engine.model_executor.driver_worker.worker
        worker.model_runner.profile_run()
        warmup.warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens)
        ServedModel.backend = "triton"
        with recording() as launches:
            fill_with_nan(llm)
            check_scheduling(llm, in_transformers(folder), 4)
        parts = (*type(worker.model_runner).__mro__, type(llm.llm_engine.engine_core.engine_core.scheduler))
        print(*(x.__name__ for x in parts), *{x.kernel.__name__ for x in launches})


if __name__ == "__main__":  # The runner is chosen when vLLM is imported, so the other one needs a process.
    check_as_on_a_gpu(sys.argv[1])
