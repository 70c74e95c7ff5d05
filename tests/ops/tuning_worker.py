"""One of two ranks that tune together: FOLDER RANK WHAT_ITS_CACHE_HOLDS."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from sksa_train.ops.runtime.launch import recording
from sksa_train.ops.runtime.tuning_cache import cache_file, store
from sksa_train.train.startup.kernel_check import Variant, tune_kernels
from tests.ops.test_tuning import ATTENTION, CPU


def from_all_ranks(own):
    values = [None, None]
    dist.all_gather_object(values, own)
    return values


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    os.environ |= {"SKSA_TUNING_DIR": str(folder / f"node {rank}"), "GLOO_SOCKET_IFNAME": "lo"}
    store(CPU, json.loads(sys.argv[3]))
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    variants = [ATTENTION, Variant("selection", ATTENTION.arguments[-1:])]
    with recording() as launches:
        tuned = tune_kernels(variants, CPU, torch.bfloat16, 16, from_all_ranks=from_all_ranks, rank=rank)
    timed = any(x.kernel.__name__ == "query_tile_kernel" and x.args[0].is_cpu for x in launches)
    result = {"tuned": tuned, "stored": json.loads(cache_file(CPU).read_text()), "timed attention": timed}
    (folder / f"{rank}.json").write_text(json.dumps(result))
    dist.destroy_process_group()
