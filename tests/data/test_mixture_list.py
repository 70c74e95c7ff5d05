import json
import os
from fractions import Fraction

import numpy as np
import pytest

from sksa_train.data.dataset import Dataset, blend
from sksa_train.data.mixture_list import MAX_CORPORA, MAX_LIST_BYTES, read_mixture_list
from sksa_train.errors import UserError
from tests.data.corpora import damaged, numbered_corpus, write_flat


def read(folder, content):
    (folder / "list").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_mixture_list(folder / "list")


def test_a_list_may_be_named_like_records(tmp_path):
    write_flat(tmp_path / "books", [1, 2, 3])
    (tmp_path / "mix.jsonl").write_text(json.dumps([1, str(tmp_path / "books")]))
    assert [corpus.n_tokens for corpus in Dataset(str(tmp_path / "mix.jsonl")).shares] == [3]


@pytest.mark.parametrize("seed", range(20))
def test_every_way_to_write_a_list_gives_its_entries(tmp_path, seed):
    rng = np.random.default_rng(seed)
    entries = [(f"data/livre-é{n}", float(rng.choice([0, 3, 0.25, 1e-5]))) for n in range(rng.integers(6))] + [("z", 1)]
    expected, noise = [entry for entry in entries if entry[1]], ["", " \t", "# 1 old", '"', 'DATA="', "-1 off"]
    lines = []
    for prefix, weight in entries:
        fields = [rng.choice(["", "web"]), str(weight), prefix]
        lines += [rng.choice(noise), rng.choice([" ", "\t", "   "]).join(fields)]
    items = [item for prefix, weight in entries for item in (str(weight) if seed % 2 else weight, prefix)]
    for text in ("\n".join(lines), json.dumps(items, indent=seed % 3 or None)):
        saved = rng.choice(["", "\ufeff"]) + (text + rng.choice(["", "\n"])).replace("\n", rng.choice(["\n", "\r\n"]))
        assert read(tmp_path, saved) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it has 0 corpora"),
        ("1 a\nb 2\n", "line 2 is 'b 2'"),
        ("0,5 a", "line 1"),
        ("nan a", "line 1"),
        ("1 a 2 b", "line 1"),
        ("1 lang=en", "line 1 names a corpus, but KSA skips lines with `=`; use the JSON form"),
        ('[1, "a", 2]', r"pair 2 is \[2.0\]"),
        ('["a", 1]', "pair 1"),
        ('[-1, "a"]', "pair 1"),
        ('[true, "a"]', "pair 1"),
        ('[1e999, "a"]', "pair 1"),
        ('[1, "a",]', "line 1 column"),
        pytest.param("[" * 10**5, "while decoding a JSON array", id="nested"),
        pytest.param("1 a\n" * (MAX_CORPORA + 1), "needs 1 to 10000", id="many"),
        pytest.param("#" * (MAX_LIST_BYTES + 1), "larger than 4 MiB", id="large"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, content, message):
    monkeypatch.chdir(tmp_path)
    write_flat(tmp_path / "lang=en", [1])
    with pytest.raises(UserError, match=f"list is not a mixture list: .*{message}"):
        read(tmp_path, content)


@pytest.mark.parametrize("whole", [b'[0.5, "a", "2", "b"]', b"# mix\nweb 0.5 a\n2 b\n"])
def test_a_damaged_list_is_refused_or_has_sound_weights(tmp_path, monkeypatch, whole):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_flat(tmp_path / name, [1])
    rng, refused = np.random.default_rng(0), 0
    for _ in range(400):
        (tmp_path / "list").write_bytes(damaged(whole, rng))
        try:
            shares = Dataset("list").shares.values()
            assert sum(shares) == 1 and min(shares) > 0
        except UserError:
            refused += 1
    assert 100 < refused < 400


def test_a_lists_weights_multiply_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for length, name in enumerate("abc", 1):
        numbered_corpus(tmp_path / name, [length])
    read(tmp_path, "10 a\n10 b\n20 a.bin")
    first = Dataset("list")
    shares = {corpus.prefix: share for corpus, share in blend([(first, 4), (Dataset("c"), 1)]).items()}
    assert shares == {"a": Fraction(3, 5), "b": Fraction(1, 5), "c": Fraction(1, 5)}
    read(tmp_path, '[3, "a", 1, "b"]')
    assert Dataset("list").fingerprint == first.fingerprint
    read(tmp_path, '[3, "a", 2, "b"]')
    assert Dataset("list").fingerprint != first.fingerprint
    read(tmp_path, '[3, "a", 2, "d"]')
    with pytest.raises(UserError, match=r"list: d\.bin does not exist"):
        Dataset("list")


def test_a_long_list_does_not_hold_every_file_open(tmp_path):
    read(tmp_path, json.dumps([x for n in range(400) for x in (1, write_flat(tmp_path / str(n), [n]))]))
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    data = Dataset(f"{tmp_path}/list")
    assert [corpus.tokens[0] for corpus in data.shares] == list(range(400))
    assert len(os.listdir("/dev/fd")) - before <= 256  # noqa: PTH208
