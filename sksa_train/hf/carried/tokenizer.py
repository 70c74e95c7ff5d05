"""A tokenizer as the files that it came in. Saving it anew would change them, and lock transformers 4 out."""

import json
import tempfile
from pathlib import Path
from typing import Any

from sksa_train.errors import UserError
from sksa_train.hf.files.folder import CONFIG, Files, json_bytes, json_object, read_files, write_files

SETTINGS, PIPELINE = "tokenizer_config.json", "tokenizer.json"
_VOCABULARIES = (PIPELINE, "vocab.json")
_PATTERNS = (
    *(*_VOCABULARIES, SETTINGS, "tokenizer.*.json", "special_tokens_map.json", "added_tokens.json"),
    *("merges.txt", "vocab.txt", "tokenizer.model*", "spiece.model", "tekken.json", "*.tiktoken", "tiktoken.model"),
    *("tokenization_*.py", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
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
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as scratch:
        write_files(Path(scratch), files)
        try:
            return AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)
        except Exception:  # the Rust library raises nothing narrower
            return None


def alike(first: Any, second: Any) -> bool:
    """Whether they give every text and every chat the same ids."""

    def behaviour(tokenizer: Any) -> Any:
        pipeline = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else tokenizer.get_vocab()
        per_call = {"truncation": None, "padding": None}
        return pipeline | per_call, tokenizer.special_tokens_map, tokenizer.chat_template

    return first is not None and second is not None and behaviour(first) == behaviour(second)


def under_model_type(files: Files, tokenizer: Any, model_type: str) -> tuple[Files, dict[str, Any]]:
    """The files for an export of this type, and keys for its `config.json`. `tokenizer` is what they gave before.

    Under another type transformers can choose another class, which splits text differently. The class is then named
    in `config.json`, and the tokenizer's own files change only if that is not enough.
    """
    files = files | {CONFIG: json_bytes({"model_type": model_type})}
    own_class = _PLAIN_CLASS if type(tokenizer).__name__ == "TokenizersBackend" else type(tokenizer).__name__
    for name in () if tokenizer is None else (CONFIG, SETTINGS, PIPELINE):
        if type(found := opened(files)) is type(tokenizer) or alike(found, tokenizer):
            break
        if name == PIPELINE:  # some model types overrule any class that is named, and take this file as it is
            files[name] = tokenizer.backend_tokenizer.to_str().encode()
        else:
            files[name] = json_bytes(json_object(files.get(name, b"{}"), name) | {_CLASS: own_class})
    keys = json.loads(files.pop(CONFIG))
    return files, keys


def check_fits(tokenizer: Any, vocab_size: int, what: str = "the model's vocab_size") -> None:
    """Added tokens may lie past the embedding table, as a pad token often does. Each text's ids are checked."""
    needed = max(tokenizer.vocab_size - 1, tokenizer.bos_token_id or 0, tokenizer.eos_token_id or 0)
    if needed >= vocab_size:
        raise UserError(f"the tokenizer has {len(tokenizer)} tokens but {what} is {vocab_size}; use the model's own")
