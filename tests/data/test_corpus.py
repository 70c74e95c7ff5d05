import json
import os
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import xxhash

from sksa_train.data.contents import verify
from sksa_train.data.corpus import Corpus, write_batches, write_corpus
from sksa_train.data.dataset import Dataset
from sksa_train.data.tokenizer import Encoder, load_tokenizer
from sksa_train.errors import UserError
from tests.data.corpora import VOCAB, damaged, documents_of, extents_of, numbered_corpus, train_tokenizer, write_flat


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
    write_corpus(tmp_path / "again", [np.array([97, 256]), np.array([98, 99, 256])], 257)
    assert verify(Corpus(f"{tmp_path}/c"), 257) == verify(Corpus(f"{tmp_path}/again"), 257)


def test_format_version_2_records_hashes_as_the_manual_defines_them(tmp_path):
    write_corpus(tmp_path / "c", [np.arange(2**22 + 9) % 70000], 70000)
    manifest = json.loads((tmp_path / "c.idx.json").read_text())
    for key, content in (("tokens_hash", "c.bin"), ("index_hash", "c.idx")):
        content = (tmp_path / content).read_bytes()
        blocks = [xxhash.xxh3_128_digest(content[at : at + 2**24]) for at in range(0, len(content), 2**24)]
        assert (manifest["format_version"], manifest[key]) == (2, xxhash.xxh3_128_hexdigest(b"".join(blocks)))


@pytest.mark.parametrize("version", ["1", 1.5, True, None, [1], 0, 3])
def test_an_odd_format_version_is_named(tmp_path, version):
    numbered_corpus(tmp_path / "c", [4])
    (tmp_path / "c.idx.json").write_text(json.dumps({"format_version": version}))
    message = "format version 3, and this release reads 2" if version == 3 else "write a plain whole number"
    with pytest.raises(UserError, match=message):
        Corpus(f"{tmp_path}/c")


@pytest.mark.parametrize("kind", ["prepared", "megatron", "flat"])
def test_reading_a_corpus_whole_finds_zeros_and_ids_however_far_in(tmp_path, kind, monkeypatch):
    for module in ("files", "contents"):
        monkeypatch.setattr(f"sksa_train.data.{module}.BLOCK_BYTES", 2**15)
    tokens = np.arange(30_000, dtype="<i4") % 99 + 1
    write_flat(tmp_path / "c", tokens) if kind == "flat" else write_corpus(tmp_path / "c", np.split(tokens, 3), VOCAB)
    if kind == "megatron":
        (tmp_path / "c.idx.json").unlink()

    def verified(at, value):
        changed = tokens.copy()
        changed[at] = value
        changed.tofile(tmp_path / "c.bin")
        return verify(Corpus(f"{tmp_path}/c"), 100)

    whole, recorded = verified(0, 1), r"c\.bin is not as it was prepared" * (kind == "prepared")
    with pytest.raises(UserError, match=recorded or "long run of zeros at byte 65,536"):
        verified(slice(15_000, None), 0)
    with pytest.raises(UserError, match=recorded or "holds the token id 100"):
        verified(-2, 100)
    with pytest.raises(UserError, match=recorded) if recorded else nullcontext():
        assert verified(20_001, 77) != whole


@pytest.mark.parametrize("mapped", [True, False])
def test_a_corpus_that_was_replaced_is_not_read_with_its_old_index(tmp_path, mapped):
    corpus = numbered_corpus(tmp_path / "c", [4, 6])
    assert not mapped or corpus.tokens[0] == 1
    numbered_corpus(tmp_path / "c", [7, 3], first=2)
    os.utime(tmp_path / "c.bin", (0, 0))  # the clock may not have ticked
    with pytest.raises(UserError, match=r"c\.bin was replaced or changed while it was in use"):
        corpus.tokens[0]


def test_a_megatron_corpus_with_no_document_ends_has_a_document_per_entry(tmp_path):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{tmp_path}/c.bin", np.int32)
    builder.add_item(torch.tensor([1, 2]))
    builder.add_item(torch.tensor([3]))
    builder.finalize(f"{tmp_path}/c.idx")
    assert documents_of(tmp_path / "c") == [[1, 2], [3]]


@pytest.mark.parametrize(("wrong", "vocab_size"), [(-100, 257), (-100, VOCAB), (70000, 257), (1.5, 257)])
def test_an_id_that_would_be_stored_as_another_is_refused(tmp_path, wrong, vocab_size):
    with pytest.raises(UserError, match="ids must be whole numbers from 0"):
        write_corpus(tmp_path / "c", [np.array([1, wrong])], vocab_size)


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
        _, lengths = extents_of(corpus)
        assert lengths.min() >= 0 and lengths.sum() == len(corpus.tokens)
        assert 0 <= corpus.tokens.min() <= corpus.tokens.max() < 100
    assert refused > 75


def test_a_killed_writers_scratch_folder_is_removed_and_a_live_ones_is_not(tmp_path):
    def documents():
        (live,) = set(tmp_path.glob(".c.*")) - {tmp_path / ".c.my_notes"}
        shutil.copytree(live, tmp_path / ".c.k1lled_x")  # a copy holds no lock
        write_corpus(tmp_path / "c", [np.array([2])], 9)
        yield np.array([1])

    (tmp_path / ".c.my_notes").mkdir()
    write_corpus(tmp_path / "c", documents(), 9)
    assert documents_of(tmp_path / "c") == [[1]] and [path.name for path in tmp_path.glob(".*")] == [".c.my_notes"]
