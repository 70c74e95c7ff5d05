"""The CPU table: each figure is a ratio to a baseline timed in the same run, plans included.

python -m benchmarks.cpu attention pipeline step memory scaling
"""

import argparse
import multiprocessing
import sysconfig
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import dsa_pipeline
from benchmarks.routes import random_indexer, real_texts, teacher_routes
from benchmarks.timing import best_times, peak_tensor_bytes
from sksa_train.ops import sparse_attention
from sksa_train.ops.plan.twin import cheapest_tile, union_factor
from sksa_train.ops.runtime.probes import drifting_indexer
from sksa_train.ops.select.function import select_routes
from sksa_train.ops.visibility import Candidates, Selection

BLOCK, WINDOW, TOP_K = 4, 64, 64
HEADS, KV_HEADS, DIM = 9, 3, 64
MIXED_PACK = [4400, 36, 2100, 700, 12, 1500, 252]


def _candidates(lengths: list[int]) -> Candidates:
    sizes = torch.tensor(lengths)
    start = (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
    position = torch.arange(len(start)) - start
    return Candidates((start // BLOCK).int(), ((position - WINDOW + 1).clamp(min=0) // BLOCK).int(), BLOCK)


def _mask(routes: Tensor, candidates: Candidates) -> Tensor:
    n = len(routes)
    chosen = torch.where(routes >= 0, routes + candidates.origin[:, None], n // BLOCK).long()
    blocks = torch.zeros(n, n // BLOCK + 1, dtype=torch.bool).scatter_(1, chosen, True)[:, :-1]
    key = torch.arange(n)
    local = key >= ((candidates.origin + candidates.counts) * BLOCK)[:, None]
    return (blocks.repeat_interleave(BLOCK, 1) | local).tril()


def _attention_work(lengths: list[int], routes: Tensor) -> dict[str, Callable[[], Any]]:
    n, ends = sum(lengths), np.cumsum(lengths).tolist()
    inputs = [torch.randn(n, heads, DIM, requires_grad=True) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    grad = torch.randn(n, HEADS, DIM)

    def sdpa(tensors: Any, **options: Any) -> Tensor:
        heads_first = (x.transpose(0, 1)[None] for x in tensors)
        return F.scaled_dot_product_attention(*heads_first, enable_gqa=True, **options)[0].transpose(0, 1)

    def with_backward(out: Tensor) -> tuple[Tensor, ...]:
        return out, *torch.autograd.grad(out, inputs, grad)

    def documents() -> Any:
        return zip(*(x.split(lengths) for x in inputs), strict=True)

    return {
        "ours": lambda: with_backward(sparse_attention(*inputs, routes[:, None], ends, ends, BLOCK, WINDOW)),
        "dense": lambda: with_backward(torch.cat([sdpa(document, is_causal=True) for document in documents()])),
        "masked": lambda: with_backward(sdpa(inputs, attn_mask=_mask(routes, _candidates(lengths)))),
    }


def _synthetic_routes(make: Callable[..., Any], lengths: list[int]) -> Tensor:
    return select_routes(
        make(sum(lengths), sum(lengths) // BLOCK, 8, 64, block_size=BLOCK), _candidates(lengths), TOP_K
    )


def attention() -> None:
    """`sparse_attention` forward and backward against dense causal SDPA, and SDPA with the same mask."""
    cases = [
        (f"SmolLM2-135M on {name}", [8192], teacher_routes(text, _candidates([8192]), TOP_K))
        for name, text in real_texts().items()
    ]
    for name, make in (("drifting", drifting_indexer), ("random", random_indexer)):
        cases += [(name, lengths, _synthetic_routes(make, lengths)) for lengths in ([8192], MIXED_PACK)]
    print("| Routes | Tokens | Union factor | Ours, s | Over dense causal | Over dense mask |")
    for name, lengths, routes in cases:
        work = _attention_work(lengths, routes)
        masked, results = work.pop("masked"), []
        times = best_times(work) | best_times({"masked": lambda: results.append(masked())}, 1)  # noqa: B023
        torch.testing.assert_close(work["ours"](), results[0], rtol=1e-3, atol=1e-4)
        selection = Selection(routes, _candidates(lengths))
        factor = union_factor(
            selection, cheapest_tile(selection, HEADS // KV_HEADS, KV_HEADS, WINDOW), sum(lengths) // BLOCK
        )
        ratios = " | ".join(f"{times[other] / times['ours']:.1f}x" for other in ("dense", "masked"))
        tokens = f"{sum(lengths):,}" + (f" in {len(lengths)} documents" if len(lengths) > 1 else "")
        print(f"| {name} | {tokens} | {factor:.1f} | {times['ours']:.2f} | {ratios} |", flush=True)


def scaling() -> None:
    """The same at lengths that nothing was tuned on, as a picture."""
    from matplotlib.figure import Figure

    lengths, curves = [1500, 3000, 6000, 12000, 24000], dict[str, list[float]]()
    for n in lengths:
        drifting, random = (_attention_work([n], _synthetic_routes(x, [n])) for x in (drifting_indexer, random_indexer))
        work = {
            "dense causal SDPA": drifting["dense"],
            "random routes": random["ours"],
            "drifting routes": drifting["ours"],
        }
        times = best_times(work, 3 if n < 10000 else 1)
        print(n, {name: round(seconds, 3) for name, seconds in times.items()}, flush=True)
        for name, seconds in times.items():
            curves.setdefault(name, []).append(seconds)
    figure = Figure((5.6, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, seconds_by_length in curves.items():
        axes.loglog(lengths, seconds_by_length, "o-", label=name)
    axes.set(xlabel="tokens", ylabel="seconds", title="Attention forward and backward on a CPU")
    axes.set_xticks(lengths, [f"{n:,}" for n in lengths])
    axes.set_xticks([], minor=True)
    axes.legend()
    figure.savefig(Path(__file__).parents[1] / "docs/images/time_against_length.png", dpi=100)


def pipeline() -> None:
    """Top-k, attention and sparse KL with backward, against Megatron-Core 0.21's chunked DSA."""
    dsa_pipeline.compare(8192)


def _tokens(n: int) -> np.ndarray:
    import transformers

    text = "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py")))
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    return np.array(tokenizer(text[: 8 * n], verbose=False)["input_ids"][:n])


def _step_time(dense: bool, n: int, onednn: bool) -> float:
    from benchmarks import models

    tokens = _tokens(n)
    torch.backends.mkldnn.enabled = onednn  # type: ignore[assignment]
    if dense:
        model = models.new_dense_model(models.SMALL)
        models.dense_step(model, tokens[:256], recompute=False)()
        return best_times({"step": models.dense_step(model, tokens, recompute=False)}, 1)["step"]
    model = models.new_model(models.SMALL)
    warm_up = models.our_step(model, tokens[:2048], recompute=False, warm_up=True, lr=1e-3)
    for _ in range(6):
        warm_up()
    return best_times({"step": models.our_step(model, tokens, recompute=False)}, 1)["step"]


def _in_own_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def step(n: int = 16384) -> None:
    """A whole sparse step against the dense `transformers` model's. Needs about 20 GiB."""
    dense = _in_own_process(_step_time, True, n, True)
    print(f"dense transformers: {dense:.1f} s", flush=True)
    for name, onednn in (("ours", True), ("ours, with the baseline's matrix library", False)):
        seconds = _in_own_process(_step_time, False, n, onednn)
        print(f"{name}: {seconds:.1f} s, {dense / seconds:.2f}x", flush=True)


def memory() -> None:
    """Peak tensor memory of a step at 8K and at 80K tokens, on a narrow model where weights do not hide it."""
    from benchmarks import models

    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "head_dim": 16}
    narrow = replace(models.SMALL, num_attention_heads=2, num_key_value_heads=1, **sizes)  # type: ignore[arg-type]
    model = models.new_model(replace(narrow, sksa=replace(narrow.sksa, heads=2, head_dim=32)))
    for name, warm_up in (("sparse", False), ("warm-up", True)):
        steps = (models.our_step(model, np.arange(n) % 251, True, warm_up) for n in (8192, 81920))
        short, long = (peak_tensor_bytes(one)[0] / 2**20 for one in steps)
        print(f"{name} step: {short:.0f} MiB to {long:.0f} MiB, {long / short:.1f}x", flush=True)


def main() -> None:
    warnings.filterwarnings("ignore", module=r"megatron\.")
    parts = {part.__name__: part for part in (attention, pipeline, step, memory, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        torch.manual_seed(0)
        print(f"\n{name}: {parts[name].__doc__}", flush=True)
        parts[name]()


if __name__ == "__main__":
    main()
