"""What serving a model costs on this device: one prompt into a new cache, and then single tokens."""

import time
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from sksa_train.model.cache import Cache
from sksa_train.model.decoder import CausalLM

_STEPS = 16
_WORTH_REPEATING = 3.0  # seconds. A first pass of less may have gone mostly into setting up.


class Speed(NamedTuple):
    prefill_seconds: float
    decode_seconds: float  # per token
    cache_bytes: int


@torch.no_grad()
def measure_speed(model: CausalLM, sparse: bool, tokens: np.ndarray, device: torch.device) -> Speed:
    """The last few of `tokens` are the steps."""
    ids = torch.from_numpy(tokens).to(device)[None]
    steps = min(_STEPS, len(tokens) // 2)

    def seconds(piece: torch.Tensor, cache: Cache) -> float:
        start = time.perf_counter()
        model(piece, sparse=sparse, cache=cache, logits_to_keep=1).logits.cpu()  # The copy waits for the device.
        return time.perf_counter() - start

    def once() -> Speed:
        prefill = seconds(ids[:, :-steps], cache := Cache(len(tokens)))
        return Speed(prefill, median(seconds(x, cache) for x in ids[:, -steps:].split(1, 1)), cache.nbytes)

    first = once()
    # On a GPU the first pass also compiles kernels.
    return once() if device.type == "cuda" or first.prefill_seconds < _WORTH_REPEATING else first
