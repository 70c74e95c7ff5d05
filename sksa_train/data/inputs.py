"""Which files `prepare` reads, and in what form."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from sksa_train.data.corpus import FLAT_META, INDEX, TOKENS
from sksa_train.data.manifest import MANIFEST
from sksa_train.errors import UserError

Format = Literal["auto", "jsonl", "parquet", "text"]
_FORMATS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}


class InputFile(NamedTuple):
    path: Path
    size: int
    codec: str | None
    suffix: str  # before the codec's
    format: Format  # `auto` is text, unless it looks like records


def find_inputs(paths: Sequence[Path], include: Sequence[str] = (), format: Format = "auto") -> list[InputFile]:
    """In the order given, and a folder's files by name."""
    files = []
    try:
        for path in (Path(os.path.expanduser(path)) for path in paths):  # noqa: PTH111 (Path raises on ~typo)
            found = [path]
            if path.is_dir():
                found = [file for file in _walk(path) if not include or any(map(file.match, include))]
            if not found:
                raise UserError(f"{path} holds no files" + (f" that match {', '.join(include)}" if include else ""))
            files += [_describe(file, format) for file in found]
    except OSError as error:
        raise UserError(f"cannot read {error.filename} ({error.strerror})") from None
    return files


def is_records(path: Path) -> bool:
    """By its name. A .json or .txt file can also be a mixture list."""
    return path.suffix.lower() in {*_FORMATS, *_CODECS} - {".json"}


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Without hidden files and prepared corpora. Links are followed, but not in circles."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(Path(entry), (*above, real))
        elif not entry.name.endswith((TOKENS, INDEX, FLAT_META, MANIFEST)):
            yield Path(entry)


def _describe(path: Path, format: Format) -> InputFile:
    size, codec = path.stat().st_size, _CODECS.get(path.suffix.lower())
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device; save its content to a file")
    suffix = (path.with_suffix("") if codec else path).suffix.lower()
    return InputFile(path, size, codec, suffix, _FORMATS.get(suffix, format) if format == "auto" else format)
