"""What a launch settles before it touches the run's folder: its ranks and its kernels."""

import torch
import torch.distributed as dist

from sksa_train.errors import UserError
from sksa_train.ops.runtime.backend import kernels_for, resolve_backend
from sksa_train.ops.runtime.fusion import set_fusion
from sksa_train.parallel.mesh import Mesh, compute_dtype, join_job
from sksa_train.parallel.rank_zero import on_every_rank
from sksa_train.train.job import Job
from sksa_train.train.kernel_check import check_kernels


def checked_mesh(job: Job) -> Mesh:
    """Connect to the other ranks, and check that the job can run on each of them."""
    recipe, parallel = job.recipe, job.recipe.parallel
    device = join_job(parallel.timeout_minutes)
    job.data_parallel_size(dist.get_world_size())
    on_every_rank(job.check_files)
    on_every_rank(lambda: _check_backend(job, device))
    set_fusion(device.type == "cuda" if recipe.compile == "auto" else recipe.compile)
    return Mesh.create(device, parallel.tp, parallel.cp, parallel.ep, parallel.timeout_minutes)


def _check_backend(job: Job, device: torch.device) -> None:
    recipe, dtype = job.recipe, compute_dtype(job.recipe.dtype, device)
    try:
        kernels_for(recipe.backend, torch.empty(0, dtype=dtype, device=device))
    except ValueError as error:
        raise UserError(str(error)) from None
    if device.type == "cuda" and resolve_backend(recipe.backend, device) == "triton":
        check_kernels([stage.config for stage in job.stages], device, dtype, recipe.parallel.tp, recipe.parallel.cp)
