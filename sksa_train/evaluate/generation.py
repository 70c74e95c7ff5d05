"""Continuing one prompt, token by token, on one rank or on many."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from sksa_train.model.cache import Cache
from sksa_train.model.decoder import CausalLM
from sksa_train.parallel.sharded_cache import ShardedCache


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_k: int = 0  # 0 is all.
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of_model(cls, settings: Mapping[str, Any]) -> "Sampling":
        """From its `generation_config.json`, with transformers' defaults where that is silent."""
        stated = {key: settings[key] for key in cls._fields if settings.get(key) is not None}
        sampling = cls(temperature=1.0, top_k=50)._replace(**stated)
        return sampling if settings.get("do_sample") else sampling._replace(temperature=0.0)


def _draw(logits: Tensor, earlier: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    """The steps are in transformers' order."""
    if sampling.repetition_penalty != 1:
        penalise = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
        logits = penalise(earlier[None], logits[None])[0]
    if not sampling.temperature:
        return logits.argmax(0, keepdim=True)
    ranked, tokens = logits.double().sort(descending=True)
    mass = ((ranked[: sampling.top_k or None] - ranked[0]) / sampling.temperature).softmax(0)
    mass[1:] *= (mass.cumsum(0)[:-1] < sampling.top_p) & (mass[1:] >= sampling.min_p * mass[0])
    return tokens[torch.multinomial(mass, 1, generator=generator)]


@torch.no_grad()
def continue_prompt(
    model: CausalLM, prompt: Tensor, count: int, sampling: Sampling, group: Any = None
) -> Iterator[int]:
    """The `count` tokens after prompt [T]. With a group, all its ranks call this and get the same."""
    cache, tokens, earlier = Cache(len(prompt) + count), prompt, prompt.unique()
    if group is not None:
        cache = ShardedCache(len(prompt) + count, group)
        tokens = cache.prefill(model.model, prompt)
    generator = torch.Generator(prompt.device).manual_seed(sampling.seed)
    for _ in range(count):
        tokens = _draw(model(tokens[None], cache=cache, logits_to_keep=1).logits[0, 0], earlier, sampling, generator)
        if group is not None:
            dist.broadcast(tokens, group=group, group_src=0)  # unlike devices may round a near tie differently
        earlier = torch.cat([earlier, tokens])
        yield int(tokens)
