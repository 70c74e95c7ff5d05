"""The MoE block's forward and backward against each of transformers' expert implementations.

python -m benchmarks.moe [--rows 2048]
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from benchmarks.timing import best_times
from sksa_train.model.config import ModelConfig, MoeConfig
from sksa_train.model.context import ForwardContext, LayerState
from sksa_train.model.feed_forward.router import MixtureOfExperts
from sksa_train.model.layers.factory import Factory
from sksa_train.model.sequence.view import View

HIDDEN = 512
SHAPES = [MoeConfig(experts=8, top_k=2, intermediate_size=1024), MoeConfig(experts=64, top_k=8, intermediate_size=256)]
_BATCHED_LIMIT = 2**31  # bytes: `batched_mm` copies an expert's weights for every row


def _blocks(moe: MoeConfig, rows: int, x: Tensor) -> dict[str, tuple[nn.Module, Callable[[], Tensor]]]:
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2}
    sizes = {"vocab_size": 1, "intermediate_size": 1, "num_hidden_layers": 1, "max_position_embeddings": rows}
    ours = MixtureOfExperts(ModelConfig(hidden_size=HIDDEN, moe=moe, **heads, **sizes), Factory()).to(x)
    for parameter in ours.parameters():
        parameter.data.normal_(0, HIDDEN**-0.5)
    run = ForwardContext(View([rows], 1, x.device))
    blocks = {"ours": (ours, lambda: ours(x, run, LayerState(), {}))}
    copied = rows * moe.top_k * 2 * moe.intermediate_size * HIDDEN * x.element_size()
    for name in ("eager", "grouped_mm", "batched_mm")[: 3 if copied < _BATCHED_LIMIT else 2]:
        config = Qwen3MoeConfig(
            hidden_size=HIDDEN,
            num_experts=moe.experts,
            num_experts_per_tok=moe.top_k,
            moe_intermediate_size=moe.intermediate_size,
            norm_topk_prob=True,
            experts_implementation=name,
        )
        theirs = Qwen3MoeSparseMoeBlock(config).to(x)
        theirs.load_state_dict({key: ours.state_dict()[key].view_as(y) for key, y in theirs.state_dict().items()})
        blocks[name] = theirs, lambda theirs=theirs: theirs(x[None])[0]
    return blocks


def measure(moe: MoeConfig, rows: int, repeats: int) -> dict[str, float]:
    torch.manual_seed(0)
    x, grad = torch.randn(rows, HIDDEN, requires_grad=True), torch.randn(rows, HIDDEN)
    work = {
        name: lambda block=block, forward=forward: torch.autograd.grad(forward(), [x, *block.parameters()], grad)
        for name, (block, forward) in _blocks(moe, rows, x).items()
    }
    torch.testing.assert_close(work["ours"]()[0], work["grouped_mm"]()[0], atol=1e-4, rtol=0)
    # New rows each round, as in training: with the same group sizes oneDNN would reuse all its kernels.
    times = best_times({"new rows": x.data.normal_} | work, repeats)
    return {name: times[name] for name in work}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[32, 512, 2048, 8192])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Experts | Rows | Ours | transformers' fastest | Ratio |\n|---|---|---|---|---|")
    for moe in SHAPES:
        for rows in options.rows:
            times = measure(moe, rows, options.repeats)
            ours, peer = times.pop("ours"), min(times, key=times.__getitem__)
            cells = f"{1e3 * ours:.0f} ms | {1e3 * times[peer]:.0f} ms (`{peer}`) | {times[peer] / ours:.2f}x"
            print(f"| {moe.top_k} of {moe.experts} | {rows:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
