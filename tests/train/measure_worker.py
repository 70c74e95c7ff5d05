"""Real updates under DeepSpeed on gloo. Writes each case's peak resident memory and its collectives."""

import gc
import json
import re
import sys
import warnings
from pathlib import Path

warnings.simplefilter("ignore")

import numpy as np  # noqa: E402
import torch.distributed as dist  # noqa: E402

from sksa_train.parallel.mesh import Mesh, join_job  # noqa: E402
from sksa_train.recipe.loading import load_recipe  # noqa: E402
from sksa_train.train.batches import Batch, Counts, Pack  # noqa: E402
from sksa_train.train.engine import Engine  # noqa: E402
from sksa_train.train.planning.job import plan_job  # noqa: E402
from tests.train.jobs import EVERY_KIND  # noqa: E402

trace = []


def watch(method, name):
    """Every library's collectives end in these methods."""
    original = getattr(dist.ProcessGroup, method)

    def watched(group, *args, **kwargs):
        n, tensors = group.size(), [x[0] if isinstance(x, list) else x for x in args[:2]]
        own = tensors[name in ("all_gather", "all_gather_list", "all_to_all", "reduce_scatter")]
        sends = receives = [own.nbytes // (n if name == "reduce_scatter" else 1)] * n
        if name == "all_to_all":
            row = own.shape[1:].numel() * own.element_size()
            receives, sends = ([rows * row for rows in sizes] for sizes in args[2:4])
        trace.append((dist.get_process_group_ranks(group), name, str(own.dtype), sends, receives))
        return original(group, *args, **kwargs)

    setattr(dist.ProcessGroup, method, watched)


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(stage_name, overrides, lengths):
    """`lengths` are a pack's documents, by data-parallel rank."""
    job = plan_job(load_recipe(EVERY_KIND, overrides))
    stage = next(stage for stage in job.stages if stage.name == stage_name)
    mesh = Mesh.create(device, job.recipe.parallel.tp, job.recipe.parallel.cp, job.recipe.parallel.ep)
    sizes = np.array(lengths[mesh.dp.rank()])
    tokens = np.random.default_rng(0).integers(0, stage.config.vocab_size, sizes.sum())
    counts = Counts(10**4, 10**4, dict.fromkeys(stage.config.routed_layers, 10**4))
    batch = Batch([Pack(sizes, tokens, tokens)] * (stage.batch_size // mesh.dp.size()), counts, 0)
    gc.collect()
    before = resident("VmRSS")
    engine = Engine(job.recipe, stage, mesh)
    engine.state.load_weights(lambda pieces: [piece.data.uniform_(-0.05, 0.05) for piece in pieces])
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    trace.clear()
    assert engine.update(stage.first_step, batch, measure=True).applied
    result = {"peak": resident("VmHWM") - before, "trace": list(trace)}
    engine.close()
    return result


METHODS = {
    "all_reduce": ["allreduce"],
    "broadcast": ["broadcast"],
    "all_gather": ["all_gather_single", "_allgather_base"],
    "all_gather_list": ["allgather"],
    "reduce_scatter": ["reduce_scatter_single", "_reduce_scatter_base"],
    "all_to_all": ["all_to_all_single", "alltoall_base"],
}
for name, methods in METHODS.items():
    watch(next(method for method in methods if hasattr(dist.ProcessGroup, method)), name)
device, folder = join_job(2), Path(sys.argv[1])
results = {name: measure(*case) for name, case in json.loads((folder / "cases.json").read_text()).items()}
(folder / f"{dist.get_rank()}.json").write_text(json.dumps(results))
dist.destroy_process_group()
