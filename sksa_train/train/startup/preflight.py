"""What a launch settles before it touches the run's folder: its ranks and its kernels."""

import torch
import torch.distributed as dist

from sksa_train.errors import UserError
from sksa_train.ops.runtime.backend import kernels_for, resolve_backend
from sksa_train.ops.runtime.fusion import set_fusion
from sksa_train.parallel.mesh import Mesh, compute_dtype, from_all_ranks, join_job
from sksa_train.parallel.rank_zero import on_every_rank, say
from sksa_train.train.planning.job import Job
from sksa_train.train.startup.agreement import check_ranks_agree
from sksa_train.train.startup.kernel_check import check_kernels, check_recurrence, kernel_variants, tune_kernels


def checked_mesh(job: Job) -> Mesh:
    """Connect to the other ranks, and check that the job can run on each of them."""
    recipe, parallel = job.recipe, job.recipe.parallel
    device = join_job(parallel.timeout_minutes)
    job.data_parallel_size(dist.get_world_size())
    on_every_rank(job.check_files)
    check_ranks_agree(recipe)
    dtype = compute_dtype(recipe.dtype, device)
    on_every_rank(lambda: _check_backend(recipe.backend, device, dtype))
    if device.type == "cuda":
        configs = [stage.config for stage in job.stages if resolve_backend(recipe.backend, device) == "triton"]
        variants = kernel_variants(configs, parallel.tp, parallel.cp)
        if any(from_all_ranks(bool(variants))) and not recipe.deterministic:
            tune_kernels(variants, device, dtype, from_all_ranks=from_all_ranks, rank=dist.get_rank(), report=say)
        on_every_rank(lambda: check_kernels(variants, device, dtype, recipe.deterministic))
        if configs and (sizes := configs[0].deltanet):
            on_every_rank(lambda: check_recurrence(sizes, device, dtype))
    set_fusion(device.type == "cuda" if recipe.compile == "auto" else recipe.compile)
    return Mesh.create(device, parallel.tp, parallel.cp, parallel.ep, parallel.timeout_minutes)


def _check_backend(backend: str, device: torch.device, dtype: torch.dtype) -> None:
    try:
        kernels_for(backend, torch.empty(0, dtype=dtype, device=device))
    except ValueError as error:
        raise UserError(str(error)) from None
