"""What a run takes over from its source besides the weights, and hands on in every checkpoint."""

import tempfile
from pathlib import Path
from typing import Any

from sksa_train.checkpoint.store import CHECKPOINTS, TOKENIZER, list_checkpoints
from sksa_train.data.dataset import Dataset
from sksa_train.data.tokenizer import BYTES, load_tokenizer, vocabulary_hash
from sksa_train.errors import UserError
from sksa_train.train.job import Job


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


def carried_files(job: Job, tokenizer: Any) -> dict[str, bytes]:
    """A checkpoint carries them, since a folder can move and a hub model can change."""
    if tokenizer is None or tokenizer.name_or_path == BYTES:
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(Path(scratch) / TOKENIZER)
        paths = [path for path in Path(scratch).rglob("*") if path.is_file()]
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths}
