"""PREFIX.idx.json: a prepared corpus's format version, and what its ids mean."""

import json
import reprlib
from dataclasses import asdict, dataclass
from pathlib import Path

from sksa_train.errors import UserError

MANIFEST = ".idx.json"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Manifest:
    documents: int
    tokens: int
    largest_id: int
    vocab_size: int
    tokenizer: str | None  # only for messages
    vocabulary_hash: str | None
    # Version 1 has none of these.
    bos_id: int | None  # if the tokenizer starts each document with one
    tokens_hash: str | None
    index_hash: str | None
    # Only a corpus of examples has these. They are packed whole, and have a loss mask.
    targets: int | None = None
    mask_hash: str | None = None

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION} | asdict(self), indent=2) + "\n"


def read_manifest(path: Path) -> Manifest:
    damaged = UserError(f"{path} is damaged; prepare the corpus again, or remove that file to train without its checks")
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format_version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise damaged from None
    if type(version) is not int or version < 1:
        raise UserError(f"{path} has the format_version {reprlib.repr(version)}; write a plain whole number from 1")
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade it")
    kinds = Manifest.__annotations__
    if not all(isinstance(stored.get(key), kind) for key, kind in kinds.items()):
        raise damaged
    return Manifest(**{key: stored.get(key) for key in kinds})
