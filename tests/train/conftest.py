import pytest

from tests.train.jobs import write_random_corpus


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Overrides for documents of awkward lengths. Some have one token, and so no target."""
    lengths = [90, 1, 37, 8, 150, 3, 64, 1, 71, 17, 230, 2, 45, 99]
    prefix = write_random_corpus(tmp_path_factory.mktemp("corpus") / "mixed", lengths)
    return [f"data.train={prefix}", f"data.held_out={prefix}"]
