"""DSA on MLA, on a CPU: the operators against Megatron-Core's, and a training step against transformers'.

python -m benchmarks.mla operators --tokens 8192
python -m benchmarks.mla step --tokens 8192
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
import transformers
from torch import Tensor

import sksa_train
from benchmarks import dsa_pipeline
from benchmarks.dsa_pipeline import DIM, TOP_K, Layer, Result, with_backward
from benchmarks.routes import random_indexer
from benchmarks.timing import best_times, peak_tensor_bytes
from sksa_train.model.inference import read_batch
from sksa_train.ops import dsa_kl_loss, sparse_attention
from sksa_train.ops.runtime.probes import drifting_indexer

HEADS, LATENT, ROTARY = 16, 512, 64
_CHUNK = 512  # queries in one call of Megatron-Core's absorbed attention; all of 8K at once need over 20 GiB
# Two layers of DeepSeek-V2-Lite's widths, with fewer experts and tokens, a query latent, and indexers.
_MODEL = {"hidden_size": 2048, "num_hidden_layers": 2, "num_attention_heads": HEADS, "num_key_value_heads": HEADS}
_MODEL |= {"q_lora_rank": 768, "vocab_size": 4096, "intermediate_size": 5632, "first_k_dense_replace": 1}
_MODEL |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 1408, "n_group": 1}
_MODEL |= {"topk_group": 1, "index_topk": TOP_K, "index_n_heads": 16}


def layer(n: int, make_indexer: Callable[..., tuple[Tensor, ...]]) -> Layer:
    """Its `v` is not read, since the values lie in the keys."""
    query, key = (torch.randn(n, heads, LATENT + ROTARY).mul_(0.6).requires_grad_() for heads in (HEADS, 1))
    return dsa_pipeline.layer(n, make_indexer)._replace(q=query, k=key)


def ours(x: Layer) -> tuple[Tensor, Tensor]:
    (indices, *flat), ends = dsa_pipeline.routes(x), [len(x.q)]
    out = sparse_attention(x.q, x.k, LATENT, indices, ends, ends, scale=DIM**-0.5)
    return out, dsa_kl_loss(x.q, x.k, *flat, indices, ends, ends, DIM**-0.5)


def absorbed(x: Layer) -> tuple[Tensor, Tensor]:
    """What Megatron-Core runs for MLA without its GPU kernels. A chunk of queries reads no later key."""
    from megatron.core.transformer.experimental_attention_variant import dsa

    index_query, index_key = (x.hidden[:, None] @ weight.T for weight in (x.to_index_query, x.to_index_key))
    weights, one_rank = torch.full((len(x.q), 1, 1), DIM**-0.5), SimpleNamespace(tp=SimpleNamespace(size=lambda: 1))
    outs, losses = [], []
    for start in range(0, len(x.q), _CHUNK):
        rows, seen = slice(start, start + _CHUNK), slice(start + _CHUNK)
        query, key = x.q[rows, None], x.k[seen, None]
        mask = torch.full((len(query), len(key)), -torch.inf).triu(start + 1)
        student = (index_query[rows, :, None], weights[rows], index_key[seen])
        teacher = (query.detach(), key.detach().expand(-1, -1, HEADS, -1), DIM**-0.5)
        options = (TOP_K, 1.0, mask, True, one_rank, None, None, None, None, False, False)
        top, loss = dsa.FusedDSAIndexerLoss.apply(*student, *teacher, *options)
        outs.append(dsa._unfused_absorbed_dsa_fn(query, key, top, DIM**-0.5, LATENT, mask)[:, 0])
        losses.append(loss * len(query) / len(x.q))
    return torch.cat(outs), torch.stack(losses).sum()


def gathering(x: Layer, chunk: int) -> tuple[Tensor, Tensor]:
    """Its DSA for grouped queries, which gathers the selected keys. It has no MLA, so whole keys are the values."""
    out, loss = dsa_pipeline.peer(x._replace(v=x.k), chunk)
    return out[..., :LATENT], loss


def operators(n: int) -> None:
    for name, make_indexer in (("drifting", drifting_indexer), ("random", random_indexer)):
        run = partial(with_backward, x=layer(n, make_indexer), grad=torch.randn(n, HEADS, LATENT))
        peers = {"absorbed": absorbed} | {
            f"gathering, {x} queries a call": partial(gathering, chunk=x) for x in (2, 4, 8)
        }
        results: dict[str, Result] = {}

        def keep(label: str, forward: Callable[[Layer], tuple[Tensor, Tensor]]) -> None:
            results[label] = run(forward)  # noqa: B023

        ours_time = best_times({"ours": partial(keep, "ours", ours)}, 2)["ours"]
        print(f"{name} routes\n  ours: {ours_time:.1f} s", flush=True)
        for label, forward in peers.items():
            seconds = best_times({label: partial(keep, label, forward)}, 1)[label]
            dsa_pipeline.assert_same(results["ours"], results.pop(label))
            print(f"  Megatron-Core, {label}: {seconds:.1f} s, {seconds / ours_time:.1f}x", flush=True)


def step(n: int) -> None:
    """Forward and backward of all weights in fp32. Ours also takes the KL, and gives the indexers gradients."""
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.DeepseekV32Config(**_MODEL))
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        model = sksa_train.load_model(folder)
    ids = torch.randint(_MODEL["vocab_size"], (1, n))

    def their_step() -> float:
        loss = theirs(ids, labels=ids, use_cache=False).loss
        loss.backward()
        theirs.zero_grad()
        return loss.item()

    def our_step() -> float:
        read = read_batch(model.model, ids, kl=True)
        loss = model.lm_head(read.hidden[0, :-1], ids[0, 1:]).weighted / (n - 1)
        (loss + read.kl).backward()
        model.zero_grad()
        return loss.item()

    sides = {"transformers": their_step, "ours": our_step}
    (their_bytes, expected), (our_bytes, loss) = map(peak_tensor_bytes, sides.values())
    assert abs(loss - expected) < 1e-3 * expected, (loss, expected)
    times = best_times(sides, 1)
    print(f"transformers: {times['transformers']:.1f} s, {their_bytes / 2**20:,.0f} MiB")
    print(f"ours: {times['ours']:.1f} s, {our_bytes / 2**20:,.0f} MiB")
    print(f"{times['transformers'] / times['ours']:.2f}x, in {our_bytes / their_bytes:.2f} of the memory")


def main() -> None:
    parts = {part.__name__: part for part in (operators, step)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--tokens", type=int, default=8192)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.tokens)


if __name__ == "__main__":
    main()
