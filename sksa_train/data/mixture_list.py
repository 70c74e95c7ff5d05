"""KSA's mixture lists: JSON `[weight, prefix, ...]`, or lines of `[domain] weight prefix`."""

import json
import math
import os
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sksa_train.data.corpus import is_corpus
from sksa_train.errors import UserError

MAX_LIST_BYTES = 4 * 2**20
MAX_CORPORA = 10_000


def read_mixture_list(path: Path) -> list[tuple[str, float]]:
    """Prefixes with their positive weights."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_LIST_BYTES + 1)
        if len(content) > MAX_LIST_BYTES:
            raise UserError(f"it is larger than {MAX_LIST_BYTES >> 20} MiB")
        text = content.decode("utf-8-sig")
        entries = list(_json_entries(text) if text.lstrip().startswith("[") else _text_entries(text))
        entries = [(prefix, weight) for prefix, weight in entries if weight > 0]
        if not 0 < len(entries) <= MAX_CORPORA:
            raise UserError(f"it has {len(entries)} corpora of positive weight, and needs 1 to {MAX_CORPORA}")
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not a mixture list: {error}. If it is text to train on, run `sksa-train prepare` on it first"
        ) from None
    return entries


def _number(value: Any) -> float | None:
    try:
        return float(value) if type(value) in (str, float) and math.isfinite(float(value)) else None
    except ValueError:
        return None


def _json_entries(text: str) -> Iterator[tuple[str, float]]:
    items = json.loads(text, parse_int=float)
    for first in range(0, len(items), 2):
        weight, prefix = _number(items[first]), items[first + 1] if first + 1 < len(items) else None
        if weight is None or weight < 0 or not isinstance(prefix, str):
            pair = reprlib.repr(items[first : first + 2])
            raise UserError(f"pair {first // 2 + 1} is {pair}, not a weight of 0 or more and then a prefix")
        yield prefix, weight


def _text_entries(text: str) -> Iterator[tuple[str, float]]:
    for number, line in enumerate(text.splitlines(), 1):
        fields = line.split()
        if not fields or fields[0].startswith(("#", '"')):
            continue
        weight = _number(fields[-2]) if len(fields) in (2, 3) else None
        if "=" in line:  # KSA's lists are cut from shell scripts, and it skips their assignments
            if weight is not None and is_corpus(fields[-1]):
                raise UserError(f"line {number} names a corpus, but KSA skips lines with `=`; use the JSON form")
        elif weight is None:
            raise UserError(f"line {number} is {line.strip()[:80]!r}, not `weight prefix` or `domain weight prefix`")
        else:
            yield fields[-1], weight


def is_mixture_list(name: str) -> bool:
    path = Path(name).expanduser()
    try:
        return os.path.isfile(path) and bool(read_mixture_list(path))  # noqa: PTH113 (Path raises on impossible names)
    except UserError:
        return False
