"""What a source hands on to a run or an export."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sksa_train.checkpoint.store import MANIFEST, Checkpoint
from sksa_train.errors import UserError
from sksa_train.hf.carried.files import Carried, carries_settings
from sksa_train.hf.carried.tokenizer import alike, files_at, for_transformers_4, opened
from sksa_train.hf.files.folder import Files
from sksa_train.hf.sources import CheckpointSource, HuggingFaceSource, Source, open_source, stored_shapes
from sksa_train.model.config import ModelConfig


def carried_by(source: Source | None, descendants: tuple[Path, ...] = ()) -> Carried:
    if isinstance(source, HuggingFaceSource):
        return Carried.of_folder(source.name, source.file, source.tokenizer is not None)
    if not isinstance(source, CheckpointSource):
        return Carried()
    if carries_settings(source.checkpoint):
        return Carried.of_checkpoint(source.checkpoint)
    return _recovered(source.checkpoint, (*descendants, source.checkpoint.folder.resolve()))


def _recovered(checkpoint: Checkpoint, descendants: tuple[Path, ...]) -> Carried:
    """Format 1 kept only a tokenizer, which it had saved anew. The rest is with the run's `init`, if anywhere."""
    saved, carried = Carried.of_checkpoint(checkpoint).tokenizer, Carried()
    if name := checkpoint.state["identity"]["init"]:
        if found := next(_inits(checkpoint, name, descendants), None):
            carried = found
        else:
            warnings.warn(
                f"{checkpoint.folder} was written without its model's stop tokens, sampling defaults and licence, and "
                f"its init, {name}, is gone or has changed. Put that back to recover them",
                stacklevel=1,
            )
    if (tokenizer := opened(saved)) is None:
        return replace(carried, tokenizer=saved)
    originals = (files for files in _tokenizers(checkpoint, carried) if alike(opened(files), tokenizer))
    return carried.with_tokenizer(tokenizer, next(originals, for_transformers_4(saved)))


def _inits(checkpoint: Checkpoint, name: str, descendants: tuple[Path, ...]) -> Iterator[Carried]:
    """What the models of that name carry, if they have the shapes that the run began with."""
    shapes = stored_shapes(ModelConfig.from_dict(checkpoint.state["init_model"]))
    folders = [base / Path(name).expanduser() for base in (Path(), *checkpoint.folder.resolve().parents)]
    if (used := Path(checkpoint.state["tokenizer"] or "")).is_absolute() and used.match(name):
        folders.insert(0, used)  # where the run itself found it
    places = [str(folder) for folder in folders if folder.is_dir()]
    for place in places or [name] * (len(Path(name).parts) == 2):
        with suppress(UserError):
            source = open_source(place, verify=False)
            is_circle = isinstance(source, CheckpointSource) and source.checkpoint.folder.resolve() in descendants
            if not is_circle and stored_shapes(source.config) == shapes:
                yield carried_by(source, descendants)


def _tokenizers(checkpoint: Checkpoint, init: Carried) -> Iterator[Files]:
    yield init.tokenizer
    name = checkpoint.state["tokenizer"]
    # In another checkpoint's folder it was saved anew as well.
    if name and not (Path(name).parent / MANIFEST).exists():
        with suppress(UserError):
            yield files_at(name)
