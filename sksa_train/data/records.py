"""The texts in one input file. A fault names the file and its line or row."""

import gzip
import io
import json
import lzma
import re
import reprlib
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from sksa_train.data.inputs import InputFile
from sksa_train.errors import UserError

MAX_RECORD_BYTES = 32 * 2**20
_BUFFER_BYTES = 2**18
_PARQUET_ROWS = 64
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
_JSON_LINE = re.compile(r'\{\s*".*\}[ \t]*$', re.MULTILINE)
_NOT_UTF8 = "it is not UTF-8 text; save it as UTF-8, or choose a folder's files with --include"


def read_texts(file: InputFile, raw: IO[bytes], key: str) -> Iterator[str]:
    """`raw` is the open file; its position shows the progress."""
    try:
        if file.format == "parquet":
            yield from _parquet(raw, key)
        elif file.format == "jsonl":
            yield from _json_lines(_decompressed(raw, file.codec), key)
        else:
            yield _whole_text(_decompressed(raw, file.codec), file)
    except UserError as error:
        raise UserError(f"{file.path}{error}") from None
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, pa.ArrowException) as error:
        if "Frame requires too much memory" in str(error):
            problem = "it was compressed with a window of over 128 MiB; unpack it with `zstd -d --long=31`"
            raise UserError(f"cannot read {file.path}; {problem}") from None
        raise UserError(f"cannot read {file.path}; it is damaged or not what its name says ({error})") from None


def _decompressed(raw: IO[bytes], codec: str | None) -> IO[bytes]:
    # Arrow's gzip takes the zeros with which tapes and block stores pad a file for damage.
    reader: Any = {"xz": _XzStreams, "gzip": gzip.open}.get(
        codec or "", partial(pa.CompressedInputStream, compression=codec)
    )
    return io.BufferedReader(reader(raw), _BUFFER_BYTES) if codec else raw


class _XzStreams(io.RawIOBase):
    """`lzma.LZMAFile` ends without a word at the padding that the format allows between streams, or at damage there."""

    def __init__(self, raw: IO[bytes]) -> None:
        self.raw, self.stream = raw, lzma.LZMADecompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if self.stream.eof:
                data = self.stream.unused_data
                while not (data := data.lstrip(b"\0")):
                    if not (data := self.raw.read(_BUFFER_BYTES)):
                        return 0
                self.stream = lzma.LZMADecompressor()
            elif self.stream.needs_input and not (data := self.raw.read(_BUFFER_BYTES)):
                raise EOFError("it ends in the middle of a stream")
            if text := self.stream.decompress(data, len(buffer)):
                buffer[: len(text)] = text
                return len(text)


def _too_long(what: str) -> str:
    return f"{what} is longer than {MAX_RECORD_BYTES >> 20} MiB; split it into documents, one per line of JSON Lines"


def _missing(key: str, keys: list[str]) -> str:
    return f"it has no {key!r}; choose one of its keys with --text-key: {', '.join(keys)[:400] or 'it has none'}"


def _not_text(key: str, value: Any) -> str:
    return f"{key!r} is {'null' if value is None else reprlib.repr(value)}, not a string"


def _json_lines(stream: IO[bytes], key: str) -> Iterator[str]:
    decode = json.JSONDecoder().decode
    for number, line in enumerate(iter(partial(stream.readline, MAX_RECORD_BYTES + 1), b""), 1):
        try:
            if len(line) > MAX_RECORD_BYTES:
                raise UserError(_too_long("the line"))
            if not (source := line.decode().removeprefix("\ufeff").strip()):
                continue
            if not isinstance(record := decode(source), dict):
                raise UserError("it is not a JSON object; write one object per line")
            if not isinstance(text := record.get(key), str):
                raise UserError(_not_text(key, text) if key in record else _missing(key, list(record)))
            text.isascii() or text.encode()
        except (ValueError, RecursionError) as error:
            raise UserError(f", line {number}: {_json_fault(error)}") from None
        yield text


def _json_fault(error: Exception) -> str:
    match error:
        case UnicodeEncodeError():
            return f"{error.object[error.start]!a} is half of a character; remove it"
        case UnicodeDecodeError():
            return _NOT_UTF8
        case json.JSONDecodeError():
            return (
                f"it is not JSON ({error.msg.removesuffix(' at')} at column {error.colno}); "
                "write one object per line, or read whole files as documents with --format text"
            )
        case RecursionError():
            return "it is nested too deeply"
    return str(error)


def _parquet(raw: IO[bytes], key: str) -> Iterator[str]:
    # Without a buffer size, a row group's whole column is read at once.
    table, rows = pq.ParquetFile(raw, buffer_size=_BUFFER_BYTES, pre_buffer=False), count(1)
    if key not in table.schema_arrow.names:
        raise UserError(f": {_missing(key, table.schema_arrow.names)}")
    for batch in table.iter_batches(_PARQUET_ROWS, columns=[key], use_threads=False):
        for text, row in zip(batch.column(key).to_pylist(), rows, strict=False):
            if not isinstance(text, str):
                raise UserError(f", row {row}: {_not_text(key, text)}")
            if len(text) > MAX_RECORD_BYTES // 4 and len(text.encode()) > MAX_RECORD_BYTES:
                raise UserError(f", row {row}: {_too_long('the text')}")
            yield text


def _whole_text(stream: IO[bytes], file: InputFile) -> str:
    """One document, the same however an editor ended its lines."""
    content = stream.read(MAX_RECORD_BYTES + 1 if file.codec else min(file.size, MAX_RECORD_BYTES + 1))
    if len(content) > MAX_RECORD_BYTES:
        raise UserError(f": {_too_long('a text file is one document, and this one')}")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f", line {line}: {_NOT_UTF8}") from None
    if "\0" in text:
        raise UserError(f": {_NOT_UTF8}")
    text = _LEADING_BLANK_LINES.sub("", text.replace("\r\n", "\n").replace("\r", "\n")).rstrip()
    if file.format == "auto" and (file.suffix in (".csv", ".tsv") or _JSON_LINE.match(text)):
        raise UserError(
            " looks like records, not one document; read JSON Lines with --format jsonl, save a table as Parquet, "
            "or take it as it is with --format text"
        )
    return text
