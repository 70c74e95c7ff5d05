"""What a launch settles before it touches the run's folder: its ranks, its kernels and its tokenizer."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from sksa_train.checkpoint.store import CHECKPOINTS, TOKENIZER, list_checkpoints
from sksa_train.data.dataset import Dataset
from sksa_train.data.tokenizer import BYTES, load_tokenizer, vocabulary_hash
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


def checked_tokenizer(job: Job) -> Any:
    if not job.tokenizer:
        _check_corpora_agree(job)
        return None
    try:
        tokenizer = load_tokenizer(job.tokenizer)
    except UserError as error:
        raise UserError(f"tokenizer: {error}") from None
    if len(tokenizer) > (size := job.final_config.vocab_size):
        raise UserError(f"tokenizer has {len(tokenizer)} tokens but model.vocab_size is {size}; make them agree")
    _check_against_init(job, tokenizer)
    job.check_files(tokenizer)
    return tokenizer


def _has_begun(job: Job) -> bool:
    return bool(list_checkpoints(Path(job.recipe.output_dir) / CHECKPOINTS))


def _check_against_init(job: Job, tokenizer: Any) -> None:
    """Ids that fit the embedding table but mean other tokens would train without any error."""
    if not (job.init and job.init.tokenizer and job.recipe.tokenizer) or _has_begun(job):
        return
    try:
        own = load_tokenizer(job.init.tokenizer)
    except UserError:
        return  # which may be why the recipe names another
    if vocabulary_hash(own, own.vocab_size) != vocabulary_hash(tokenizer, own.vocab_size):
        raise UserError(
            f"tokenizer is {job.recipe.tokenizer}, whose vocabulary is not the one that {job.recipe.init} was trained "
            "with; remove `tokenizer` to use that model's own, or swap it on purpose with `export --tokenizer`"
        )


def _check_corpora_agree(job: Job) -> None:
    """With no tokenizer to compare them with, they are compared with each other."""
    names = (*job.recipe.data.train, *(job.recipe.data.held_out or ()))
    made_by = {
        corpus.manifest.vocabulary_hash: f"{corpus.prefix} was prepared with {corpus.manifest.tokenizer}"
        for name in names
        for corpus in Dataset(name).shares
        if corpus.manifest and corpus.manifest.vocabulary_hash
    }
    if len(made_by) > 1 and not _has_begun(job):
        first, second, *_ = made_by.values()
        raise UserError(f"data: {first}, but {second}; prepare all with the model's tokenizer, and set `tokenizer`")


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    """A checkpoint carries them, since a folder can move and a hub model can change."""
    if tokenizer is None or tokenizer.name_or_path == BYTES:
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(Path(scratch) / TOKENIZER)
        paths = [path for path in Path(scratch).rglob("*") if path.is_file()]
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths}
