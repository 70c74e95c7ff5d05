import os
import re
from unittest.mock import patch

from benchmarks import interfaces


def test_rows_are_chosen_by_name(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["interfaces", "help", "dsa_indexer doc"])
    with patch.dict(os.environ):
        interfaces.main()
    _, _, command, function = capsys.readouterr().out.splitlines()
    # This process holds PyTorch, and its memory must not be counted as the command's.
    assert command.startswith("| `help` |") and 5 < int(command.split("|")[-2]) < 100
    assert re.fullmatch(
        r"\| `dsa_indexer documents` \| 300 documents of 37 (\| [\d.]+ s ){2}\| [\d.]+x \|  \|", function
    )
