"""The documents in one input file: texts or chats. A fault names the file and its line or row."""

import csv
import io
import json
import lzma
import re
import reprlib
import zlib
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, count
from typing import IO, Any

import ijson
import pyarrow as pa
import pyarrow.parquet as pq

from sksa_train.data.chats import TURN_KEYS, Chat, chat_keys, chat_of
from sksa_train.data.compression import BUFFER_BYTES, decompressed
from sksa_train.data.inputs import InputFile
from sksa_train.errors import UserError

MAX_RECORD_BYTES = 32 * 2**20
_TABLE_ROWS = 64
_BOM = "\ufeff".encode()
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
_JSON_LINE = re.compile(r'\{\s*".*\}[ \t]*$', re.MULTILINE)
_NOT_UTF8 = "it is not UTF-8 text; save it as UTF-8, or choose a folder's files with --include"
Document = str | Chat


def size_of(document: Document) -> int:
    """In characters."""
    return len(document) if isinstance(document, str) else document.size


def read_documents(file: InputFile, raw: Any, key: str) -> Iterator[Document]:
    """`raw` is the open file; its position shows the progress."""
    try:
        stream: Any = raw if file.format == "parquet" else decompressed(raw, file.codec)
        if file.format in ("auto", "text"):
            yield _whole_text(stream, file)
        elif file.format in ("parquet", "arrow"):
            yield from _table(stream, file, key)
        elif file.format in ("csv", "tsv"):
            yield from _delimited(stream, file, key)
        elif stream.peek(1).removeprefix(_BOM).lstrip().startswith(b"["):
            yield from _json_array(stream, file, key)
        else:
            yield from _json_lines(stream, file, key)
    except UserError as error:
        raise UserError(f"{file.path}{error}") from None
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, pa.ArrowException, MemoryError) as error:
        if isinstance(error, MemoryError) and file.format != "arrow":  # There, a damaged size asks for petabytes.
            raise
        if "Frame requires too much memory" in str(error):
            problem = "it was compressed with a window of over 128 MiB; unpack it with `zstd -d --long=31`"
            raise UserError(f"cannot read {file.path}; {problem}") from None
        raise UserError(f"cannot read {file.path}; it is damaged or not what its name says ({error})") from None


def _too_long(what: str) -> str:
    return f"{what} is longer than {MAX_RECORD_BYTES >> 20} MiB; split it into documents, one per line of JSON Lines"


def _keys_read(keys: Collection[str], key: str) -> list[str]:
    """Of a record that has these. Its text comes before any chat beside it."""
    if found := chat_keys(keys, key):
        return found
    listed = ", ".join(keys)[:400] or "it has none"
    raise UserError(f"it has no {key!r}; choose one of its keys with --text-key: {listed}")


def _document(record: Any, key: str, file: InputFile, unit: str, number: int) -> Document:
    if not isinstance(record, dict):
        raise UserError("it is not a JSON object; write one object per line, or one array of them")
    value = record.get(key)
    if isinstance(value, str) and key not in TURN_KEYS:
        value.isascii() or value.encode()
        return value
    if value is None and (keys := chat_keys(record)):
        return chat_of(record, keys, f"{file.path}, {unit} {number}")
    keys, has_turns = _keys_read(record, key), isinstance(value, list) and value and isinstance(value[0], dict)
    if key not in TURN_KEYS and not has_turns:
        raise UserError(f"{key!r} is {'null' if value is None else reprlib.repr(value)}, not a string")
    return chat_of(record, keys, f"{file.path}, {unit} {number}")


def _json_lines(stream: IO[bytes], file: InputFile, key: str) -> Iterator[Document]:
    decode = json.JSONDecoder().decode
    for number, line in enumerate(iter(partial(stream.readline, MAX_RECORD_BYTES + 1), b""), 1):
        try:
            if len(line) > MAX_RECORD_BYTES:
                raise UserError(_too_long("the line"))
            if source := line.decode().removeprefix("\ufeff").strip():
                yield _document(decode(source), key, file, "line", number)
        except (ValueError, RecursionError) as error:
            raise UserError(f", line {number}: {_json_fault(error)}") from None


def _json_array(stream: Any, file: InputFile, key: str) -> Iterator[Document]:
    records = ijson.sendable_list()
    parser, number, unfinished = ijson.items_coro(records, "item", use_float=True), 1, 0
    stream.read(len(_BOM) * stream.peek(1).startswith(_BOM))
    for block in chain(iter(partial(stream.read, BUFFER_BYTES), b""), [b""]):
        fault = None
        try:
            parser.send(block) if block else parser.close()
        except (ijson.JSONError, UnicodeDecodeError) as error:
            fault = f"it is not JSON in UTF-8 ({str(error).partition(chr(10))[0].strip()})"
        unfinished = 0 if records else unfinished + len(block)
        try:
            for record in records:  # Those before a fault come first, so that it gets its number.
                yield _document(record, key, file, "record", number)
                number += 1
            records.clear()
            if fault or unfinished > MAX_RECORD_BYTES:
                raise UserError(fault or _too_long("the record"))
        except (ValueError, RecursionError) as error:
            raise UserError(f", record {number}: {_json_fault(error)}") from None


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


def _table(stream: Any, file: InputFile, key: str) -> Iterator[Document]:
    if file.format == "parquet":
        # Without a buffer size, a row group's whole column is read at once.
        table = pq.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False)
        schema = table.schema_arrow
    else:
        stream.read(8 * stream.peek(1).startswith(b"ARROW1"))  # Arrow's file format is its stream within a frame.
        schema = (table := pa.ipc.open_stream(stream)).schema
    try:
        columns, rows = _keys_read(schema.names, key), count(1)
    except UserError as error:
        raise UserError(f": {error}") from None
    if file.format == "parquet":
        batches = table.iter_batches(_TABLE_ROWS, columns=columns, use_threads=False)
    else:
        batches = (part for batch in table for part in _checked_slices(batch.select(columns)))
    for record, row in zip((record for batch in batches for record in batch.to_pylist()), rows, strict=False):
        try:
            if key in TURN_KEYS or not isinstance(record.get(key), str):
                record = {name: _as_in_json(value, schema.field(name).type) for name, value in record.items()}
            document = _document(record, key, file, "row", row)
            if size_of(document) > MAX_RECORD_BYTES // 4 and len(str(document).encode()) > MAX_RECORD_BYTES:
                raise UserError(_too_long("the text"))
        except ValueError as error:
            raise UserError(f", row {row}: {error}") from None
        yield document


def _checked_slices(batch: Any) -> Iterator[Any]:
    batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones.
    return (batch.slice(start, _TABLE_ROWS) for start in range(0, len(batch), _TABLE_ROWS))


def _as_in_json(value: Any, kind: Any) -> Any:
    """A table gives a nested object the keys of all the others, as nulls, and holds one of no fixed shape as text."""
    if isinstance(value, dict):
        return {key: _as_in_json(x, kind.field(key).type) for key, x in value.items() if x is not None}
    if isinstance(value, list) and not pa.types.is_map(kind):
        return [_as_in_json(x, kind.value_type) for x in value]
    return json.loads(value) if value and isinstance(kind, pa.JsonType) else value


def _delimited(stream: IO[bytes], file: InputFile, key: str) -> Iterator[Document]:
    """Python's reader, since Arrow's lets a stray quote swallow the rows after it."""
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
    lines, start = iter(partial(text.readline, MAX_RECORD_BYTES + 1), ""), 1
    csv.field_size_limit(MAX_RECORD_BYTES)
    try:
        while (first := next(lines, None)) is not None and not first.strip(", ;\t\r\n"):
            start += 1
        if first is None:
            return
        # Spreadsheets in much of Europe write semicolons.
        delimiter = max("\t,;" if file.format == "tsv" else ",;\t", key=first.count)
        is_spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0  # as in `id, text`
        rows = csv.reader(chain([first], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        first.encode()
        header, blank = [name.strip() for name in next(rows)], start - 1
        if not chat_keys(header, key) and chat_keys(in_lower_case := [name.lower() for name in header], key):
            header = in_lower_case
        _keys_read(header, key)
        start = blank + rows.line_num + 1
        for row in rows:
            if "".join(row).strip():
                if len(row) != len(header):
                    raise UserError(
                        f"it has {len(row)} fields and the header {len(header)}; quote text that has {delimiter!r}"
                    )
                "".join(row).encode()
                yield _document(dict(zip(header, row, strict=True)), key, file, "line", start)
            start = blank + rows.line_num + 1
    except UnicodeEncodeError:
        raise UserError(f", line {start}: {_NOT_UTF8}") from None
    except csv.Error as error:
        problem = (
            _too_long("a field") if "limit" in str(error) else f"its quotes do not match ({error}); double any within"
        )
        raise UserError(f", line {start}: {problem}") from None
    except UserError as error:
        raise UserError(f", line {start}: {error}") from None
    finally:
        text.detach()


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
    if file.format == "auto" and _JSON_LINE.match(text):
        raise UserError(
            " looks like records, not one document; read JSON Lines with --format jsonl, "
            "or take it as it is with --format text"
        )
    return text
