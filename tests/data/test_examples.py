import numpy as np
import pytest

from sksa_train.data.corpus import Corpus, write_batches
from sksa_train.data.packing import NO_TARGET, Mixture, Phase
from tests.data.corpora import VOCAB

LENGTH = 4096
DRAWS = {
    "a long tail": lambda rng, n: rng.lognormal(5.2, 1.2, n),
    "even": lambda rng, n: rng.uniform(0, 0.19 * LENGTH, n),
    "all near a tenth": lambda rng, n: rng.uniform(0.08 * LENGTH, 0.105 * LENGTH, n),
    # No two of these fit together, so with many more no packing could do.
    "a few halves": lambda rng, n: np.where(rng.random(n) < 0.06, 0.55 * LENGTH, rng.uniform(50, 250, n)),
    "tiny": lambda rng, n: rng.uniform(60, 90, 3 * n),
}


def examples(prefix, lengths):
    """Each token is its own place in the corpus, and every third is a target."""
    places = np.arange(sum(lengths))
    write_batches(prefix, [(places, np.array(lengths), places % 3 == 0)], VOCAB * 4)
    return Corpus(str(prefix))


def epoch(mixture, n_examples, first=0):
    samples = []
    while sum(len(x.sizes) for x in samples) < n_examples:
        samples.append(mixture[first + len(samples)])
    return samples


@pytest.mark.parametrize("alignment", [1, 8])
@pytest.mark.parametrize("name", DRAWS)
def test_an_epoch_has_each_example_once_and_whole_with_little_room_left(name, alignment, tmp_path):
    lengths = DRAWS[name](np.random.default_rng(0), 2000).astype(int) + 2
    assert lengths.mean() < LENGTH / 10
    mixture = Mixture([examples(tmp_path / "c", lengths)], [1], [Phase(1, LENGTH, alignment)], seed=0)
    samples = epoch(mixture, len(lengths))
    found = sorted((start, size) for x in samples for start, size in zip(x.starts, x.sizes, strict=True))
    assert found == list(zip(lengths.cumsum() - lengths, lengths.clip(max=LENGTH), strict=True))
    filled = [(-(-x.sizes // alignment) * alignment).sum() for x in samples]
    assert max(filled) <= LENGTH and np.mean(filled) >= 0.98 * LENGTH
    again = epoch(mixture, len(lengths), len(samples))
    assert len(again) == len(samples) and [x.starts[0] for x in again] != [x.starts[0] for x in samples]


def test_an_example_keeps_its_first_token_and_a_cut_one_its_last_label(tmp_path):
    mixture = Mixture([examples(tmp_path / "c", [4, 12, 3])], [1], [Phase(1, 8)], seed=0, tokenizer_bos=99)
    rows = sorted((token, label) for n in (0, 1) for token, label in zip(*mixture[n].read(VOCAB), strict=True))
    assert [token for token, _ in rows] == [*range(12), 16, 17, 18]
    assert [(token, label) for token, label in rows if label != NO_TARGET] == [(x - 1, x) for x in (3, 6, 9, 12, 18)]


def test_another_length_starts_a_new_epoch(tmp_path):
    lengths = np.random.default_rng(0).integers(2, 30, 300)
    mixture = Mixture([examples(tmp_path / "c", lengths)], [1], [Phase(5, 64), Phase(1, 128)], seed=0)
    starts = np.concatenate([x.starts for x in epoch(mixture, 300, first=5)])
    assert sorted(starts) == list(lengths.cumsum() - lengths)
