"""Prefill, decoding and cache size of an export, beside the dense `transformers` model.

    python -m benchmarks.inference --export runs/smollm2/export --tokens 256 2048 8000
    python -m benchmarks.inference [--tokens 256 16384] [--layers 8] [--published]

Both run as `transformers` models. With `--export`, they are a conversion and its `--base`, and read real text. Without,
they have the same widths and random weights.
"""

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.models import PUBLISHED_1_9B, SMALL, new_dense_model
from benchmarks.routes import MODEL, real_texts
from benchmarks.timing import best_times
from sksa_train.hf.export.config import write_config
from sksa_train.hf.remote_code.configuration_sksa import SksaConfig
from sksa_train.hf.remote_code.modeling_sksa import CACHE_NAME, SksaForCausalLM

_STEPS = 16  # whole chunks, so the steps that add a summary are counted in proportion


class Session:
    def __init__(self, model: Any, prompt: torch.Tensor) -> None:
        self.model, self.prompt = model, prompt

    def prefill(self) -> None:
        self.cache = self.model(self.prompt, use_cache=True, logits_to_keep=1)[CACHE_NAME]

    def decode(self) -> None:
        for token in self.prompt[:, :_STEPS].split(1, 1):
            self.model(token, use_cache=True, **{CACHE_NAME: self.cache})

    def cache_bytes(self) -> int:
        if not isinstance(self.cache, transformers.DynamicCache):
            return self.cache.nbytes
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.cache.layers)


def _report(tokens: int, what: str, figures: dict[str, float]) -> None:
    ours, dense = figures["ours"], figures["dense"]
    print(f"| {tokens} | {what} | {ours:.4g} | {dense:.4g} | {ours / dense:.2f} |", flush=True)


def _random(options: argparse.Namespace) -> tuple[dict[str, Any], torch.Tensor]:
    config = replace(PUBLISHED_1_9B if options.published else SMALL, num_hidden_layers=options.layers)
    torch.manual_seed(0)
    ours = SksaForCausalLM(SksaConfig.from_dict(write_config(config)))
    dense = new_dense_model(config, "cpu", torch.float32)
    return {"ours": ours, "dense": dense}, torch.randint(config.vocab_size, (1, max(options.tokens)))


def _trained(options: argparse.Namespace) -> tuple[dict[str, Any], torch.Tensor]:
    load = transformers.AutoModelForCausalLM.from_pretrained
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.base)
    ids = tokenizer(real_texts()["prose"], return_tensors="pt", verbose=False).input_ids
    models = {"ours": load(options.export, trust_remote_code=True), "dense": load(options.base)}
    return models, ids.repeat(1, -(-max(options.tokens) // ids.shape[1]))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 16384])
    parser.add_argument("--layers", type=int, default=8, help="a multiple of 4")
    parser.add_argument("--published", action="store_true", help="the 1.9B's widths, in place of SmolLM2-135M's")
    parser.add_argument("--export", help="a converted model's folder")
    parser.add_argument("--base", default=MODEL, help="the model that it was converted from")
    options = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    models, ids = _trained(options) if options.export else _random(options)
    models = {name: model.to(device, dtype).eval() for name, model in models.items()}
    print("| Tokens | Measure | Export | Dense | Export / dense |\n|---|---|---|---|---|")
    for tokens in options.tokens:
        prompt = ids[:, :tokens].to(device)
        sessions = {name: Session(model, prompt) for name, model in models.items()}
        repeats = 1 if device == "cpu" and tokens > 4096 else 5
        _report(tokens, "prefill, s", best_times({name: x.prefill for name, x in sessions.items()}, repeats))
        _report(tokens, "cache, MiB", {name: x.cache_bytes() / 2**20 for name, x in sessions.items()})
        times = best_times({name: x.decode for name, x in sessions.items()}, 4)
        _report(tokens, "decode, ms per token", {name: 1000 * time / _STEPS for name, time in times.items()})
        if repeats > 1:
            settings = {"min_new_tokens": 32, "max_new_tokens": 32, "pad_token_id": 0}
            work = {name: partial(model.generate, prompt, **settings) for name, model in models.items()}
            _report(tokens, "`generate` of 32 tokens, s", best_times(work))


if __name__ == "__main__":
    main()
