"""The program on two ranks: it is as quiet as on one, and reports a mistake once."""

import json
import re
import sys

import numpy as np
import pytest

from sksa_train.cli.mistakes import REPORTED
from sksa_train.data.corpus import write_batches
from sksa_train.data.tokenizer import Encoder
from sksa_train.train.logging.metrics import read_metrics
from tests.cli.test_manual import LIBRARY_LOG
from tests.data.corpora import train_tokenizer, write_flat
from tests.train.jobs import run, torchrun, write_random_corpus

pytestmark = pytest.mark.xdist_group("two ranks")
RECIPE = """
extends: smoke
output_dir: run
data: {train: books, held_out: null}
wandb: {mode: disabled}
model: {num_hidden_layers: 1, layers: sksa}
stages: [{name: only, attention: sparse, losses: {lm: 1, kl: 1}, steps: 2, lr: 1e-4}]
"""
COMMANDS = {
    "prepare books.txt --tokenizer bytes --output books": "tokens in 1 documents",
    "train mine.yaml parallel.cp=2 wandb.mode=offline": "export: run/export",
    "check mine.yaml --steps 2": "check passed",
    "plan mine.yaml": "Layouts that fit",
    "eval run --data books --samples 1 --no-retrieval": "report and pictures",
    "export run copy --no-verify": "export: copy",
    "generate run --prompt one --max-new-tokens 1": None,
}
MISTAKES = {
    "train absent.yaml": "no recipe at 'absent.yaml'",
    "train twice.yaml": "line 8 repeats the key `output_dir`",
    "train mine.yaml data.train=absent": "absent.bin does not exist",
    "train mine.yaml data.train=foreign model.vocab_size=300": "foreign was prepared with the tokenizer small",
    "train mine.yaml data.train=empty": "empty.bin holds no tokens",
    "train mine.yaml output_dir=early data.train=late": "late holds the token id 999",
    "train mine.yaml data.train=short": "short has 30 tokens, fewer than one sample of 128",
    "train mine.yaml parallel.tp=2 model.num_key_value_heads=1": "does not divide model.num_key_value_heads",
    "train mine.yaml batch_size=1": "batch_size is 1 in stage only, but 2 data-parallel",
    "train mine.yaml seed=1": "seed was 0, and is now 1",
    "train mine.yaml output_dir=books.txt": "cannot write to books.txt",
    "train mine.yaml output_dir=new init=run/export tokenizer=tiny": "not the one that run/export was trained with",
    "train mine.yaml output_dir=new tokenizer=null data.held_out=foreign model.vocab_size=300": "but foreign was",
    "train mine.yaml output_dir=uneven stages.only.lr=1{rank}e-5": "0 and 1 differ: .*lr is 0.0001 and 0.00011",
    "eval run --data books": "eval already holds a report",
    "generate run --prompt one --tokenizer small": "gives token 2.., but the model has 257",
}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder, text = tmp_path_factory.mktemp("ranks"), "the cat sat on the mat, and then on that other hat. " * 9
    for name, content in {"books.txt": text, "mine.yaml": RECIPE, "twice.yaml": RECIPE + "output_dir: a"}.items():
        (folder / name).write_bytes(content.replace("\n", "\r\n").encode("utf-8-sig"))
    tokenizer = train_tokenizer(text)
    tokenizer.save_pretrained(folder / "small")
    write_batches(folder / "foreign", [Encoder(tokenizer)([text] * 9)], len(tokenizer), tokenizer)
    (folder / "tiny").mkdir()
    words = {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"}
    (folder / "tiny/tokenizer.json").write_text(json.dumps({"added_tokens": [], "model": words}))
    write_random_corpus(folder / "short", [30])
    write_flat(folder / "empty", [])
    # Its start is sound. Rank 1 alone gets its sample, where it is the second corpus.
    write_flat(folder / "late", np.r_[np.zeros(2**20), np.full(2**24, 999)], dtype="uint16")
    last = ["train", "mine.yaml", "output_dir=late_run", "data.train={books: 1, late: 1}", "data.mask_documents=false"]
    script = {"commands": [x.split() for x in COMMANDS], "mistakes": [x.split() for x in MISTAKES], "last": last}
    (folder / "script.json").write_text(json.dumps(script))
    result = run(torchrun(2, "-m", "tests.cli.ranks_worker", str(folder)), check=False, CUDA_VISIBLE_DEVICES="")
    assert (folder / "messages1").exists(), (folder / "err0").read_text() + (folder / "err1").read_text()
    return folder, result


def test_every_command_speaks_once_and_without_noise(launched):
    folder, _ = launched
    printed = (folder / "out0").read_text(errors="replace")
    assert [ending for ending in COMMANDS.values() if ending and printed.count(ending) != 1] == []
    assert LIBRARY_LOG.findall(printed) == []
    assert (folder / "out1").read_text() == (folder / "err0").read_text() == ""


def test_all_ranks_find_the_same_mistake_and_the_run_is_untouched(launched):
    folder, _ = launched
    first, second = (json.loads((folder / f"messages{rank}").read_text()) for rank in range(2))
    assert first == second
    for message, expected in zip(first, MISTAKES.values(), strict=True):
        assert re.search(expected, message)
    assert [line["step"] for line in read_metrics(folder / "run")] == [1, 2]
    assert (folder / "run/export/config.json").exists() and not (folder / "new").exists()


def test_a_mistake_that_one_rank_finds_late_is_one_line_too(launched):
    folder, result = launched
    assert re.fullmatch(
        r"(only rank 0 runs .*\n){3}error: late holds the token id 999.*\n", (folder / "err1").read_text()
    )
    assert result.returncode == 1 and REPORTED in result.stderr


def test_launch_adds_nothing_to_the_one_line():
    command = [sys.executable, "-m", "sksa_train", "launch", "--ranks", "2", "generate", "x", "--prompt-file", "$$a"]
    command += ["--tokenizer", "--head=a value, not an option"]
    result = run(["env", "-u", "OMP_NUM_THREADS", *command], check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"error: cannot read \$\$a as UTF-8 text .*\n", result.stderr)
