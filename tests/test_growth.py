"""Work and memory grow no faster than the job needs. Everything here is counted, not timed."""

import gc
import tracemalloc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sksa_train.model.cache import Cache
from sksa_train.model.context import ForwardContext
from sksa_train.model.sequence.streams import ALL_TEXT
from sksa_train.model.sequence.view import View
from sksa_train.parallel.sharded_view import ShardedView
from tests.hf.models import random_ids, random_model

CPU = torch.device("cpu")


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


def sharded_view(lengths, n_ranks):
    return ShardedView(lengths, 8, CPU, SimpleNamespace(size=lambda: n_ranks, rank=lambda: 1))


def test_a_logged_training_step_does_not_loop_over_documents():
    model = random_model().requires_grad_()

    def operations(n_documents):
        view, notes = View([32] * n_documents, 8, CPU), model.model.new_states()
        with Operations() as seen:
            hidden, losses = model.model(
                random_ids(view.n_text), ForwardContext(view, sparse=True, kl=True, diagnose=True), notes
            )
            (hidden.sum() + losses[1]["kl"] + losses[3]["kl"]).backward()
        assert notes[1].route_quality[0] == 9 * n_documents
        return seen.count

    assert operations(100) < 1.2 * operations(10)


def test_decoding_does_not_loop_over_sequences():
    model = random_model()

    def operations(batch):
        cache = Cache()
        model(random_ids(batch, 31), cache=cache)
        with Operations() as seen:
            model(random_ids(batch, 1), cache=cache)
        return seen.count

    assert operations(40) == operations(4)


def test_a_batch_does_not_reserve_a_long_answer_for_every_sequence():
    model, sizes = random_model(), []
    for cache in (Cache(), Cache(expected_length=4096)):
        model(random_ids(32, 8), cache=cache)
        sizes.append(cache.nbytes)
    assert sizes[1] <= sizes[0]


def test_planning_an_exchange_takes_no_more_memory_with_more_ranks():
    def peak(n_ranks):
        view = sharded_view([2**16], n_ranks)
        tracemalloc.start()
        try:
            view.reach(ALL_TEXT)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(64) < 1.2 * peak(4)


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collector")
def test_a_pack_frees_its_exchange_without_the_collector():
    indices = weakref.ref(sharded_view([256], 2).reach(ALL_TEXT).exchange.sent)
    assert indices() is None
