"""The program around its commands: help, and how it ends."""

import io
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from pydantic import TypeAdapter

from sksa_train.cli import mistakes
from sksa_train.cli.app import main
from sksa_train.cli.commands.launch import _first_ending
from sksa_train.errors import UserError
from sksa_train.model.config import ModelConfig
from sksa_train.recipe.loading import load_recipe
from sksa_train.recipe.schema import Recipe
from sksa_train.train.planning.job import plan_job
from tests.train.jobs import run

EVERY_HELP = """
import sys
from sksa_train.cli.app import app, main

for command in [[], *([command.callback.__name__] for command in app.registered_commands)]:
    sys.argv[1:] = [*command, "--help"]
    main()
print(*{name.partition(".")[0] for name in sys.modules}, file=sys.stderr)
"""


def test_help_imports_none_of_the_slow_libraries():
    result = run([sys.executable, "-c", EVERY_HELP])
    assert "Usage: sksa-train train" in result.stdout and "Usage: sksa-train launch" in result.stdout
    slow = "torch triton numpy pyarrow transformers tokenizers huggingface_hub megatron deepspeed wandb matplotlib rich"
    assert "typer" in result.stderr.split() and not set(slow.split()) & set(result.stderr.split())


@pytest.fixture
def program(monkeypatch, capsys, tmp_path):
    """Gives the exit status and all that was printed."""
    monkeypatch.setattr(os, "environ", os.environ.copy() | {"LOCAL_RANK": "0"})
    monkeypatch.setattr("gc.set_threshold", int)
    monkeypatch.chdir(tmp_path)

    def call(line):
        monkeypatch.setattr(sys, "argv", ["sksa-train", *line.split()])
        try:
            main()
        except SystemExit as leaving:
            return leaving.code, "".join(capsys.readouterr())
        return 0, "".join(capsys.readouterr())

    return call


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("train smoke sed=1", 1, "sed is not a recipe key; did you mean `seed`?"),
        ("train smoke --seed 1", 2, "No such option: --seed. A recipe's keys are set without dashes"),
        ("plan smoke --worldsize 8", 2, "--world-size"),
        ("train", 2, "Missing argument 'RECIPE'. See `sksa-train train --help`"),
        ("trian smoke", 2, "Did you mean 'train'?"),
        ("launch train smoke --ranks 2", 1, "--ranks is an option of `launch`; put it before `train`"),
        ("generate x --prompt-file ~typo/a.txt", 1, "for your own, write ~/"),
        ("launch --nodes 2 train smoke", 1, "add --head"),
        ("launch --head 127.0.0.1:29500 train smoke", 1, "say how many with --nodes"),
        ("launch --nodes 2 --head 127.0.0.1:abc train smoke", 1, "use HOST:PORT"),
        ("launch --ranks 2 train smoke --seed 1", 2, "No such option: --seed. A recipe's keys"),
        ("launch --ranks 2 trian smoke", 2, "Did you mean 'train'?"),
        ("launch --ranks 100000 train smoke", 2, "256"),
        ("train smoke batch_size=1000000000", 1, "batch_size is '1000000000'; the most is 262,144"),
        ("train smoke batch_size=65536 seq_len=32768", 1, "counts samples, and at seq_len 32768 the most is 32,768"),
        ("train smoke eval.samples=65536 seq_len=32768", 1, "eval.samples is 65536; it counts samples"),
        ("train smoke parallel.timeout_minutes=99999999999999", 1, "the most is 20,160"),
        ("train smoke stages.*.lr=3e4", 1, "lr is '3e4'; the most is 10"),
        ("train smoke optimizer.eps=1e-50", 1, "the least above 0 is 1e-30"),
    ],
)
def test_a_mistake_gets_one_line(program, line, status, message):
    found, printed = program(line)
    assert found == status and printed.startswith("error: ") and printed.count("\n") == 1 and message in printed


def numbers_in(schema, definitions, key=""):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if schema.get("type") in ("integer", "number"):
        yield key
    for form in schema.get("anyOf", ()):
        yield from numbers_in(form, definitions, key)
    for name, entry in schema.get("properties", {}).items():
        name, entry = ("stages.*", entry["items"]) if name == "stages" else (name, entry)
        yield from numbers_in(entry, definitions, f"{key}.{name}".lstrip("."))


def test_every_number_of_a_recipe_has_a_limit():
    schema = Recipe.model_json_schema()
    keys = list(numbers_in(schema, schema["$defs"]))
    assert {"seed", "stages.*.losses.kl", "time_limit_minutes"} < set(keys)
    for key in keys:
        with pytest.raises(UserError, match=rf"{key.rpartition('.')[2]} is '1000.*; (the most is|input should be)"):
            load_recipe("smoke", [f"{key}={10**40}"])


def test_every_number_of_a_model_has_a_limit():
    """A base of 1e9 is a real setting, and without experts nothing reads `top_k`."""
    schema = TypeAdapter(ModelConfig).json_schema()
    for key in set(numbers_in(schema, schema["$defs"], "model")) - {
        "model.rope.theta",
        "model.sliding_rope.theta",
        "model.moe.top_k",
    }:
        with pytest.raises(UserError, match=key.rpartition(".")[2]):
            plan_job(load_recipe("smoke", [f"{key}={10**9}"]))


def test_a_launched_commands_help_prints_once(program):
    assert program("launch --ranks 2 eval x --no-retrieval --help") == program("eval --help")


def test_no_arguments_give_the_help_and_there_is_a_version(program):
    assert program("") == program("--help")
    assert program("--version")[1].startswith("sksa-train 0.")


def test_text_that_the_terminal_cannot_show_is_escaped(program, monkeypatch, tmp_path):
    (tmp_path / "a.txt").write_text("a")
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert program("prepare a.txt --tokenizer bytes --output café")[0] == 0
    assert terminal.buffer.getvalue().startswith(rb"caf\xe9: 2 tokens")


def test_running_out_of_memory_is_one_line_and_other_faults_keep_their_traceback(capsys, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    with pytest.raises(SystemExit), mistakes.without_traceback():
        raise torch.OutOfMemoryError(
            "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1 GiB free. Of the. See"
        )
    assert "2.00 GiB. GPU 0 has 1 GiB free. Use more ranks" in capsys.readouterr().err
    with pytest.raises(SystemExit), mistakes.without_traceback():
        torch.empty(2**58)
    assert "out of host memory, on asking for 1,073,741,824.0 GiB" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="shapes"), mistakes.without_traceback():
        raise RuntimeError("shapes differ")


@pytest.mark.parametrize(
    ("status", "ending"), [(3, "rank 1 failed with status 3"), (-9, "rank 1 was ended by SIGKILL")]
)
def test_the_launcher_names_the_rank_that_failed_and_not_those_that_it_ended(status, ending):
    failures = [SimpleNamespace(exitcode=code, timestamp=0, signal_name=lambda: "SIGKILL") for code in (-15, status)]
    assert _first_ending(dict(enumerate(failures))).startswith(ending)
