"""Tokenizers by name: a hub model, a folder, or `bytes`, which needs no download."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sksa_train.errors import UserError

BYTES = "bytes"
BYTE_EOS = 256


def load_tokenizer(name: str) -> Any:
    """A `transformers` tokenizer."""
    import tokenizers
    import transformers

    if name != BYTES:
        try:
            return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            raise UserError(f"no tokenizer at {name!r}; name a hub model, a folder or `{BYTES}` ({reason})") from None
    # With no merges and no characters in the vocabulary, every character falls back to its bytes.
    model = tokenizers.models.BPE({f"<0x{byte:02X}>": byte for byte in range(BYTE_EOS)}, [], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.decoder = tokenizers.decoders.ByteFallback()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", name_or_path=BYTES)


def encode_documents(tokenizer: Any, texts: Sequence[str]) -> list[np.ndarray]:
    """Each text's ids and then EOS. Text that spells a special token stays text."""
    if tokenizer.name_or_path == BYTES:
        ids: Any = [np.frombuffer(text.encode(), np.uint8) for text in texts]
    else:
        ids = tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
    return [np.append(np.asarray(document, np.int64), tokenizer.eos_token_id) for document in ids]
