"""The warm-up of SmolLM2-135M's indexers, through the trainer's engine: with the KL on sampled rows, and on all.

python -m benchmarks.warm_up cost --tokens 8192
python -m benchmarks.warm_up learning --tokens 8192 --minutes 2 --dtype bfloat16
"""

import argparse
import sysconfig
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.routes import MODEL, real_texts
from benchmarks.timing import best_times
from sksa_train.model.context import EVERY_ROW
from sksa_train.model.inference import read_batch
from sksa_train.ops.lm_loss import IGNORE
from sksa_train.parallel.mesh import Mesh, join_job
from sksa_train.recipe.loading import load_recipe
from sksa_train.recipe.schema import LossWeights
from sksa_train.train.batches import Batch, Counts, Pack
from sksa_train.train.engine import Engine
from sksa_train.train.losses.objective import Measures, Request
from sksa_train.train.planning.job import plan_job
from sksa_train.train.stage_model import context_for
from sksa_train.train.startup.start import load_stage


class WarmUp:
    def __init__(self, method: str, n_tokens: int, dtype: str) -> None:
        self.recipe, self.overrides = f"smollm2_135m_{method}", [f"seq_len={n_tokens}", f"dtype={dtype}"]
        self.mesh, tokenizer = Mesh.create(join_job(), tp=1, cp=1), transformers.AutoTokenizer.from_pretrained(MODEL)
        held_out = list(real_texts().values())
        modules = (path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
        long = [text for text in modules if len(text) > 5 * n_tokens and text not in held_out][:64]
        self.train, self.held_out = (
            [np.array(ids[:n_tokens]) for ids in tokenizer(texts, verbose=False).input_ids if len(ids) >= n_tokens]
            for texts in (long, held_out)
        )

    @contextmanager
    def engine(self, *changes: str) -> Iterator[Engine]:
        """`changes` are to the recipe's one stage."""
        job = plan_job(load_recipe(self.recipe, [*self.overrides, *(f"stages.warmup.{x}" for x in changes)]))
        with closing(Engine(job.recipe, job.stages[0], self.mesh)) as engine:
            load_stage(engine, job.init, 0)
            yield engine


def batch_of(engine: Engine, tokens: np.ndarray) -> Batch:
    n = len(tokens)
    kl_rows = {layer: n - own.first_position_with(1) for layer, own in engine.stage.config.routed_layers.items()}
    return Batch([Pack(np.array([n]), tokens, np.r_[tokens[1:], IGNORE])], Counts(n, n - 1, kl_rows), 0, n)


def cost(warm_up: WarmUp, _: float) -> None:
    """An update, in dense forwards of the same model without its head."""
    for rows in ("auto", "all"):
        with warm_up.engine(f"kl_rows={rows}") as engine:
            batch, decoder = batch_of(engine, warm_up.train[0]), engine.lm.model
            tokens = torch.from_numpy(batch.packs[0].tokens).to(warm_up.mesh.device)[None]
            work = {
                "forward": torch.no_grad()(lambda: read_batch(decoder, tokens, sparse=False)),  # noqa: B023
                "update": lambda: engine.update(1, batch, measure=False),  # noqa: B023
            }
            forward, update = best_times(work, 2 if rows == "auto" else 1).values()
        print(f"kl_rows {rows}: {update:.1f} s, a forward {forward:.1f} s, ratio {update / forward:.2f}", flush=True)


@torch.no_grad()
def _held_out_kl(engine: Engine, tokens: np.ndarray) -> float:
    batch, measures = batch_of(engine, tokens), Measures()
    context = context_for(engine.recipe, engine.stage, 1, batch.packs[0], engine.mesh, kl_sample=EVERY_ROW)
    engine.deepspeed(batch.packs[0], Request(context, LossWeights(kl=1), batch.counts, False), measures)
    return float(measures["kl_loss"])


def learning(warm_up: WarmUp, minutes: float) -> None:
    """As many updates as fit the time, with the recipe's schedule stretched over them."""
    print("| kl_rows | Updates | Seconds | Held-out KL on all rows: code, prose | Sparse perplexity over dense |")
    dense: list[float] = []
    for rows in ("auto", "all"):
        with warm_up.engine(f"kl_rows={rows}") as engine:
            batch = batch_of(engine, warm_up.train[0])
            seconds = best_times({"update": lambda: engine.update(1, batch, measure=False)}, 2)["update"]  # noqa: B023
        steps = max(2, round(60 * minutes / seconds))
        with warm_up.engine(
            f"kl_rows={rows}", f"steps={steps}", f"decay={steps // 2}", f"warmup={steps // 20 + 1}"
        ) as engine:
            start = time.perf_counter()
            for step, tokens in zip(range(1, steps + 1), cycle(warm_up.train), strict=False):
                engine.update(step, batch_of(engine, tokens), measure=False)
            seconds, batches = time.perf_counter() - start, [batch_of(engine, x) for x in warm_up.held_out]
            dense = dense or [engine.lm_loss(steps, batch, sparse=False) for batch in batches]
            lost = [np.expm1(engine.lm_loss(steps, x, True) - y) for x, y in zip(batches, dense, strict=True)]
            kl = ", ".join(f"{_held_out_kl(engine, tokens):.3f}" for tokens in warm_up.held_out)
        print(f"| {rows} | {steps} | {seconds:.0f} | {kl} | {', '.join(f'{x:+.1%}' for x in lost)} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (cost, learning)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--method", choices=("dsa", "sksa"), default="dsa")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--minutes", type=float, default=2, help="of training, for each choice of rows")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    arguments = parser.parse_args()
    parts[arguments.part](WarmUp(arguments.method, arguments.tokens, arguments.dtype), arguments.minutes)


if __name__ == "__main__":
    main()
