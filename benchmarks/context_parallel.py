"""Two context-parallel ranks on two cores against one rank on one core: whole sparse updates under DeepSpeed.

python -m benchmarks.context_parallel
"""

import argparse
import multiprocessing
import os
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

RECIPE = {
    "output_dir": "unused",
    "data": {"train": "unused"},
    "batch_size": 1,
    "model": {
        "vocab_size": 4096,
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "layers": "[cksa]*3+[sksa]",
        "summary": {"window_chunks": 32, "group_size": 32},
        "sksa": {"budget": 256, "local_window": 256, "heads": 4, "head_dim": 64, "query_rank": 64, "rope_dim": 32},
    },
    "stages": [{"name": "sparse", "attention": "sparse", "losses": {"lm": 1, "kl": 1}, "steps": 1, "lr": 1e-5}],
}


def one_rank(rank: int, size: int, length: int, repeats: int, meeting_place: Path) -> tuple[float, int]:
    """The best time of an update on one document, and the peak of the tensors that an update makes."""
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    warnings.simplefilter("ignore")

    import numpy as np
    import torch.distributed as dist

    from benchmarks.timing import best_times, peak_tensor_bytes
    from sksa_train.parallel.mesh import Mesh, join_job
    from sksa_train.recipe.schema import Recipe
    from sksa_train.train.batches import Batch, Counts, Pack
    from sksa_train.train.engine import Engine
    from sksa_train.train.planning.job import plan_job
    from sksa_train.train.startup.start import load_stage

    dist.init_process_group("gloo", meeting_place.as_uri(), rank=rank, world_size=size)
    job = plan_job(Recipe.model_validate(RECIPE | {"seq_len": length}))
    engine = Engine(job.recipe, job.stages[0], Mesh.create(join_job(), tp=1, cp=size))
    load_stage(engine, None, 0)
    text = np.frombuffer("".join(topics.values()).encode()[: length + 1], np.uint8).astype(np.int64)
    counts = Counts(length, length, dict.fromkeys(engine.stage.config.routed_layers, length))
    batch = Batch([Pack(np.array([length]), text[:-1], text[1:])], counts, 0)

    def update() -> None:
        assert engine.update(1, batch, measure=False).applied

    memory, _ = peak_tensor_bytes(update)  # also the warm-up
    seconds = best_times({"update": update}, repeats)["update"]
    dist.destroy_process_group()
    return seconds, memory


def measure(size: int, length: int, repeats: int) -> tuple[float, int]:
    """Of the slowest and of the fullest rank."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, spawn) as pool:
        ranks = [pool.submit(one_rank, rank, size, length, repeats, Path(folder, "store")) for rank in range(size)]
        seconds, memory = zip(*(rank.result() for rank in ranks), strict=True)
    return max(seconds), max(memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    alone, sharded = (measure(size, options.length, options.repeats) for size in (1, 2))
    for name, (seconds, memory) in (("one rank", alone), ("cp=2", sharded)):
        print(f"{name}: {seconds:.2f} s per update, {memory / 2**20:.0f} MiB of activations per rank")
    speed, share = alone[0] / sharded[0], sharded[1] / alone[1]
    print(f"at {options.length} tokens: {speed:.2f}x the speed, in {share:.0%} of the memory")


if __name__ == "__main__":
    main()
