"""Small corpora and tokenizers for the data tests."""

import numpy as np
import tokenizers
import transformers

from sksa_train.data.corpus import Corpus, write_corpus

VOCAB = 2**20


def numbered_corpus(prefix, lengths, first=1):
    """Every token is its own number, so that it tells where it came from."""
    write_corpus(prefix, np.split(np.arange(first, first + sum(lengths)), np.cumsum(lengths))[:-1], VOCAB)
    return Corpus(str(prefix))


def write_flat(prefix, tokens, mask=None, dtype="uint32"):
    np.asarray(tokens, dtype).tofile(f"{prefix}.bin")
    prefix.with_name(f"{prefix.name}.bin.meta").write_text(dtype)
    if mask is not None:
        np.asarray(mask, dtype).tofile(f"{prefix}_loss_mask.bin")
    return str(prefix)


def train_tokenizer(text, name="small", adds_bos=False):
    """Byte-level BPE like Qwen's or Llama's, with the truncation and padding that some saved ones have."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([text], 280, 1, show_progress=False, special_tokens=["<s>", "</s>", "<|user|>"])
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(4)
    backend.enable_padding(pad_id=1, pad_token="</s>")
    options = {"bos_token": "<s>", "eos_token": "</s>", "name_or_path": name}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def extents_of(corpus):
    return corpus.extents(np.arange(corpus.n_documents))


def documents_of(prefix):
    corpus = Corpus(str(prefix))
    return [corpus.tokens[start:][:n].tolist() for start, n in zip(*extents_of(corpus), strict=True)]


def damaged(content, rng):
    """With a few bytes changed, dropped or added, or cut short."""
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        at, kind = rng.integers(len(content) + 1), rng.integers(4)
        new = rng.bytes(1) if rng.random() < 0.5 else bytes([rng.choice(list(b'\0\1\xff\n ",[]{}-=.e09'))])
        content[at : (at + 1, at + 1, at, None)[kind]] = (new, b"", new, b"")[kind]
    return bytes(content)
