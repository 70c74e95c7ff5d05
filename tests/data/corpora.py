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


_ASKS = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
_CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}{% endfor %}"
# One of each way in which published templates differ.
TEMPLATES = {
    "turns": "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}" + _ASKS,
    "marked": "{% for m in messages %}<turn>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}{{ '\n' }}"
    "{% endfor %}" + _ASKS,
    # Only the last answer keeps its reasoning, and gets an empty one if it has none.
    "thinking": "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if m.role != 'assistant' %}{{ m.content }}{% elif not loop.last %}{{ m.content.split('</think>')[-1] }}"
    "{% elif '</think>' in m.content %}{{ m.content }}{% else %}<think></think>{{ m.content }}{% endif %}"
    + _CALLS
    + "<end>\n{% endfor %}"
    + _ASKS,
    # Answers have no header, and the system message moves into the last question.
    "instructions": "<s>{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('system comes first') if not loop.first else '' }}"
    "{% elif m.role == 'user' %}[INST] {% if messages[0].role == 'system' and loop.revindex < 3 %}"
    "{{ messages[0].content }} {% endif %}{{ m.content | trim }} [/INST]"
    "{% elif m.role == 'tool' %}<result>{{ m.content }} of {{ m.tool_call_id }}</result>"
    "{% else %}{{ ' ' + m.content if m.content else '' }}" + _CALLS + "</s>{% endif %}{% endfor %}",
    # It has no marker at all.
    "headings": "{% for m in messages if m.role != 'tool' %}### {{ m.role }}:\n{{ m.content | trim }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}### assistant:\n{% endif %}",
}


def chat_tokenizer(template):
    tokenizer = train_tokenizer("When does it leave? At nine, assistant.", adds_bos=True)
    tokenizer.add_tokens(["<think>", "</think>", "<call>"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>", "<end>", "<result>", "</result>"]})
    tokenizer.chat_template = TEMPLATES.get(template)
    return tokenizer
