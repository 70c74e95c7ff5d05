import json

import numpy as np
import pytest

from sksa_train.data.corpus import Corpus, write_batches, write_corpus
from sksa_train.data.dataset import Dataset
from sksa_train.data.tokenizer import Encoder, load_tokenizer
from sksa_train.errors import UserError
from tests.data.corpora import VOCAB, damaged, documents_of, numbered_corpus, train_tokenizer, write_flat


@pytest.mark.parametrize("vocab_size", [257, 65499, 65500, 151936])
def test_our_files_are_megatrons_byte_for_byte(tmp_path, vocab_size, monkeypatch):
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    monkeypatch.setattr("sksa_train.data.index._BLOCK", 4)
    documents = [np.arange(vocab_size - n, vocab_size) for n in (5, 0, 1, 90, 3, 3, 7, 2)]
    write_corpus(tmp_path / "ours", documents, vocab_size)
    builder = IndexedDatasetBuilder(f"{tmp_path}/theirs.bin", DType.optimal_dtype(vocab_size))
    for document in documents:
        builder.add_document(document, [len(document)])
    builder.finalize(f"{tmp_path}/theirs.idx")
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"ours{suffix}").read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
def test_a_plain_megatron_corpus_of_sentences_reads_as_documents(tmp_path, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{tmp_path}/c.bin", dtype)
    builder.add_document(np.arange(5), [2, 3])
    builder.add_document(np.array([99]), [1])
    builder.finalize(f"{tmp_path}/c.idx")
    assert documents_of(tmp_path / "c") == [[0, 1, 2, 3, 4], [99]]
    Dataset(f"{tmp_path}/c").check(100, 6, load_tokenizer("bytes"))
    with pytest.raises(UserError, match="holds the token id 99, but the model's vocabulary has 99"):
        Dataset(f"{tmp_path}/c").check(99)


def test_format_version_1_stays_readable(tmp_path):
    index = "4d4d494449445800 00 0100000000000000 08 0200000000000000 0300000000000000 02000000 03000000"
    (tmp_path / "c.idx").write_bytes(bytes.fromhex(index) + np.array([0, 4, 0, 1, 2], "<i8").tobytes())
    (tmp_path / "c.bin").write_bytes(bytes.fromhex("6100 0001 6200 6300 0001"))
    manifest = {"format_version": 1, "documents": 2, "tokens": 5, "largest_id": 256, "vocab_size": 257}
    manifest |= {"tokenizer": "bytes", "vocabulary_hash": "46eb0e00c945a6b5d0aa024b201e1913"}
    (tmp_path / "c.idx.json").write_text(json.dumps(manifest))
    Dataset(f"{tmp_path}/c").check(257, 5, load_tokenizer("bytes"))
    assert documents_of(tmp_path / "c") == [[97, 256], [98, 99, 256]]
    assert Dataset(f"{tmp_path}/c").fingerprint == "5 tokens #61f12f2bb1f90c6b"
    (tmp_path / "c.idx.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="format version 2, and this release reads 1"):
        Corpus(f"{tmp_path}/c")


def test_tokenizers_are_compared_by_vocabulary_and_not_by_name(tmp_path):
    text = "the cat sat on the mat, and then the other cat sat on that hat"
    original, renamed, extended = (train_tokenizer(text, name) for name in ("original", "renamed", "extended"))
    extended.add_tokens(["<|summary|>"])
    write_batches(tmp_path / "c", [Encoder(original)([text])], len(original), original)
    for tokenizer in (renamed, extended, None):
        Dataset(f"{tmp_path}/c").check(1000, tokenizer=tokenizer)
    namesake = train_tokenizer(text.upper(), "original")
    assert len(namesake) == len(original)
    for tokenizer in (namesake, load_tokenizer("bytes")):
        with pytest.raises(UserError, match="was prepared with the tokenizer original, whose vocabulary is not"):
            Dataset(f"{tmp_path}/c").check(1000, tokenizer=tokenizer)


def test_the_manifest_refuses_a_large_id_however_far_in(tmp_path):
    write_corpus(tmp_path / "c", [np.zeros(2**20 + 5, int), np.array([300]), np.array([1])], VOCAB)
    with pytest.raises(UserError, match="holds the token id 300"):
        Dataset(f"{tmp_path}/c").check(300)


@pytest.mark.parametrize("name", ["c.bin", "c.idx", "c.idx.json", "flat.bin", "flat.bin.meta"])
def test_a_corpus_can_be_named_by_one_of_its_files(tmp_path, name, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    numbered_corpus(tmp_path / "c", [4])
    write_flat(tmp_path / "flat", [1, 2, 3, 4])
    assert [corpus.tokens.tolist() for corpus in Dataset(f"~/{name}").shares] == [[1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("typo", {}, r"typo.bin does not exist; name a prefix"),
        ("typo.bin", {}, r"typo.bin does not exist"),
        (".", {}, "is a folder; name a corpus in it, such as c$"),
        ("books.jsonl", {"books.jsonl": b'{"text": "one"}\n'}, "is text, not tokens; run `sksa-train prepare`"),
        ("book.txt", {"book.txt": b"It was a dark night."}, "run `sksa-train prepare` on it first"),
        ("c", {"c.bin": b""}, "holds no tokens"),
        ("c", {"c.bin": b"\0" * 36}, "does not hold the 10 tokens that its index lists"),
        ("c", {"c.idx": None}, "c.idx does not exist; .* write its dtype in c.bin.meta"),
        ("c", {"c.idx": b""}, "not a whole Megatron index"),
        ("c", {"c.idx.json": b"[]"}, "c.idx.json is damaged"),
        ("flat", {"flat.bin.meta": b"float32"}, "holds 'float32'; it must name the tokens' dtype"),
        ("flat", {"flat.bin": b"\0" * 39}, "ends in the middle of a uint32"),
        ("flat", {"flat_loss_mask.bin": b"\1" * 10}, "has 10 bytes and flat.bin has 40"),
        ("flat", {"flat_loss_mask.bin": b"\1" * 40}, "must hold only 0 and 1"),
        ("flat", {"flat.bin": b"\xff" * 40}, "holds the token id 4294967295"),
        ("flat", {"flat.bin": b"\0" * 28}, "has 7 tokens, fewer than one sample of 8"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, name, changes, message):
    monkeypatch.chdir(tmp_path)
    numbered_corpus(tmp_path / "c", [4, 6])
    write_flat(tmp_path / "flat", range(10))
    for file, content in changes.items():
        (tmp_path / file).unlink() if content is None else (tmp_path / file).write_bytes(content)
    with pytest.raises(UserError, match=message):
        Dataset(name).check(100, 8)


def test_a_manifest_left_over_from_another_corpus_is_refused(tmp_path):
    numbered_corpus(tmp_path / "old", [4])
    numbered_corpus(tmp_path / "new", [5])
    (tmp_path / "old.idx.json").replace(tmp_path / "new.idx.json")
    with pytest.raises(UserError, match="describes another corpus"):
        Corpus(f"{tmp_path}/new")


def test_a_dtype_saved_by_an_editor_is_read(tmp_path):
    prefix = write_flat(tmp_path / "f", [70000, 1])
    (tmp_path / "f.bin.meta").write_bytes(b"\xef\xbb\xbfuint32\r\n")
    assert documents_of(prefix) == [[70000, 1]]


def test_the_fingerprint_follows_tokens_documents_and_mask_but_not_the_name(tmp_path):
    prints = [
        numbered_corpus(tmp_path / "a", [4, 6]),
        numbered_corpus(tmp_path / "b", [6, 4]),
        numbered_corpus(tmp_path / "c", [4, 6], first=2),
        Corpus(write_flat(tmp_path / "d", range(1, 11))),
        Corpus(write_flat(tmp_path / "e", range(1, 11), [0, 1] * 5)),
        numbered_corpus(tmp_path / "f", [10]),  # cut otherwise than the flat file
    ]
    assert len({corpus.fingerprint for corpus in prints}) == len(prints)
    assert numbered_corpus(tmp_path / "moved", [4, 6]).fingerprint == prints[0].fingerprint


@pytest.mark.parametrize("file", ["c.idx", "c.idx.json", "flat.bin", "flat.bin.meta", "flat_loss_mask.bin"])
def test_a_damaged_file_is_refused_or_still_consistent(tmp_path, file):
    numbered_corpus(tmp_path / "c", [4, 1, 6])
    write_flat(tmp_path / "flat", range(11), [1] * 11)
    rng, whole, refused = np.random.default_rng(0), (tmp_path / file).read_bytes(), 0
    for _ in range(150):
        (tmp_path / file).write_bytes(damaged(whole, rng))
        try:
            corpus = Corpus(str(tmp_path / ("c" if file[0] == "c" else "flat")))
            corpus.check(100)
        except UserError:
            refused += 1
            continue
        assert corpus.lengths.min() >= 0 and corpus.lengths.sum() == len(corpus.tokens)
        assert 0 <= corpus.tokens.min() <= corpus.tokens.max() < 100
    assert refused > 75
