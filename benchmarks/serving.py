"""An export and its dense source in vLLM: the time to the first token, and output tokens per second.

    python -m benchmarks.serving --export runs/smollm2/export --base HuggingFaceTB/SmolLM2-135M --tokens 8192
    python -m benchmarks.serving --tokens 131072 --requests 3

Each request has a prompt of its own. The prompts are first read one at a time, which gives the time to the first token.
Then all the requests decode at once, from their cached prompts.

Without `--export`, both models have Qwen3-4B's shape and random weights, and the sparse one has the generator's routes.
"""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.models import QWEN3_4B, as_converted, use_drifting_routes
from benchmarks.routes import MODEL
from sksa_train.data.builtin import builtin_files
from sksa_train.hf.export.config import write_config
from sksa_train.model.config import ModelConfig

_BLOCK = 128  # a multiple of the block sizes that vLLM chooses
_BUDGET = 2048


class Speed(NamedTuple):
    first_token: float  # seconds
    decoding: float  # output tokens per second
    overall: float  # the same, with the time that the prompts took


def _replace_routes(length: int) -> None:
    """As the model is built, since a CUDA graph would not see a later change."""
    from vllm import ModelRegistry

    from sksa_train.serve.model import ServedModel

    class WithDriftingRoutes(ServedModel):
        def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            use_drifting_routes(self.model, length)

    ModelRegistry.register_model("SksaForCausalLM", WithDriftingRoutes)


def measure(model: str, prompts: list[list[int]], n_answer: int, settings: dict[str, Any]) -> Speed:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    length = len(prompts[0]) + n_answer
    if settings.get("load_format") == "dummy":
        _replace_routes(length)
    llm = LLM(model, skip_tokenizer_init=True, max_model_len=length, **settings)

    def seconds(batch: list[list[int]], n_tokens: int, cached: int) -> float:
        greedy = SamplingParams(temperature=0, max_tokens=n_tokens, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        done = llm.generate([{"prompt_token_ids": x} for x in batch], greedy, use_tqdm=False)
        if any(x.num_cached_tokens != cached for x in done):
            raise SystemExit("the cache does not hold all of the prompts at once; ask for fewer --requests")
        return time.perf_counter() - start

    # A GPU compiles its kernels for each size at the first use.
    seconds([prompts[0][::-1][: None if torch.cuda.is_available() else _BLOCK]], 2, 0)
    reading = [seconds([prompt], 1, 0) for prompt in prompts]
    decoding = min(seconds(prompts, n_answer, len(prompts[0]) - 1) for _ in range(2))
    n_tokens = n_answer * len(prompts)
    return Speed(mean(reading), n_tokens / decoding, n_tokens / (decoding + sum(reading)))


def _source_code(base: str, n_tokens: int) -> np.ndarray:
    from transformers import AutoTokenizer

    tokenizer, ids = AutoTokenizer.from_pretrained(base), []
    for path in builtin_files("python_stdlib"):
        if len(ids) < n_tokens:
            ids += tokenizer(path.read_text(errors="replace"), verbose=False).input_ids
    return np.array(ids[:n_tokens])


def random_pair(folder: Path, dense: ModelConfig, length: int, budget: int) -> dict[str, str]:
    """Their configs alone, for which vLLM makes up weights."""
    for name, config in {"export": as_converted(dense, length, budget), "dense": dense}.items():
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(write_config(config) | {"torch_dtype": "bfloat16"}))
    return {name: str(folder / name) for name in ("export", "dense")}


def compare(models: dict[str, str], prompts: list[list[int]], n_answer: int, **settings: Any) -> None:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # An engine takes all of a GPU's memory.
        ours, dense = (pool.submit(measure, x, prompts, n_answer, settings).result() for x in models.values())
    print("| Measure | Export | Dense | Speed |\n|---|---|---|---|")
    names = ("First token, s", "Output tokens per second", "The same, counting the prompts' time")
    for name, mine, theirs, power in zip(names, ours, dense, (-1, 1, 1), strict=True):
        print(f"| {name} | {mine:.3g} | {theirs:.3g} | {(mine / theirs) ** power:.2f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--export", help="a converted model's folder")
    parser.add_argument("--base", default=MODEL, help="the model that it was converted from")
    parser.add_argument("--tokens", type=int, default=8192, help="of a prompt and its answer")
    parser.add_argument("--answer", type=int, default=127, help="output tokens of each request")
    parser.add_argument("--requests", type=int, default=8)
    options = parser.parse_args()
    # One token past whole blocks, so that a cached prompt leaves nothing but decoding.
    shape = options.requests, (options.tokens - options.answer - 1) // _BLOCK * _BLOCK + 1
    settings = {"dtype": "bfloat16" if torch.cuda.is_available() else "float32"}
    with tempfile.TemporaryDirectory() as folder:
        if options.export:
            models, ids = {"export": options.export, "dense": options.base}, _source_code(options.base, np.prod(shape))
        else:
            dense = replace(QWEN3_4B, max_position_embeddings=options.tokens)
            models = random_pair(Path(folder), dense, options.tokens, _BUDGET)
            ids, settings["load_format"] = np.random.default_rng(0).integers(dense.vocab_size, size=shape), "dummy"
        compare(models, ids.reshape(shape).tolist(), options.answer, **settings)


if __name__ == "__main__":
    main()
