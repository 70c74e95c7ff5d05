"""Prefill and decoding of a W8A8 model beside the same model in floating point: fp32 on a CPU, bf16 on a GPU.

    python -m benchmarks.int8 [--tokens 128 2048] [--without-vnni]

Weights are random. The dense model has SmolLM2-135M's shape, and the other one half of Qwen3-30B-A3B's widths.
"""

import argparse
import os
from dataclasses import replace

import torch

from benchmarks.models import SMALL, in_int8, new_model
from benchmarks.timing import best_times
from sksa_train.model.cache import Cache
from sksa_train.model.config import MoeConfig
from sksa_train.model.decoder import CausalLM

MODELS = {
    "dense": replace(SMALL, layers="dense", num_hidden_layers=30),
    "64 experts": replace(
        SMALL,
        layers="dense",
        num_hidden_layers=4,
        hidden_size=1024,
        num_attention_heads=16,
        num_key_value_heads=2,
        vocab_size=8192,  # few layers, so a smaller head keeps its share of a step
        moe=MoeConfig(experts=64, top_k=8, intermediate_size=384),
    ),
}
_STEPS = 8


class Session:
    def __init__(self, model: CausalLM, prompt: torch.Tensor) -> None:
        self.model, self.prompt = model, prompt

    def prefill(self) -> None:
        self.cache = Cache()
        self.model(self.prompt, cache=self.cache, logits_to_keep=1)

    def decode(self) -> None:
        for token in self.prompt[:, :_STEPS].split(1, 1):
            self.model(token, cache=self.cache)


def _report(model: str, what: str, figures: dict[str, float], unit: float) -> None:
    ours, theirs = figures["int8"] * unit, figures["float"] * unit
    print(f"| {model} | {what} | {ours:.4g} | {theirs:.4g} | {theirs / ours:.2f} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 2048], help=f"{_STEPS} or more")
    parser.add_argument("--without-vnni", action="store_true", help="hold both sides' products to AVX2")
    options = parser.parse_args()
    if options.without_vnni:  # each library reads its limit at its first use
        os.environ |= {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    print("| Model | Measure | int8 | Float | Float / int8 |\n|---|---|---|---|---|")
    for name, config in MODELS.items():
        models = {"float": new_model(config, device, dtype)}
        models["int8"] = in_int8(models["float"])
        _report(name, "weights, MiB", {k: sum(p.nbytes for p in x.parameters()) for k, x in models.items()}, 2**-20)
        for tokens in options.tokens:
            prompt = torch.randint(config.vocab_size, (1, tokens), generator=torch.Generator().manual_seed(0))
            sessions = {kind: Session(model, prompt.to(device)) for kind, model in models.items()}
            _report(name, f"prefill of {tokens}, s", best_times({k: x.prefill for k, x in sessions.items()}), 1)
            times = best_times({kind: x.decode for kind, x in sessions.items()})
            _report(name, f"decoding after {tokens}, ms per token", times, 1000 / _STEPS)


if __name__ == "__main__":
    main()
