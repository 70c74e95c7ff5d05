"""The commands and code in the manual."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
_PROGRAM = re.compile(
    r"^(?:sksa-train|torchrun .*? -m sksa_train|.*?launch/(?:\w+\.sh)(?: hostfile)?) (.*)", re.MULTILINE
)


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of each line that runs our program, alone or through a launcher."""
    text = "".join(blocks(page, "sh|bash")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in _PROGRAM.findall(text)]
