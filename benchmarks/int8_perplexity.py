"""Perplexity of models against the first, in fp32, on the stretches of text that `sksa-train eval` would read.

python -m benchmarks.int8_perplexity runs/smollm2_135m_sksa sksa-int8 --data data/prose_held_out
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

from sksa_train.evaluate.inputs import Settings, Texts
from sksa_train.hf.layerwise import fastest_device
from sksa_train.hf.load import load_model
from sksa_train.hf.sources import open_source
from sksa_train.model.inference import read_batch


@torch.no_grad()
def mean_loss(model: torch.nn.Module, tokens: np.ndarray) -> float:
    ids = torch.from_numpy(tokens).to(fastest_device())
    hidden = read_batch(model.model, ids[None]).hidden
    return float(model.lm_head(hidden[0, :-1], ids[1:]).cross_entropy.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", action="append", required=True)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--samples", type=int, default=8)
    args = parser.parse_args()
    settings = Settings(args.models[0], Path(), args.data, args.seq_len, args.samples, retrieval=False)
    with tempfile.TemporaryDirectory() as scratch:
        texts = Texts(settings, open_source(settings.source), None, Path(scratch))
    reference: dict[str, np.ndarray] = {}
    for name in args.models:
        model = load_model(name, device=fastest_device())
        for corpus, samples in texts.samples.items():
            losses = np.array([mean_loss(model, tokens) for tokens in samples])
            change = losses - reference.setdefault(corpus, losses)
            error = change.std(ddof=1) / len(change) ** 0.5
            line = (
                f"perplexity {np.exp(losses.mean()):.3f}, {np.expm1(change.mean()):+.2%} (standard error {error:.2%})"
            )
            print(f"{name} on {len(samples)} x {args.seq_len} tokens of {corpus}: {line}", flush=True)


if __name__ == "__main__":
    main()
