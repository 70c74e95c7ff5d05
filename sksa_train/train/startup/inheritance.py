"""What a run takes over from its source besides the weights, and hands on in every checkpoint."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from sksa_train.checkpoint.store import CHECKPOINTS, MANIFEST, Checkpoint, DamagedCheckpoint, list_checkpoints
from sksa_train.data.dataset import Dataset
from sksa_train.data.tokenizer import BYTES, load_tokenizer, vocabulary_hash
from sksa_train.errors import UserError
from sksa_train.hf.carried.files import Carried
from sksa_train.hf.carried.origin import carried_by
from sksa_train.hf.carried.tokenizer import check_fits, files_of
from sksa_train.hf.sources import CheckpointSource
from sksa_train.train.planning.job import Job


def checked_tokenizer(job: Job) -> Any:
    """The run's tokenizer. Once it has begun, that is the one in its checkpoints."""
    start = _starting_checkpoint(job)
    if start and start.tokenizer:
        tokenizer = _continued_tokenizer(job, start)
    elif job.tokenizer:
        tokenizer = _named_tokenizer(job.tokenizer)
    else:
        tokenizer = None
        _check_corpora_agree(job)
    if tokenizer is not None:
        check_fits(tokenizer, job.final_config.vocab_size, "model.vocab_size")
        _check_against_init(job, tokenizer)
        job.check_files(tokenizer)
    try:
        if not start:
            carried_by(job.init)  # so that a mistake in its files is found here, where all ranks hear of it
    except UserError as error:
        raise UserError(f"init: {error}") from None
    return tokenizer


def carried_files(job: Job, tokenizer: Any) -> dict[str, bytes]:
    """Rank 0 adds them to every checkpoint, since a folder can move and a hub model can change."""
    if dist.is_initialized() and dist.get_rank() > 0:
        return {}
    source = _starting_checkpoint(job) or job.init
    carried = carried_by(source)
    if tokenizer is not None and not (source and carried.tokenizer and _same(tokenizer.name_or_path, source.tokenizer)):
        carried = carried.with_tokenizer(tokenizer, {} if job.tokenizer == BYTES else files_of(tokenizer))
    return carried.attachments()


def _same(name: str, other: str | None) -> bool:
    return other is not None and Path(name).expanduser().resolve() == Path(other).expanduser().resolve()


def _starting_checkpoint(job: Job) -> CheckpointSource | None:
    """The run's newest whose small files are intact, or else that of `branch_from`."""
    found = list(list_checkpoints(Path(job.recipe.output_dir) / CHECKPOINTS).values())
    if not found and job.recipe.branch_from:
        path = Path(job.recipe.branch_from).expanduser()
        found = [Checkpoint(path)] if (path / MANIFEST).exists() else [*list_checkpoints(path / CHECKPOINTS).values()]
    for checkpoint in reversed(found):
        with suppress(DamagedCheckpoint):
            Carried.of_checkpoint(checkpoint)
            return CheckpointSource(checkpoint)
    return None


def _named_tokenizer(name: str) -> Any:
    try:
        return load_tokenizer(name)
    except UserError as error:
        raise UserError(f"tokenizer: {error}") from None


def _continued_tokenizer(job: Job, start: CheckpointSource) -> Any:
    """A branch may name one with other settings, such as a chat template. No run may change what its ids spell."""
    stored, name = _named_tokenizer(str(start.tokenizer)), job.tokenizer
    if not name or _same(name, start.tokenizer):
        return stored
    is_renamed = bool(job.recipe.tokenizer) and not _same(name, start.checkpoint.state["tokenizer"])
    try:
        named = _named_tokenizer(name)
    except UserError:
        if is_renamed:
            raise
        return stored  # it has moved away
    resumes, size = _has_begun(job), len(stored)
    if vocabulary_hash(named, size) != vocabulary_hash(stored, size):
        difference = "vocabulary"
    elif resumes and (named.eos_token_id, named("")["input_ids"]) != (stored.eos_token_id, stored("")["input_ids"]):
        difference = "BOS or EOS"
    else:
        return named if is_renamed and not resumes else stored
    raise UserError(
        f"tokenizer: {name} has another {difference} than {start.checkpoint.folder} was trained with; "
        f"set `tokenizer` to {start.tokenizer}, or start a new run"
    )


def _has_begun(job: Job) -> bool:
    return bool(list_checkpoints(Path(job.recipe.output_dir) / CHECKPOINTS))


def _check_against_init(job: Job, tokenizer: Any) -> None:
    """Ids that fit the embedding table but mean other tokens would train without any error."""
    if not (job.init and job.init.tokenizer and job.recipe.tokenizer) or _has_begun(job):
        return
    try:
        stored = load_tokenizer(job.init.tokenizer)
    except UserError:
        return  # which may be why the recipe names another
    if vocabulary_hash(stored, stored.vocab_size) != vocabulary_hash(tokenizer, stored.vocab_size):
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
