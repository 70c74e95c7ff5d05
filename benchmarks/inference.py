"""Prefill, decoding and cache size of an export, beside the dense `transformers` model of the same widths.

    python -m benchmarks.inference [--tokens 256 16384] [--layers 8] [--published]

Both run as `transformers` models, from a prompt of random tokens, with random weights.
"""

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.models import PUBLISHED_1_9B, SMALL, new_dense_model
from benchmarks.timing import best_times
from sksa_train.hf.export.config import write_config
from sksa_train.hf.remote_code.configuration_sksa import SksaConfig
from sksa_train.hf.remote_code.modeling_sksa import CACHE_NAME, SksaCache, SksaForCausalLM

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
        if isinstance(self.cache, SksaCache):
            return self.cache.nbytes
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self.cache.layers)


def _report(tokens: int, what: str, figures: dict[str, float]) -> None:
    ours, dense = figures["ours"], figures["dense"]
    print(f"| {tokens} | {what} | {ours:.4g} | {dense:.4g} | {ours / dense:.2f} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 16384])
    parser.add_argument("--layers", type=int, default=8, help="a multiple of 4")
    parser.add_argument("--published", action="store_true", help="the 1.9B's widths, in place of SmolLM2-135M's")
    options = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    config = replace(PUBLISHED_1_9B if options.published else SMALL, num_hidden_layers=options.layers)
    torch.manual_seed(0)
    ours = SksaForCausalLM(SksaConfig.from_dict(write_config(config))).to(device, dtype)
    models = {"ours": ours.eval(), "dense": new_dense_model(config, device, dtype).eval()}
    print("| Tokens | Measure | Export | Dense | Export / dense |\n|---|---|---|---|---|")
    for tokens in options.tokens:
        prompt = torch.randint(config.vocab_size, (1, tokens), device=device)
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
