"""Indexer inputs whose routes overlap as a trained model's do, or not at all."""

import torch

from sksa_train.ops.visibility import Indexer

_MEMORY = 300  # tokens over which a query's direction drifts
_NOISE = 0.25


def random_indexer(
    n_tokens: int,
    n_blocks: int,
    heads: int,
    dim: int,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Indexer:
    """Neighbouring queries have nothing in common, as in an untrained model."""
    generator = torch.Generator(device).manual_seed(0)
    query, key = (
        torch.randn(*size, dim, generator=generator, device=device) for size in ((n_tokens, heads), (n_blocks,))
    )
    return Indexer(query.to(dtype), key.to(dtype), torch.full((n_tokens, heads), (heads * dim) ** -0.5, device=device))


def realistic_indexer(
    n_tokens: int,
    n_blocks: int,
    heads: int,
    dim: int,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Indexer:
    """query[t] = d[t] + 0.25 z'[t], where d[t] = rho d[t - 1] + sqrt(1 - rho^2) z[t] and rho = 1 - 1/300."""
    steps, key, weight = random_indexer(n_tokens, n_blocks, heads, dim, device)
    rho, drift, reach = 1 - 1 / _MEMORY, steps.clone(), 1
    drift[1:] *= (1 - rho**2) ** 0.5
    while reach < n_tokens:  # the recurrence as a scan, in log2(n) steps
        drift[reach:] += rho**reach * drift[:-reach]
        reach *= 2
    noise = torch.randn(steps.shape, generator=torch.Generator(device).manual_seed(1), device=device)
    return Indexer((drift + _NOISE * noise).to(dtype), key.to(dtype), weight)
