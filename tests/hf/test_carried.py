"""An export stops, samples and tokenises as its source does. transformers reads both."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub.repocard import metadata_load

from sksa_train.checkpoint.store import MANIFEST, file_checksum, list_checkpoints, manifest_text
from sksa_train.data.tokenizer import load_tokenizer
from sksa_train.errors import UserError
from sksa_train.hf.carried.files import Carried
from sksa_train.hf.carried.origin import carried_by
from sksa_train.hf.carried.tokenizer import files_of
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.sources import open_source
from tests.data.corpora import train_tokenizer
from tests.hf.models import INDEXER, ModelSource, random_model
from tests.hf.remote_code.test_standalone import command
from tests.hf.test_export import config_of
from tests.hf.test_import import edit_config, save
from tests.train.jobs import train_here, write_random_corpus

TEXT = "the tide's 12345 turns,  and the tide turns again"
IDS = {"bos_token_id": 0, "eos_token_id": [1, 2], "pad_token_id": None}
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 7, "repetition_penalty": 1.1}
TOKENIZER = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
FILES = {
    "generation_config.json": json.dumps(SAMPLING | {"eos_token_id": [2, 1, 9], "pad_token_id": 5}),
    # The pad token is new, and so lies past the embedding table.
    "tokenizer_config.json": json.dumps(TOKENIZER | {"pad_token": "<pad>", "additional_special_tokens": ["<|user|>"]}),
    "special_tokens_map.json": '{"eos_token":   "</s>"}',
    "chat_template.jinja": "{{ messages[0].content }}<|user|>",
    "additional_chat_templates/tools.jinja": "tools",
    "LICENSE.txt": "Do as you like.\r\n",
    "NOTICE": "Made for a test.",
}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # a folder that has moved is no hub name


def chat_model(name="init", family="Llama", **options):
    """Returns the files that an export must have unchanged."""
    folder, tokenizer = Path(name), train_tokenizer(TEXT)
    save(folder, family, vocab_size=len(tokenizer), **IDS | options)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "additional_chat_templates").mkdir()
    for file, text in FILES.items():
        (folder / file).write_bytes(text.encode())
    (folder / "README.md").write_text("---\nlicense: other\nlicense_name: 'a: b'\ntags: [dense]\n---\nA model.")
    return {file: (folder / file).read_bytes() for file in (*FILES, "tokenizer.json")}


def assert_carries(export, files):
    assert {file: Path(export, file).read_bytes() for file in files} == files
    assert IDS.items() <= config_of(Path(export)).items()
    header = metadata_load(Path(export, "README.md"))
    assert (header["license"], header["license_name"], header.get("tags")) == ("other", "a: b", None)


def train(folder, *overrides):
    if not Path("recipe.yaml").exists():
        model = {"layers": "dsa", "dsa": INDEXER | {"budget": 8}}
        stage = {"name": "warmup", "train": ["indexer"], "losses": {"kl": 1}, "steps": 3, "lr": 1e-3}
        recipe = {"init": "init", "data": {"train": write_random_corpus(Path("corpus"), [600])}, "seq_len": 32}
        recipe |= {"batch_size": 1, "model": model, "stages": [stage], "wandb": {"mode": "disabled"}}
        Path("recipe.yaml").write_text(json.dumps(recipe | {"checkpoint": {"every": 1, "keep": 1}}))
    train_here("recipe.yaml", f"output_dir={folder}", *overrides)


def generation_of(folder):
    read = transformers.AutoModelForCausalLM.from_pretrained(folder).generation_config.to_diff_dict()
    return {key: value for key, value in read.items() if key not in ("_from_model_config", "transformers_version")}


def test_through_resumes_branches_runs_and_int8_while_each_source_goes_away():
    files = chat_model(rope="llama3")  # with which transformers cannot read our config.json as one of no type
    train("first", "stop_after=1")
    assert "step 1, in stage warmup, where the run had not finished" in command("export", "first", "early")
    Path("init/generation_config.json").write_text("{}")
    Path("init/chat_template.jinja").write_text("edited")
    train("first", "stop_after=2")
    shutil.rmtree("init")
    train("first")
    train("second", "init=first", "stop_after=1")
    train("branch", "init=first", "branch_from=second")
    for run in ("first", "second"):
        Path(run).rename(f"{run}.moved")
    command("export", "branch/export", "int8", "--quantize", "w8a8", "--no-smooth", "--calibration", "corpus")
    for export in ("early", "first.moved/export", "branch/export", "int8"):
        assert_carries(export, files)


def test_a_resume_keeps_a_named_tokenizer_that_has_moved_and_refuses_another():
    files = chat_model()
    shutil.copytree("init", "named")
    train_tokenizer("other words").save_pretrained("other")
    train("run", "tokenizer=named", "stop_after=1")
    with pytest.raises(UserError, match=r"tokenizer: .*other has another vocabulary"):
        train("run", "tokenizer=other")
    Path("named/tokenizer_config.json").write_text(json.dumps(TOKENIZER | {"eos_token": "<s>", "pad_token": "<pad>"}))
    Path("named/special_tokens_map.json").unlink()
    with pytest.raises(UserError, match="another BOS or EOS"):
        train("run", "tokenizer=named")
    shutil.rmtree("named")
    train("run", "tokenizer=named")
    assert_carries("run/export", files)


def as_format_1(run):
    """Which carried nothing but a tokenizer, saved anew."""
    (checkpoint,) = list_checkpoints(Path(run, "checkpoints")).values()
    folder, state, tokenizer = checkpoint.folder, checkpoint.state, load_tokenizer(checkpoint.tokenizer)
    for name in ("tokenizer", "inherited"):
        shutil.rmtree(folder / name)
    tokenizer.save_pretrained(folder / "tokenizer")
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST]
    checksums = {path.relative_to(folder).as_posix(): file_checksum(path) for path in paths}
    (folder / MANIFEST).write_text(manifest_text(state, checksums, version=1))


def test_a_checkpoint_of_format_1_recovers_what_its_init_still_has(tmp_path, monkeypatch):
    files = chat_model()
    train("first")
    train("second", "init=first", "stop_after=1")
    for run in ("first", "second"):
        as_format_1(run)
    monkeypatch.chdir("first/checkpoints")
    command("export", tmp_path / "second", tmp_path / "recovered")
    monkeypatch.chdir(tmp_path)
    assert_carries("recovered", files)
    train("second", "init=first")
    assert_carries("second/export", files)

    shutil.rmtree("init")
    chat_model(hidden_size=16)
    with pytest.warns(UserWarning, match="its init, init, is gone or has changed"):
        command("export", "first", "bare")
    assert json.loads(Path("bare/generation_config.json").read_text())["eos_token_id"] == 1
    assert config_of(Path("bare"))["pad_token_id"] is None


@pytest.mark.parametrize("kept_in", ["config.json", "generation_config.json", "both", "a file from Windows"])
def test_generation_settings_wherever_the_source_kept_them(kept_in):
    chat_model()
    if kept_in in ("config.json", "both"):
        edit_config(Path("init"), do_sample=True, top_p=0.5, max_length=77)
    if kept_in == "config.json":
        Path("init/generation_config.json").unlink()
    wanted = generation_of("init")
    assert wanted["do_sample"] and ("top_p" in wanted) == (kept_in == "config.json")
    if kept_in == "a file from Windows":
        Path("init/generation_config.json").write_text(FILES["generation_config.json"], "utf-8-sig")
        Path("init/config.json").write_text(Path("init/config.json").read_text(), "utf-16")
    command("export", "init", "out", "--no-verify")
    assert generation_of("out") == wanted


@pytest.mark.parametrize("text", ["[]", "{", '{"eos_token_id": "2"}', '{"max_new_tokens": -1}'])
def test_a_wrong_generation_config_is_named_before_any_training(text):
    chat_model()
    Path("init/generation_config.json").write_text(text)
    with pytest.raises(UserError, match=r"init: init/generation_config\.json"):
        train("run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("family", "stated", "unchanged"),
    [("Qwen3", None, True), ("Mixtral", "Qwen2Tokenizer", False), ("Qwen3", "PreTrainedTokenizerFast", False)],
)
def test_text_splits_as_it_did_under_the_sources_model_type(family, stated, unchanged):
    """transformers chooses a tokenizer's class by the model's type too. Qwen's class takes digits one by one."""
    files = chat_model(family=family, **{"num_local_experts": 2} if family == "Mixtral" else {})
    settings = json.dumps({key: x for key, x in (TOKENIZER | {"tokenizer_class": stated}).items() if x})
    Path("init/tokenizer_config.json").write_text(settings)
    wanted = transformers.AutoTokenizer.from_pretrained("init")(TEXT, truncation=False)["input_ids"]
    train("run")
    exported = transformers.AutoTokenizer.from_pretrained("run/export", trust_remote_code=False)
    assert exported(TEXT, truncation=False)["input_ids"] == wanted
    assert Path("run/export/tokenizer.json").read_bytes() == files["tokenizer.json"]
    assert not unchanged or Path("run/export/tokenizer_config.json").read_text() == settings


def test_a_swapped_tokenizer_keeps_the_ids_that_still_mean_the_same():
    chat_model()
    carried, same, other = carried_by(open_source("init")), train_tokenizer(TEXT), train_tokenizer("other words")
    assert carried.with_tokenizer(same, files_of(same)).files == carried.files
    same.eos_token = "<s>"
    assert carried.with_tokenizer(same, files_of(same)).stops == [2, 1, 9, 0]
    other.save_pretrained("other")
    command("export", "init", "out", "--tokenizer", "other", "--no-verify")
    assert generation_of("out") == SAMPLING | {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    assert Path("out/tokenizer.json").read_bytes() == Path("other/tokenizer.json").read_bytes()
    assert not Path("out/chat_template.jinja").exists() and Path("out/NOTICE").exists()
    assert Carried().with_tokenizer(other, files_of(other)).stops == [1]


def test_a_tokenizer_without_files_is_written_in_spellings_that_transformers_4_knows():
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    export_model(ModelSource(random_model()), Path("out"), tokenizer=tokenizer, verify=False)
    settings = json.loads(Path("out/tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in settings
    assert load_tokenizer("out").all_special_tokens == tokenizer.all_special_tokens


def test_generate_stops_where_config_json_says():
    chat_model()
    Path("init/generation_config.json").unlink()
    generate = ("generate", "init", "--prompt", "the tide", "--max-new-tokens", 4)
    assert command(*generate).strip()
    edit_config(Path("init"), eos_token_id=list(range(config_of(Path("init"))["vocab_size"])))
    assert not command(*generate).strip()
