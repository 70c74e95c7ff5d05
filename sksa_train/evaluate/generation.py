"""Continuing one prompt, token by token, on one rank or on many."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sksa_train.model.cache import Cache
from sksa_train.model.decoder import CausalLM
from sksa_train.parallel.sharded_cache import ShardedCache


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0


def _draw(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    if not sampling.temperature:
        return logits.argmax(0, keepdim=True)
    mass, tokens = ((logits.double() - logits.max()) / sampling.temperature).softmax(0).sort(descending=True)
    mass[1:] *= mass.cumsum(0)[:-1] < sampling.top_p
    return tokens[torch.multinomial(mass, 1, generator=generator)]


@torch.no_grad()
def continue_prompt(
    model: CausalLM, prompt: Tensor, count: int, sampling: Sampling, group: Any = None
) -> Iterator[int]:
    """The `count` tokens after prompt [T]. With a group, all its ranks call this and get the same."""
    cache, tokens = Cache(len(prompt) + count), prompt
    if group is not None:
        cache = ShardedCache(len(prompt) + count, group)
        tokens = cache.prefill(model.model, prompt)
    generator = torch.Generator(prompt.device).manual_seed(sampling.seed)
    for _ in range(count):
        tokens = _draw(model(tokens[None], cache=cache, logits_to_keep=1).logits[0, 0], sampling, generator)
        if group is not None:
            dist.broadcast(tokens, group=group, group_src=0)  # unlike devices may round a near tie differently
        yield int(tokens)
