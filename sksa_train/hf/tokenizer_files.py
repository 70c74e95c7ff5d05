"""A tokenizer as the files that it came in. Saving it anew would change them, and lock transformers 4 out."""

import json
import tempfile
from pathlib import Path
from typing import Any

from sksa_train.errors import UserError
from sksa_train.hf.folder import CONFIG, Files, json_bytes, json_object, read_files, read_json, write_files

SETTINGS, PIPELINE = "tokenizer_config.json", "tokenizer.json"
_VOCABULARIES = (PIPELINE, "vocab.json")
_PATTERNS = (
    *(*_VOCABULARIES, SETTINGS, "tokenizer.*.json", "special_tokens_map.json", "added_tokens.json"),
    *("merges.txt", "vocab.txt", "tokenizer.model*", "spiece.model", "tekken.json", "*.tiktoken", "tokenization_*.py"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
_CLASS = "tokenizer_class"
_PLAIN_CLASS = "PreTrainedTokenizerFast"  # transformers 5 calls it TokenizersBackend, which 4 does not know


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in (*_VOCABULARIES, SETTINGS))


def files_at(name: str) -> Files:
    """Of the model's `config.json` they keep the keys that take part in choosing the tokenizer's class."""
    files = read_files(name, (*_PATTERNS, CONFIG))
    model = json_object(files.pop(CONFIG, b"{}"), f"{name}/{CONFIG}")
    choosing = {key: model[key] for key in ("model_type", _CLASS) if key in model}
    return files | ({CONFIG: json_bytes(choosing)} if choosing else {})


def files_of(tokenizer: Any) -> Files:
    if "is_local" in tokenizer.init_kwargs:  # which `from_pretrained` sets
        return files_at(tokenizer.name_or_path)
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        return for_transformers_4(files_at(scratch))


def for_transformers_4(files: Files) -> Files:
    """What transformers 5 saved, in spellings that both releases read."""
    settings = json_object(files.get(SETTINGS, b"{}"), SETTINGS)
    if settings.get(_CLASS) == "TokenizersBackend":
        settings[_CLASS] = _PLAIN_CLASS
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return files | {SETTINGS: json_bytes(settings)}


def opened(files: Files) -> Any:
    """The tokenizer, or None if these files make none."""
    if not files:
        return None
    with tempfile.TemporaryDirectory() as scratch:
        write_files(Path(scratch), files)
        return _opened_at(Path(scratch))


def _opened_at(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # the Rust library raises nothing narrower
        return None


def alike(first: Any, second: Any) -> bool:
    """Whether they give every text and every chat the same ids."""

    def behaviour(tokenizer: Any) -> Any:
        pipeline = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
        per_call = {"truncation": None, "padding": None}
        return pipeline | per_call, tokenizer.special_tokens_map, tokenizer.chat_template

    return first is not None and second is not None and behaviour(first) == behaviour(second)


def write_tokenizer(folder: Path, files: Files, tokenizer: Any) -> None:
    """Beside an export's `config.json`. `tokenizer` is what the files gave where they came from.

    Under another `model_type` transformers can choose another class, which splits text differently. The class is
    then named in `config.json`, and the tokenizer's own files change only if that is not enough.
    """
    write_files(folder, {name: content for name, content in files.items() if name != CONFIG})
    if tokenizer is None:
        return
    own_class = _PLAIN_CLASS if type(tokenizer).__name__ == "TokenizersBackend" else type(tokenizer).__name__
    for path in (folder / CONFIG, folder / SETTINGS, folder / PIPELINE):
        if type(found := _opened_at(folder)) is type(tokenizer) or alike(found, tokenizer):
            return
        if path.name == PIPELINE:  # some model types overrule any class that is named, and take this file as it is
            tokenizer.backend_tokenizer.save(str(path))
        else:
            path.write_bytes(json_bytes((read_json(path) if path.exists() else {}) | {_CLASS: own_class}))


def check_fits(tokenizer: Any, vocab_size: int, what: str = "the model's vocab_size") -> None:
    """Added tokens may lie past the embedding table, as a pad token often does. Each text's ids are checked."""
    needed = max(tokenizer.vocab_size - 1, tokenizer.bos_token_id or 0, tokenizer.eos_token_id or 0)
    if needed >= vocab_size:
        raise UserError(f"the tokenizer has {len(tokenizer)} tokens but {what} is {vocab_size}; use the model's own")
