"""Routes to benchmark on: a real model's, synthetic ones that overlap alike, and random ones."""

import torch
from torch import Tensor

from sksa_train.ops.visibility import Candidates, Indexer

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


@torch.no_grad()
def teacher_routes(text: str, candidates: Candidates, top_k: int, layer: int = 11) -> Tensor:
    """The top blocks of a middle layer of SmolLM2-135M: head mean of its attention, then the block's maximum."""
    import transformers
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    name, n = "HuggingFaceTB/SmolLM2-135M", len(candidates.counts)
    input_ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False)["input_ids"]
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    block, model.layers, model.norm = model.layers[layer], model.layers[:layer], torch.nn.Identity()
    x = block.input_layernorm(model(input_ids[:, :n], use_cache=False).last_hidden_state)
    q, k = (proj(x).view(1, n, -1, 64).transpose(1, 2) for proj in (block.self_attn.q_proj, block.self_attn.k_proj))
    q, k = apply_rotary_pos_emb(q, k, *model.rotary_emb(x, torch.arange(n)[None]))
    k, routes = k.repeat_interleave(q.shape[1] // k.shape[1], 1), []
    for rows in torch.arange(n).split(64):
        logits = (q[0, :, rows] @ k[0].mT / 8).masked_fill_(torch.arange(n) > rows[:, None], -torch.inf)
        mass = logits.softmax(-1).mean(0).unflatten(1, (-1, candidates.block_size)).amax(2)
        counts = candidates.counts[rows, None]
        top = mass.masked_fill_(torch.arange(mass.shape[1]) >= counts, -1).topk(top_k).indices.sort().values
        routes.append(top.masked_fill_(top >= counts, -1))
    return torch.cat(routes).int()
