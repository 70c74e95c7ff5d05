"""What a conversion is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Method = Literal["dsa", "sksa"]


@dataclass(frozen=True)
class Request:
    """The options of `sksa-train convert`. None leaves a choice to be derived."""

    model: str
    data: Sequence[str]
    output: Path
    max_loss: float = 2.0  # percent of perplexity
    seq_len: int | None = None
    budget: int | None = None
    steps: int | None = None
    method: Method = "dsa"
    text_key: str = "text"
    include: Sequence[str] = ()
    overrides: Sequence[str] = ()
    split: str | None = None
    subset: str | None = None

    @property
    def identity(self) -> dict[str, Any]:
        """What a conversion that has begun must keep, by its name on the command line."""
        options = {
            "MODEL": absolute(self.model),
            "--data": list(map(absolute, self.data)),
            "--include": [*self.include],
        }
        names = ("max_loss", "seq_len", "budget", "steps", "method", "text_key", "split", "subset")
        return options | {f"--{name.replace('_', '-')}": getattr(self, name) for name in names}


def absolute(name: str) -> str:
    """A path as any working folder sees it. A hub name, or a corpus's prefix, stays as it is."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name


def is_same(stored: Any, given: Any) -> bool:
    """Of two values of `identity`. An input that has been deleted since is no longer made absolute."""
    if isinstance(stored, list) and isinstance(given, list):
        return len(stored) == len(given) and all(map(is_same, stored, given))
    return stored == given or (isinstance(given, str) and stored == str(Path(given).expanduser().resolve()))
