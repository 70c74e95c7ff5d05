"""Samples against a naive packer that lays out one slot at a time."""

import sys
from collections import Counter
from fractions import Fraction
from itertools import count, groupby, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sksa_train.data.corpus import Corpus, write_corpus
from sksa_train.data.packing import NO_TARGET, Mixture, Phase
from sksa_train.errors import UserError
from sksa_train.ops.lm_loss import IGNORE
from tests.data.corpora import VOCAB, documents_of, numbered_corpus, write_flat


def naive_slots(documents, seed, source, alignment):
    """(which visit of which document, token, label) for ever; None for padding."""
    documents = [document for document in documents if document]
    for epoch in count():
        keys = np.random.PCG64([seed, source, epoch]).random_raw(len(documents)).tolist()
        for index in sorted(range(len(documents)), key=keys.__getitem__):
            document = documents[index]
            for token, label in zip(document, [*document[1:], NO_TARGET], strict=True):
                yield (epoch, index), token, label
            yield from [None] * (-len(document) % alignment)


def content(sample):
    return [part.tolist() for part in (sample.lengths, *sample.read(VOCAB))]


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_samples_are_the_naive_packers_through_phases_and_epochs(tmp_path, seed, masked):
    rng = np.random.default_rng(seed)
    alignment, n_sources = int(rng.choice([1, 4, 8])), int(rng.integers(1, 4))
    corpora = [
        numbered_corpus(tmp_path / str(n), [*rng.choice([0, 1, 2, 7, 8, 9, 40, 150], rng.integers(12)), 3], n * 10**4)
        for n in range(n_sources)
    ]
    phases = [Phase(int(rng.integers(25)), 8 * int(rng.integers(1, 9))) for _ in range(3)]
    mixture = Mixture(corpora, rng.uniform(0.1, 1, n_sources).tolist(), phases, seed, alignment, masked)
    streams = [naive_slots(documents_of(c.prefix), seed, n, alignment if masked else 1) for n, c in enumerate(corpora)]
    for n, length in enumerate(phase.length for phase in phases for _ in range(phase.n_samples)):
        sample = mixture[n]
        visits, tokens, labels = zip(*filter(None, islice(streams[corpora.index(sample.corpus)], length)), strict=True)
        lengths = [len(list(piece)) for _, piece in groupby(visits)] if masked else [length]
        assert content(sample) == [lengths, list(tokens), list(labels)]
        assert sample.n_targets == len(labels) - labels.count(NO_TARGET)


def test_an_epoch_has_every_token_and_label_once_and_the_next_is_reshuffled(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 70, 40)
    mixture = Mixture([numbered_corpus(tmp_path / "c", lengths)], [1], [Phase(1, 32)], 0, 8)
    tokens, labels = np.hstack([mixture[n].read(VOCAB) for n in range(120)])
    first, second = tokens[: 2 * lengths.sum()].reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(1, lengths.sum() + 1))
    assert sorted(first) != first != second
    assert (labels == np.where(np.isin(tokens, np.cumsum(lengths)), NO_TARGET, tokens + 1)).all()


def test_eos_is_a_target_even_when_it_is_id_0_like_padding(tmp_path):
    write_corpus(tmp_path / "c", [np.array([5, 0, 6, 0])], 10)
    sample = Mixture([Corpus(str(tmp_path / "c"))], [1], [Phase(1, 8)], 0, 8)[0]
    assert content(sample) == [[4], [5, 0, 6, 0], [0, 6, 0, NO_TARGET]]


def test_a_sample_depends_on_the_seed_and_its_number_alone(tmp_path):
    corpora = [numbered_corpus(tmp_path / name, range(1, 15)) for name in "ab"]
    forward, shuffled, other = (Mixture(corpora, [2, 1], [Phase(9, 16), Phase(1, 32)], s, 4) for s in (1, 1, 2))
    expected = [content(forward[n]) for n in range(60)]
    assert all(content(shuffled[n]) == expected[n] for n in np.random.default_rng(0).permutation(60))
    assert [content(other[n]) for n in range(60)] != expected
    assert 0 < forward[10**12].lengths.sum() <= 32


def test_the_order_of_samples_never_changes(tmp_path):
    """A resumed run relies on it."""
    corpora = [numbered_corpus(tmp_path / "a", [8] * 6, 0), Corpus(write_flat(tmp_path / "b", range(100, 140)))]
    mixture = Mixture(corpora, [2, 1], [Phase(1, 8)], 7, 8)
    assert [int(mixture[n].read(VOCAB)[0][0]) for n in range(12)] == [24, 108, 32, 0, 124, 16, 40, 116, 8, 40, 132, 8]


@pytest.mark.parametrize("weights", [[1, 1], [0.7, 0.2, 0.1], [1e-3, 5, 2, 1e6], [1] * 40, [1e308, 1e308]])
def test_every_stretch_of_samples_has_the_weights_proportions(tmp_path, weights):
    numbered_corpus(tmp_path / "c", [16])
    corpora = [Corpus(str(tmp_path / "c")) for _ in weights]
    mixture, drawn = Mixture(corpora, weights, [Phase(50, 8), Phase(1, 16)], 0, 8), Counter()
    shares = np.array([float(Fraction(weight) / sum(map(Fraction, weights))) for weight in weights])
    for n in range(300):
        drawn[mixture[n].corpus] += 1
        assert abs([drawn[corpus] for corpus in corpora] - (n + 1) * shares).max() < 2


def test_many_short_documents_take_no_more_python_than_a_few(tmp_path):
    def lines_run(n_documents):
        numbered_corpus(tmp_path / "c", [3] * 2 * n_documents)
        events = count()

        def trace(*_):
            next(events)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            sample = Mixture([Corpus(str(tmp_path / "c"))], [1], [Phase(1, 4 * n_documents)], 0, 4)[0]
            sample.read(VOCAB)
        finally:
            sys.settrace(before)
        assert (len(sample.lengths), sample.n_targets) == (n_documents, 2 * n_documents)
        return next(events)

    assert lines_run(10) + 100 > lines_run(4000)


@pytest.mark.parametrize("wrong", [97, -1])
def test_an_id_outside_the_vocabulary_is_refused_when_read_even_as_the_last_label(tmp_path, wrong):
    write_corpus(tmp_path / "c", [np.array([1] * 8 + [wrong])], VOCAB)
    with pytest.raises(UserError, match=f"holds the token id {wrong}, but the model's vocabulary has 97"):
        Mixture([Corpus(str(tmp_path / "c"))], [1], [Phase(1, 8)], 0, 8)[0].read(97)


@pytest.mark.parametrize("seed", range(12))
def test_a_flat_file_gives_each_of_ksas_windows_once_per_epoch_with_its_mask(tmp_path, seed):
    rng = np.random.default_rng(seed)
    length = 8 * int(rng.integers(1, 4))
    size = length * int(rng.integers(9, 14)) + int(rng.choice([0, 1, 5]))
    mask = rng.integers(0, 2, size) if seed % 3 else None
    corpus = Corpus(write_flat(tmp_path / "f", range(size), mask, rng.choice(["uint32", "uint16", "int64"])))
    windows = [list(range(n * length, (n + 1) * length)) for n in range(size // length)]
    expected = [
        [[len(tokens)], tokens, [t if mask is None or mask[t] else NO_TARGET for t in tokens[1:]] + [NO_TARGET]]
        for tokens in windows
    ]
    mixture = Mixture([corpus], [1], [Phase(3, length), Phase(1, length)], seed, 8)
    epochs = [[mixture[epoch * len(windows) + n] for n in range(len(windows))] for epoch in range(2)]
    first, second = ([content(sample) for sample in samples] for samples in epochs)
    assert sorted(first) == sorted(second) == sorted(expected)
    assert expected != first != second
    assert [sample.n_targets for sample in epochs[0]] == [sum(x != NO_TARGET for x in row[2]) for row in first]


def test_a_stage_with_another_length_cuts_a_flat_file_at_its_own_bounds(tmp_path):
    mixture = Mixture([Corpus(write_flat(tmp_path / "f", range(320)))], [1], [Phase(3, 8), Phase(10, 32)], 0, 8)
    assert sorted(content(mixture[n])[1] for n in range(3, 13)) == np.arange(320).reshape(10, 32).tolist()


def test_the_loss_ignores_exactly_the_label_that_packing_gives_no_target():
    """`data` and `ops` may not import each other."""
    assert NO_TARGET == IGNORE


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.data(), st.sampled_from(["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"]), st.booleans())
def test_an_epoch_of_any_flat_file_is_its_whole_windows(tmp_path_factory, data, dtype, has_mask):
    top = min(np.iinfo(dtype).max, 2**31)
    pairs = data.draw(st.lists(st.tuples(st.integers(0, top), st.integers(0, 1)), min_size=1, max_size=40))
    tokens, mask = [token for token, _ in pairs], [flag if has_mask else 1 for _, flag in pairs]
    length = data.draw(st.integers(1, len(tokens)))
    corpus = Corpus(write_flat(tmp_path_factory.mktemp("flat") / "f", tokens, mask if has_mask else None, dtype))
    corpus.check(top + 1)
    labels = [token if flag else NO_TARGET for token, flag in zip(tokens, mask, strict=True)]
    starts = range(0, len(tokens) - length + 1, length)
    expected = [[tokens[at : at + length], [*labels[at + 1 : at + length], NO_TARGET]] for at in starts]
    samples = Mixture([corpus], [1], [Phase(len(starts), length)], 0, 1)
    assert sorted([x.tolist() for x in samples[n].read(top + 1)] for n in range(len(starts))) == sorted(expected)
