"""Which files `prepare` reads, and in what form."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from sksa_train.data.corpus import FLAT_META, INDEX, TOKENS
from sksa_train.data.hub_datasets import Part, could_be_on_hub, has_card_header, repository_files, saved_files
from sksa_train.data.manifest import MANIFEST
from sksa_train.errors import UserError

Format = Literal["auto", "jsonl", "parquet", "arrow", "csv", "tsv", "text"]
_FORMATS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_FORMATS |= {".arrow": "arrow", ".feather": "arrow", ".csv": "csv", ".tsv": "tsv"}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}
_ABOUT = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?", re.IGNORECASE)
_TRAIN, _HELD_OUT = (re.compile(f"(?<![a-z])({x})(?![a-z])") for x in ("train", "test|validation|valid|val|dev"))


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
    """In the order given, and a folder's files by name."""
    files = []
    try:
        for path in (Path(os.path.expanduser(path)) for path in paths):  # noqa: PTH111 (Path raises on ~typo)
            if path.is_dir():
                found = _folder_files(path, part, include)
            elif not path.exists() and could_be_on_hub(path) and not _is_table(path):
                found = repository_files(path, part)
            else:
                found = [path]
            if not found:
                raise UserError(f"{path} holds no files" + (f" that match {', '.join(include)}" if include else ""))
            files += [_describe(file, format) for file in found]
    except OSError as error:
        raise UserError(f"cannot read {error.filename} ({error.strerror})") from None
    return files


def _folder_files(folder: Path, part: Part, include: Sequence[str]) -> list[Path]:
    """A dataset's are those of one split. Its card and its licence are no documents."""
    files = list(_walk(folder, part))
    tables = [file for file in files if _is_table(file)]
    is_repository = tables and saved_files(folder, part) is None and (any(part) or has_card_header(folder))
    if is_repository:
        files = repository_files(folder, part, tables)
    elif tables and all(_is_table(file) or _ABOUT.fullmatch(file.name) for file in files):
        files = tables
    files = [file for file in files if not include or any(map(file.match, include))]
    names = [] if is_repository else [str(file.relative_to(folder)) for file in files if _is_table(file)]
    if (held_out := next(filter(_HELD_OUT.search, names), None)) and any(map(_TRAIN.search, names)):
        raise UserError(f"{folder} has training data beside {held_out}; name the files to read, or choose with --split")
    return files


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
