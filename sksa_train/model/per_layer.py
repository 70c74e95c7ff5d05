"""Per-layer settings such as "([128]*3+[16384])*6". They are parsed, never evaluated."""

import re
from collections.abc import Sequence

MAX_LAYERS = 4096
MAX_PATTERN_CHARACTERS = 65536
MAX_NESTING = 16

Entry = int | str
Pattern = int | str | tuple[Entry, ...]
_NAME = r"[A-Za-z_][\w-]*"  # wider than any real one, so that S-KSA is refused as a name and not as syntax
_TOKEN = re.compile(rf"\d{{1,18}}(?!\d)|{_NAME}|\S", re.ASCII)


def expand(pattern: Entry | Sequence[Entry], n_layers: int) -> tuple[Entry, ...]:
    """One entry per layer. A single value, or a period that divides the depth, repeats."""
    value = parse(pattern) if isinstance(pattern, str) else pattern
    entries = (value,) if isinstance(value, int | str) else tuple(value)
    if not entries or n_layers % len(entries):
        raise ValueError(f"has {len(entries)} entries for {n_layers} layers; give {n_layers}, or a divisor to repeat")
    return entries * (n_layers // len(entries))


def shortest(entries: Sequence[Entry]) -> Pattern:
    """One value if all layers have the same."""
    return entries[0] if len(set(entries)) == 1 else tuple(entries)


def parse(text: str) -> Entry | list[Entry]:
    """Integers, names, [lists], +, * and parentheses, with Python's meaning."""
    if len(text) > MAX_PATTERN_CHARACTERS:
        raise ValueError(f"is longer than {MAX_PATTERN_CHARACTERS} characters")
    parser = _Parser(text)
    value = parser.sum(0)
    parser.expect("")
    return value


class _Parser:
    def __init__(self, text: str) -> None:
        self.tokens = ["", *reversed(_TOKEN.findall(text))]

    def accept(self, token: str) -> bool:
        if self.tokens[-1] != token:
            return False
        self.tokens.pop()
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise ValueError(f"has {_shown(self.tokens[-1])} where {_shown(token)} belongs")

    def sum(self, depth: int) -> Entry | list[Entry]:
        if depth > MAX_NESTING:
            raise ValueError(f"nests deeper than {MAX_NESTING} levels")
        value = self.product(depth)
        while self.accept("+"):
            other = self.product(depth)
            if isinstance(value, list) and isinstance(other, list):
                _check_size(len(value) + len(other))
                value.extend(other)
            elif isinstance(value, int) and isinstance(other, int):
                value += other
            else:
                raise ValueError("uses + on something other than two lists or two integers")
        return value

    def product(self, depth: int) -> Entry | list[Entry]:
        value = self.atom(depth)
        while self.accept("*"):
            count = self.atom(depth)
            if isinstance(count, list):
                value, count = count, value
            if isinstance(value, str) or not isinstance(count, int):
                raise ValueError("uses * on something other than a list or an integer, and an integer")
            if isinstance(value, list):
                _check_size(len(value) * count)
            elif value * count >= 2**62:
                raise ValueError("holds an integer that is too large")
            value = value * count
        return value

    def atom(self, depth: int) -> Entry | list[Entry]:
        if self.accept("("):
            value = self.sum(depth + 1)
            self.expect(")")
            return value
        if self.accept("["):
            entries: list[Entry] = []
            while not self.accept("]"):
                entry = self.sum(depth + 1)
                if isinstance(entry, list):
                    raise ValueError("holds a list inside a list; join lists with +")
                entries.append(entry)
                _check_size(len(entries))
                if self.tokens[-1] != "]":
                    self.expect(",")
            return entries
        token = self.tokens[-1]
        if not re.fullmatch(rf"\d+|{_NAME}", token, re.ASCII):
            raise ValueError(f"has {_shown(token)} where a value belongs")
        self.tokens.pop()
        return int(token) if token.isdigit() else token


def _check_size(n_entries: int) -> None:
    if n_entries > MAX_LAYERS:
        raise ValueError(f"expands to more than {MAX_LAYERS} entries")


def _shown(token: str) -> str:
    return repr(token) if token else "the end"
