"""A real conversion through the Triton kernels in bf16, beside the same one on their PyTorch twins.

SmolLM2-135M's weights and Python's standard library go through warm-up, sparse training, export and the export's
prefill, for S-KSA and for DSA. Without a GPU the kernels run in the interpreter, on fewer tokens.

    python -m benchmarks.conversion [--layers 30] [--tokens 320] [--steps 2]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.routes import MODEL, real_texts
from sksa_train.ops.runtime.self_check import TOLERANCE

METHODS = ("sksa", "dsa")
Pairs = dict[str, tuple[float, float]]  # by name: a loss on the kernels, and on the twins


class Size(NamedTuple):
    layers: int
    tokens: int
    steps: int  # of each stage


ON_A_GPU, INTERPRETED = Size(30, 2048, 3), Size(30, 320, 2)


def _recipe(method: str, folder: Path, size: Size) -> Path:
    import transformers

    source = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    source.model.layers, source.config.num_hidden_layers = source.model.layers[: size.layers], size.layers
    source.save_pretrained(folder / "source")
    stages = [
        {"name": "warmup", "train": ["indexer"], "losses": {"kl": 1}, "kl_rows": size.tokens // 4, "lr": 1e-3},
        {"name": "sparse", "attention": "sparse", "losses": {"lm": 1, "kl": 1}, "lr": 1e-4, "indexer_lr": 1e-3},
    ]
    recipe = {
        "extends": f"smollm2_135m_{method}",
        "init": str(folder / "source"),
        "tokenizer": MODEL,
        "data": {"train": "python_stdlib_held_out", "held_out": None},  # a twelfth of the library is enough
        "seq_len": size.tokens,
        # The recipe's own at its 2,048 tokens, and less on shorter text, so that most rows still have to choose.
        "model": {method: {"budget": max(64, size.tokens // 64 * 6), "local_window": max(16, size.tokens // 32)}},
        "dtype": "bfloat16",
        "log": {"every": 1},
        "wandb": {"mode": "disabled"},
        "stages": [stage | {"steps": size.steps} for stage in stages],
    }
    (path := folder / "recipe.yaml").write_text(json.dumps(recipe))
    return path


def _losses(recipe: Path, backend: str, n_tokens: int) -> dict[str, float]:
    """Of each update, and of the export's prefill of text that it has not seen."""
    import transformers

    from sksa_train import load_model
    from sksa_train.model.cache import Cache

    run, device = recipe.with_name(backend), "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    command = [sys.executable, "-m", "sksa_train", "train", str(recipe), f"backend={backend}"]
    environment = os.environ | ({} if device == "cuda" else {"CUDA_VISIBLE_DEVICES": ""})
    subprocess.run([*command, f"output_dir={json.dumps(str(run))}"], env=environment, check=True)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    losses = {f"{x['stage']} {x['step']}: {name}": x[name] for x in lines for name in ("lm_loss", "kl_loss")}

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(real_texts()["prose"], return_tensors="pt", verbose=False).input_ids[:, :n_tokens].to(device)
    with torch.no_grad():
        logits = load_model(run / "export", torch.bfloat16, device)(ids, backend=backend, cache=Cache()).logits
    return losses | {
        "export: prefill's lm_loss": float(torch.nn.functional.cross_entropy(logits[0, :-1].float(), ids[0, 1:]))
    }


def convert(method: str, folder: Path, size: Size) -> Pairs:
    recipe = _recipe(method, folder, size)
    kernels, twins = (_losses(recipe, backend, size.tokens) for backend in ("triton", "torch"))
    return {name: (kernels[name], twins[name]) for name in twins}


def worst_gap(pairs: Pairs) -> float:
    """Raises unless every loss is within bf16's tolerance of the twins'."""
    gaps = {name: abs(ours - twins) / twins for name, (ours, twins) in pairs.items()}
    if not all(gap <= TOLERANCE[torch.bfloat16] for gap in gaps.values()):
        raise AssertionError(f"the kernels' losses leave the twins': {pairs}")
    return max(gaps.values())


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (ON_A_GPU if on_gpu else INTERPRETED)._asdict().items():
        parser.add_argument(f"--{name}", type=int, default=default)
    size = Size(**vars(parser.parse_args()))
    if not on_gpu:  # the interpreter uses one core, so each method gets its own
        os.environ |= {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(2 - on_gpu, get_context("spawn")) as pool:
        started = {method: pool.submit(convert, method, Path(scratch, method), size) for method in METHODS}
        results = {method: future.result() for method, future in started.items()}
    print(f"\n{size}\n| Method | Loss | Kernels | Twins |")
    for method, pairs in results.items():
        print("\n".join(f"| {method} | {name} | {ours:.4f} | {twins:.4f} |" for name, (ours, twins) in pairs.items()))
    for method, pairs in results.items():
        print(f"{method}: the largest gap is {worst_gap(pairs):.2%}")


if __name__ == "__main__":
    main()
