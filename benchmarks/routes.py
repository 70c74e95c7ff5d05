"""Routes to benchmark on: a real model's and random ones."""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from sksa_train.ops.visibility import Candidates, Indexer

MODEL = "HuggingFaceTB/SmolLM2-135M"


def random_indexer(
    n_tokens: int,
    n_blocks: int,
    heads: int,
    dim: int,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    block_size: int = 1,
) -> Indexer:
    """Neighbouring queries have nothing in common, as in an untrained model."""
    generator = torch.Generator(device).manual_seed(0)
    query, key = (
        torch.randn(*size, dim, generator=generator, device=device) for size in ((n_tokens, heads), (n_blocks,))
    )
    return Indexer(query.to(dtype), key.to(dtype), torch.full((n_tokens, heads), (heads * dim) ** -0.5, device=device))


def real_texts() -> dict[str, str]:
    """Over 8,192 tokens each, from Python's standard library and its reference manual."""
    code = (Path(sysconfig.get_path("stdlib")) / "argparse.py").read_text()
    return {"code": code, "prose": topics["specialnames"] + topics["compound"]}


@torch.no_grad()
def teacher_routes(text: str, candidates: Candidates, top_k: int, layer: int = 11) -> Tensor:
    """The top blocks of a middle layer of SmolLM2-135M: head mean of its attention, then the block's maximum."""
    import transformers
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    n = len(candidates.counts)
    input_ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)["input_ids"]
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32)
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
