"""Seeded random inputs with awkward sizes."""

import random
from dataclasses import dataclass

import pytest
import torch

from tests.ops import reference

# Of the largest reference entry: a few roundings of the dtype.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@dataclass
class Case:
    query_lengths: list
    key_lengths: list
    heads: int
    kv_heads: int
    dim: int
    index_heads: int
    index_dim: int
    top_k: int
    dtype: torch.dtype
    device: torch.device
    random: random.Random

    @classmethod
    def draw(cls, seed, device, dtype=torch.float32):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        key_lengths = [rng.choice([0, 1, 2, 7, 33, 70]) for _ in range(rng.randint(0, 3))] + [rng.randint(40, 150)]
        rng.shuffle(key_lengths)
        query_lengths = [n if rng.random() < 0.6 else rng.randint(n // 3, n) for n in key_lengths]
        kv_heads, group = rng.choice([1, 2]), rng.choice([1, 2, 3])
        dim, index_dim = (rng.choice([2, 6, 16, 24, 64, 130, 256]) for _ in range(2))
        sizes = (kv_heads * group, kv_heads, dim, rng.choice([1, 3, 4]), index_dim, rng.choice([1, 5, 16, 40]))
        return cls(query_lengths, key_lengths, *sizes, dtype, device, rng)

    @property
    def lengths(self):
        return [reference.cumulative(x).to(self.device) for x in (self.query_lengths, self.key_lengths)]

    @property
    def places(self):
        return list(reference.row_places(self.query_lengths, self.key_lengths))

    def normal(self, *shape):
        """Every other entry of a NaN-filled buffer, so that an ignored stride shows."""
        buffer = torch.full((*shape, 2), torch.nan, dtype=self.dtype, device=self.device)
        return buffer[..., 0].copy_(torch.randn(shape)).detach().requires_grad_()

    def attention_inputs(self):
        n_queries, n_keys = sum(self.query_lengths), sum(self.key_lengths)
        key, value = (self.normal(n_keys, self.kv_heads, self.dim) for _ in range(2))
        return self.normal(n_queries, self.heads, self.dim), key, value

    def indexer_inputs(self):
        n_queries, n_keys = sum(self.query_lengths), sum(self.key_lengths)
        weight = (self.normal(n_queries, self.index_heads) / self.index_dim**0.5).detach().requires_grad_()
        return self.normal(n_queries, self.index_heads, self.index_dim), self.normal(n_keys, 1, self.index_dim), weight

    def indices(self, block_size=1):
        """Some rows choose nothing, and some a block that lies in the future."""
        rows = []
        for _, position in self.places:
            blocks = range(position // block_size + 2)
            chosen = sorted(self.random.sample(blocks, min(len(blocks), self.random.randint(0, self.top_k))))
            rows.append(chosen + [-1] * (self.top_k - len(chosen)))
        return torch.tensor(rows, dtype=torch.int32, device=self.device)[:, None]


def in_fp64(*tensors):
    return [x.detach().cpu().double().requires_grad_() for x in tensors]


def assert_close(actual, expected, dtype=torch.float32):
    tolerance = TOLERANCE[dtype] * max(float(expected.detach().abs().max()), 1e-3)
    torch.testing.assert_close(actual.detach().cpu().double(), expected.detach(), rtol=0, atol=tolerance)


def assert_same_with_gradients(actual, inputs, expected, exact_inputs, dtype=torch.float32):
    assert_close(actual, expected, dtype)
    grad = torch.randn(actual.shape).to(actual.dtype)
    gradients = torch.autograd.grad(actual, inputs, grad.to(actual.device))
    for got, wanted in zip(gradients, torch.autograd.grad(expected, exact_inputs, grad.double()), strict=True):
        assert_close(got, wanted, dtype)


def seeds_and_dtypes(n_fp32):
    cases = [(seed, torch.float32) for seed in range(n_fp32)]
    cases += [(100 + seed, dtype) for seed in range(2) for dtype in (torch.float16, torch.bfloat16)]
    return pytest.mark.parametrize(("seed", "dtype"), cases, ids=str)
