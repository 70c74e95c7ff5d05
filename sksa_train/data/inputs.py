"""Which files `prepare` reads, and in what form."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from sksa_train.data.corpus import FLAT_META, INDEX, TOKENS
from sksa_train.data.hub_datasets import CARD, Part, could_be_on_hub, has_card_header, repository_files, saved_files
from sksa_train.data.manifest import MANIFEST
from sksa_train.errors import UserError

Format = Literal["auto", "jsonl", "parquet", "arrow", "csv", "tsv", "text"]
_FORMATS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_FORMATS |= {".arrow": "arrow", ".feather": "arrow", ".csv": "csv", ".tsv": "tsv"}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}


class InputFile(NamedTuple):
    path: Path
    size: int
    codec: str | None
    suffix: str  # before the codec's
    format: Format  # `auto` is text, unless it looks like records


def find_inputs(
    paths: Sequence[Path],
    include: Sequence[str] = (),
    format: Format = "auto",
    part: Part = Part(),  # noqa: B008
) -> list[InputFile]:
    """In the order given, and a folder's files by name. With `include`, a dataset's folder is one like any other."""
    files = []
    try:
        for path in (Path(os.path.expanduser(path)) for path in paths):  # noqa: PTH111 (Path raises on ~typo)
            found = None if include and path.is_dir() else _dataset_files(path, part)
            if found is None and path.is_dir():
                found = [file for file in _walk(path, part) if not include or any(map(file.match, include))]
            found = [path] if found is None else found
            if not found:
                raise UserError(f"{path} holds no files" + (f" that match {', '.join(include)}" if include else ""))
            files += [_describe(file, format) for file in found]
    except OSError as error:
        raise UserError(f"cannot read {error.filename} ({error.strerror})") from None
    return files


def _dataset_files(path: Path, part: Part) -> list[Path] | None:
    """None for what is no Hugging Face dataset. A repository has records and a card, which is no document."""
    if not path.exists():
        return repository_files(path, part) if could_be_on_hub(path) and not _is_table(path) else None
    if (saved := saved_files(path, part)) is not None or not path.is_dir():
        return saved
    if any(part):
        return repository_files(path, part)
    if not (path / CARD).is_file():
        return None
    are_tables = [_is_table(file) for file in _walk(path, part) if file != path / CARD]
    return repository_files(path, part) if any(are_tables) and (all(are_tables) or has_card_header(path)) else None


def _suffix(path: Path) -> str:
    """Before any codec's."""
    return (path.with_suffix("") if path.suffix.lower() in _CODECS else path).suffix.lower()


def _is_table(path: Path) -> bool:
    return _suffix(path) in _FORMATS


def is_records(path: Path) -> bool:
    """By its name. A .json or .txt file can also be a mixture list."""
    return path.suffix.lower() in {*_FORMATS, *_CODECS} - {".json"}


def _walk(folder: Path, part: Part, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Without hidden files and prepared corpora. Links are followed, but not in circles."""
    if (real := folder.resolve()) in above:
        return
    if (saved := saved_files(folder, part)) is not None:
        yield from saved
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(Path(entry), part, (*above, real))
        elif not entry.name.endswith((TOKENS, INDEX, FLAT_META, MANIFEST)):
            yield Path(entry)


def _describe(path: Path, format: Format) -> InputFile:
    size, codec = path.stat().st_size, _CODECS.get(path.suffix.lower())
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device; save its content to a file")
    suffix = _suffix(path)
    return InputFile(path, size, codec, suffix, _FORMATS.get(suffix, format) if format == "auto" else format)
