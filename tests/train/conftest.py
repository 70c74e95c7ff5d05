import pytest

from tests.train.faults import SMALL
from tests.train.jobs import train_here, write_random_corpus


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Overrides for documents of awkward lengths. Some have one token, and so no target."""
    lengths = [90, 1, 37, 8, 150, 3, 64, 1, 71, 17, 230, 2, 45, 99]
    prefix = write_random_corpus(tmp_path_factory.mktemp("corpus") / "mixed", lengths)
    return [f"data.train={prefix}", f"data.held_out={prefix}"]


@pytest.fixture(scope="session")
def train_small(corpus):
    """Trains small.yaml in this process, in the given folder."""
    return lambda folder, *overrides: train_here(SMALL, f"output_dir={folder}", *corpus, *overrides)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, train_small):
    """A whole run of it, with checkpoints of steps 2, 4, 6, 8 and 9. Tests change only copies."""
    folder = tmp_path_factory.mktemp("unbroken")
    train_small(folder)
    return folder
