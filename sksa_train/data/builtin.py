"""Text that every machine has: the top-level modules of Python's standard library."""

import sysconfig
from pathlib import Path
from typing import Any

from sksa_train.data.corpus import write_batches
from sksa_train.data.tokenizer import Encoder

BUILTIN = ("python_stdlib", "python_stdlib_held_out")
_HOLD_OUT_EVERY = 12


def builtin_files(name: str) -> list[Path]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return [path for index, path in enumerate(files) if (index % _HOLD_OUT_EVERY == 0) == (name == BUILTIN[1])]


def prepare_builtin(name: str, tokenizer: Any, prefix: Path) -> None:
    texts = [path.read_text(encoding="utf-8") for path in builtin_files(name)]
    write_batches(prefix, [Encoder(tokenizer)(texts)], len(tokenizer), tokenizer)
