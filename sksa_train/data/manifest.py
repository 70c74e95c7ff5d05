"""PREFIX.idx.json: a prepared corpus's format version, and what its ids mean."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from sksa_train.errors import UserError

MANIFEST = ".idx.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    documents: int
    tokens: int
    largest_id: int
    vocab_size: int
    tokenizer: str | None  # only for messages
    vocabulary_hash: str | None

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION} | asdict(self), indent=2) + "\n"


def read_manifest(path: Path) -> Manifest:
    damaged = UserError(f"{path} is damaged; prepare the corpus again, or remove that file to train without its checks")
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format_version"]
    except (ValueError, KeyError, TypeError):
        raise damaged from None
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade it")
    kinds = Manifest.__annotations__
    if not all(isinstance(stored.get(key), kind) for key, kind in kinds.items()):
        raise damaged
    return Manifest(**{key: stored.get(key) for key in kinds})
