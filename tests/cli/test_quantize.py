"""`export --quantize`: the text that it chooses, what it prints, and the commands that take its result."""

import gzip
import json
import re
import shutil
from contextlib import chdir

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import sksa_train
from sksa_train.cli.app import app
from sksa_train.data.corpus import write_corpus
from sksa_train.data.tokenizer import load_tokenizer
from sksa_train.errors import UserError
from sksa_train.evaluate.inputs import Settings
from sksa_train.evaluate.report import evaluate
from sksa_train.hf.sources import open_source
from sksa_train.quantize import calibration
from sksa_train.quantize.calibration import choose_samples
from tests.data.corpora import train_tokenizer
from tests.hf.models import ModelSource, random_model
from tests.hf.test_moe import save_moe
from tests.train.jobs import train_here

pytestmark = pytest.mark.xdist_group("quantize")
BYTES = load_tokenizer("bytes")


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def write_constant(prefix, token, length=9000):
    write_corpus(prefix, [np.full(length, token)], 257)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A run that names its data relative to where it was launched. Each corpus has a token of its own."""
    folder = tmp_path_factory.mktemp("project")
    for token, name in enumerate(("a", "b", "held_out"), 1):
        write_constant(folder / "data" / name, token)
    data = ("data.train={data/a: 3, data/b: 1}", "data.held_out=data/held_out")
    with chdir(folder):
        train_here("smoke", "output_dir=runs/one", "wandb.mode=disabled", *data)
    return folder


def chosen(source, *named, tokenizer=BYTES, key="text"):
    notes = []
    return *choose_samples(source, tokenizer, list(map(str, named)), key, True, notes.append), notes


def test_a_run_is_calibrated_on_its_data_wherever_the_project_is(project, tmp_path):
    shutil.copytree(project, moved := tmp_path / "moved")
    source = open_source(moved / "runs/one")
    calibration, held_out, notes = chosen(source)
    assert calibration.ids[:, 0].tolist() == [1] * 12 + [2] * 4 and (held_out.ids == 3).all() and not notes
    write_constant(moved / "data/a", 7)  # the name is there, but it is no longer what the run read
    calibration, _, (note,) = chosen(source)
    assert (calibration.ids == 2).all() and "data/a has moved or changed" in note
    shutil.rmtree(moved / "data")
    calibration, held_out, notes = chosen(source)
    assert (calibration.origin, held_out.origin, len(notes)) == ("python_stdlib", "python_stdlib_held_out", 3)
    (moved / "runs/one/recipe.resolved.yaml").unlink()
    calibration, _, (note,) = chosen(source)
    assert calibration.origin == "python_stdlib" and "recipe.resolved.yaml" in note


def test_measured_text_is_not_calibrated_on_and_makes_indexers_choose(tmp_path):
    config = {"vocab_size": 20000, "max_position_embeddings": 4096, "dsa": {"budget": 1500}}
    source = ModelSource(random_model(layers="dsa", num_hidden_layers=1, **config))
    write_corpus(tmp_path / "counting", np.split(np.arange(20000), 100), 20000)
    calibration, held_out, _ = chosen(source, tmp_path / "counting", tokenizer=None)
    assert calibration.ids.shape == (16, 512) and held_out.ids.shape[1] >= 2 * 1500
    both = torch.cat([calibration.ids.flatten(), held_out.ids.flatten()])
    assert len(both.unique()) == len(both)


@pytest.mark.parametrize("short", [[300], [100], [40] * 7, [700] * 30])
@pytest.mark.parametrize("listed", [False, True])
def test_short_texts_do_not_shrink_the_samples(short, listed, tmp_path):
    source, names = ModelSource(random_model(max_position_embeddings=1024)), []
    for token, length in enumerate([200_000, *short]):
        names.append(tmp_path / f"corpus_{token}")
        write_constant(names[-1], token, length)
    (tmp_path / "list.txt").write_text("".join(f"{1 if n else 0.02} {name}\n" for n, name in enumerate(names)))
    calibration, held_out, notes = chosen(source, *([tmp_path / "list.txt"] if listed else names))
    assert (calibration.ids.shape, held_out.ids.shape, notes) == ((16, 512), (4, 1024), [])
    assert len(calibration.ids.unique()) > min(len(short), 12)


def test_every_row_opens_with_the_bos_that_training_adds(tmp_path):
    tokenizer = train_tokenizer("one two three", adds_bos=True)
    write_constant(tmp_path / "corpus", 5, 20_000)
    source = ModelSource(random_model(vocab_size=len(tokenizer)))
    for sample in chosen(source, tmp_path / "corpus", tokenizer=tokenizer)[:2]:
        assert (sample.ids[:, 0] == tokenizer.bos_token_id).all() and (sample.ids[:, 1:] == 5).all()


def test_measuring_on_random_tokens_is_never_silent(tmp_path):
    write_constant(tmp_path / "corpus", 5, 700)
    calibration, held_out, (note,) = chosen(ModelSource(random_model()), tmp_path / "corpus", tokenizer=None)
    assert (calibration.ids == 5).all() and held_out.origin == "random ids" and "text to measure on" in note


def test_named_text_is_read_in_every_form_that_prepare_takes(tmp_path):
    source, text = ModelSource(random_model()), "Grüße aus dem Süden.\n" * 29 + "Ende"
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/plain.txt").write_text(text, "utf-8-sig", newline="\r\n")
    (tmp_path / "records.jsonl.gz").write_bytes(gzip.compress(json.dumps({"body": text}).encode()))
    write_corpus(tmp_path / "prepared", [np.array([*text.encode(), 256])], 257)
    (tmp_path / "mixture.txt").write_text(f"1 {tmp_path / 'prepared'}\n")
    for name in ("folder", "folder/plain.txt", "records.jsonl.gz", "prepared.bin", "mixture.txt"):
        calibration, held_out, _ = chosen(source, tmp_path / name, key="body")
        assert calibration.ids.tolist() == [list(text.encode())[:512]]
        assert held_out.origin == "python_stdlib_held_out", "the text is too short to spare any"


def test_unusable_text_is_refused_with_the_cause(tmp_path):
    source = ModelSource(random_model())
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "records.jsonl").write_text('{"body": "x"}')
    write_corpus(tmp_path / "foreign", [np.full(999, 300)], 301)
    (tmp_path / "mixture.txt").write_text("".join(f"1 data/moved_{n}\n" for n in range(99)))
    (tmp_path / "table.csv").write_text("a,b")
    (tmp_path / "records.txt").write_text('{"text": "x"}\n{"text": "y"}\n')
    with pytest.raises(UserError, match=r"--format text \(those options are `prepare`'s"):
        chosen(source, tmp_path / "records.txt")
    with pytest.raises(UserError, match="--text-key: a, b"):
        chosen(source, tmp_path / "table.csv")
    causes = {"short.txt": "11 tokens", "empty.txt": "0 tokens", "records.jsonl": "--text-key", "absent": "cannot read"}
    for name, message in (causes | {"foreign": "token id 300", "mixture.txt": "moved_0.bin does not exist"}).items():
        with pytest.raises(UserError, match=message):
            chosen(source, tmp_path / name)
    with pytest.raises(UserError, match="no tokenizer to read"):
        chosen(source, tmp_path / "short.txt", tokenizer=None)


@pytest.fixture
def few_tokens(monkeypatch):
    monkeypatch.setattr(calibration, "_CALIBRATION_SHAPE", (2, 64))
    monkeypatch.setattr(calibration, "_HELD_OUT_TOKENS", 128)
    monkeypatch.setattr(calibration, "_HELD_OUT_LENGTHS", (128, 256))


def test_a_model_without_a_tokenizer_is_quantised_on_random_tokens(tmp_path, few_tokens):
    model = save_moe(tmp_path / "in", "Mixtral")
    model.model.layers[0].input_layernorm.weight.data[0] = 50
    model.save_pretrained(tmp_path / "in")
    result = command("export", tmp_path / "in", tmp_path / "out", "--quantize", "w8a8")
    assert "random tokens stand in" in result.stderr and "transformers: yes, with trust_remote_code" in result.stdout
    assert re.search("measured on: .* of random ids", (tmp_path / "out/README.md").read_text())
    assert re.search(r"selected experts changed: \d+ of 512 ", result.stdout)
    plain = command("export", tmp_path / "in", tmp_path / "plain", "--quantize", "w8a8", "--no-smooth")
    assert "smoothing: none" in plain.stdout
    name = "model.layers.0.input_layernorm.weight"
    norms = [sksa_train.load_model(tmp_path / x).get_parameter(name) for x in ("in", "plain", "out")]
    assert norms[0].equal(norms[1]) and not norms[0].equal(norms[2])


def test_the_commands_run_an_int8_export_or_say_why_not(project, tmp_path, few_tokens):
    run, out = project / "runs/one", tmp_path / "int8"
    printed = command("export", run, out, "--quantize", "w8a8", "--calibration", "python_stdlib").stdout
    for line in (r"size: .* saved", r"perplexity: [\d.]+ -> [\d.]+ \(", r"selected blocks changed: [\d,]+ of [1-9]"):
        assert re.search(f"^{line}", printed, re.MULTILINE)
    assert command("generate", out, "--prompt", "\1" * 40, "--max-new-tokens", 3).stdout == "\1\1\1\n"
    report = evaluate(Settings(str(out), tmp_path / "eval", baseline=str(run), seq_len=96, samples=1, retrieval=False))
    ratio = report["variants"]["sparse"]["data"]["python_stdlib_held_out"]["perplexity_ratio"]
    assert ratio != 1 and ratio == pytest.approx(1, abs=0.02)

    for options in (["--quantize", "w8a8"], ["--target", "ksa"], []):
        with pytest.raises(UserError, match=r"is an int8 export.*name the model that it was made from"):
            command("export", out, tmp_path / "again", *options)
    with pytest.raises(UserError, match=r"init: .* is an int8 export, which cannot be trained"):
        train_here("smoke", f"output_dir={tmp_path / 'again'}", f"init={out}")
    with pytest.raises(UserError, match="it has no int8"):
        command("export", run, tmp_path / "again", "--quantize", "w8a8", "--target", "ksa")
    with pytest.raises(UserError, match="need --quantize"):
        command("export", run, tmp_path / "again", "--calibration", "python_stdlib")
    assert not (tmp_path / "again").exists()
