from sksa_train.cli.commands.generate import _prompt_ids
from sksa_train.data.tokenizer import load_tokenizer
from tests.data.corpora import train_tokenizer


def test_byte_ids_are_bytes_and_a_bad_one_spoils_no_other():
    tokenizer, text = load_tokenizer("bytes"), " caf\u00e9\n\tx"
    assert tokenizer(text)["input_ids"] == list(text.encode())
    assert tokenizer.decode(list(b"abc \xe9 import os\n")) == "abc \ufffd import os\n"


def test_a_prompt_starts_with_the_bos_that_training_adds():
    tokenizer = train_tokenizer("one two three", adds_bos=True)
    ids = _prompt_ids(tokenizer, "one two", 99)
    assert ids == tokenizer("one two")["input_ids"]
    assert ids[0] == tokenizer.bos_token_id
