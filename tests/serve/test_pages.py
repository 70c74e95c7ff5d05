import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpreterBuilder

from sksa_train.ops.runtime.launch import recording
from sksa_train.ops.step.pages import Pages
from tests.hf.models import random_ids, random_model
from tests.model.test_cache import VARIANTS
from tests.serve.paging import Paging

LONGROPE = {"type": "longrope", "original_max_position_embeddings": 16, "factor": 32.0}
MODELS = VARIANTS | {
    "scalar pooling": {"layers": "cksa", "num_hidden_layers": 2, "summary": {"pooling": "scalar", "chunk_size": 3}},
    "the backbone's summaries": {"layers": "sksa", "num_hidden_layers": 2}
    | {"sksa": {"qk_source": "backbone", "v_source": "backbone", "include_summary": True, "block_size": 8}},
    "longrope": {"rope": LONGROPE | {"short_factor": [1, 1, 2, 2], "long_factor": [1, 3, 9, 27]}},
}


def serve(paging, sequences, seed):
    """All logits, through batches that mix steps with pieces of any size, in any order."""
    draw, logits = random.Random(seed), [[] for _ in sequences]
    while waiting := [row for row, ids in enumerate(sequences) if paging.lengths[row] < len(ids)]:
        waiting = waiting[: 2 + paging.lengths[0] // 40]  # Short sequences join long ones.
        rows = draw.sample(waiting, draw.randint(1, len(waiting)))
        n_decoding = draw.randint(len(rows) // 2, len(rows))
        sizes = [1] * n_decoding + draw.choices([1, 2, 2, 3, 8, 9, 30], k=len(rows) - n_decoding)
        pieces = {row: sequences[row][paging.lengths[row] :][:n] for row, n in zip(rows, sizes, strict=True)}
        for row, out in paging.advance(pieces, draw.randint(0, 2), draw.choice([1, 150, 1000])).items():
            logits[row].append(out)
    return [torch.cat(x).cpu() for x in logits]


@pytest.mark.parametrize("name", MODELS)
def test_any_batching_gives_each_sequence_its_whole_forward(name):
    model, ids = random_model(**MODELS[name]), random_ids(6, 170)
    sequences = [row[:n] for row, n in zip(ids, (170, 131, 64, 17, 40, 33), strict=True)]
    for sequence, logits in zip(sequences, serve(Paging(model, 6, 170), sequences, 0), strict=True):
        torch.testing.assert_close(logits, model(sequence[None]).logits[0], rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", ["triton"])
def test_the_kernels_read_pages(backend, device):
    model, ids = random_model(), random_ids(2, 75)
    expected, paging = model(ids).logits, Paging(model.to(device), 2, 75, backend=backend)
    for sizes in ({0: 45}, {0: 1, 1: 70}, {0: 1, 1: 1}, {0: 1, 1: 1}, {0: 1, 1: 1}):
        pieces = {row: ids[row, paging.lengths[row] :][:n] for row, n in sizes.items()}
        for row, logits in paging.advance(pieces, padding=1).items():
            stop = paging.lengths[row]
            torch.testing.assert_close(logits.cpu(), expected[row, stop - len(logits) : stop], rtol=0, atol=1e-4)


def test_a_sequence_may_read_pages_that_another_fills_in_the_same_batch():
    model, ids = random_model(), random_ids(2, 60)
    ids[1, :48] = ids[0, :48]
    paging = Paging(model, 2, 60)
    for table in paging.tables.values():
        table[1, : 48 // paging.block] = table[0, : 48 // paging.block]
    paging.lengths[1] = 48
    logits = paging.advance({1: ids[1, 48:], 0: ids[0]}, most_keys=1)
    torch.testing.assert_close(logits[1], model(ids).logits[1, 48:], rtol=0, atol=1e-4)


def test_a_few_tokens_after_a_long_context_copy_none_of_it(monkeypatch):
    monkeypatch.setattr("sksa_train.serve.pages.mixed._MOST_SCORES", 1500)  # three rows at a time
    model, ids, taken = random_model(layers="dsa", indexer_layers=[1, 0, 0, 1, 0]), random_ids(2, 500), []
    paging = Paging(model, 2, 500)
    paging.advance({0: ids[0, :495], 1: ids[1, :492]})
    monkeypatch.setattr(Pages, "take", lambda *x, real=Pages.take: taken.append(x[1].shape[-1]) or real(*x))
    logits = paging.advance({0: ids[0, 495:], 1: ids[1, 492:]})
    torch.testing.assert_close(logits[1], model(ids).logits[1, 492:], rtol=0, atol=1e-4)
    assert set(taken) == {model.config.dsa.budget}


class HostReads(TorchDispatchMode):
    """It lists the operators that take a tensor from the host and give one on the device."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if {x.device.type for x in tree_leaves((args, kwargs, out)) if torch.is_tensor(x)} == {"cpu", "meta"}:
            self.operators.append(function)
        return out


@pytest.mark.parametrize("name", ["every_kind", "shared_routes", "sliding", "longrope"])
def test_a_step_depends_on_no_value_and_copies_nothing_from_the_host(name):
    """Meta tensors hold no values. So no shape, launch or branch of this step can depend on a length or a table."""
    paging = Paging(random_model(**MODELS[name]).to("meta", torch.bfloat16), 3, 512, backend="triton")
    tokens = lengths = torch.empty(3, dtype=torch.int32, device="meta")
    with recording(), HostReads() as in_warm_up:  # A graph is captured after such a run.
        paging.run(tokens, paging.step_view(lengths, paging.tables))
    with recording() as launches, HostReads() as in_step:
        paging.run(tokens, paging.step_view(lengths, paging.tables))
    assert in_warm_up.operators and not in_step.operators
    kernels = {x.kernel.__name__.removesuffix("_kernel") for x in launches}
    assert kernels == {"step_scores", "top_k", "step_attention", "merge_shares"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
def test_a_cuda_graph_decodes():
    model, ids = random_model(), random_ids(2, 75)
    expected, paging = model(ids).logits, Paging(model.cuda(), 2, 75, backend="triton")
    paging.advance(dict(enumerate(ids[:, :40])))
    tokens, lengths = torch.zeros(2, 2, dtype=torch.int32, device="cuda")
    paging.run(tokens, paging.step_view(lengths, paging.tables))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = paging.run(tokens, paging.step_view(lengths, paging.tables))
    for position in range(40, 75):
        tokens.copy_(ids[:, position])
        lengths.fill_(position + 1)
        graph.replay()
        torch.testing.assert_close(logits.cpu(), expected[:, position], rtol=0, atol=1e-4)


def bytes_read(length, backend, monkeypatch):
    """Of the pages, by key array, in one step of a sequence that has this length."""
    changes = {"layers": ["dsa", "dsa", "sksa"], "num_hidden_layers": 3, "indexer_layers": [1, 0, 1]}
    paging = Paging(random_model(**changes, dsa={"local_window": 16}), 1, length, 64, backend)
    for pool in paging.pools.values():
        pool.normal_(generator=torch.Generator().manual_seed(0))
    view, read = paging.step_view(torch.tensor([length]), paging.tables), Counter()
    extents = [(x.array.name, pool.untyped_storage()) for x, pool in paging.pools.items()]

    def count(addresses, size):
        for name, storage in extents:
            offsets = addresses.astype(np.int64) - storage.data_ptr()
            read[name] += size * int(((offsets >= 0) & (offsets < storage.nbytes())).sum())

    def load(builder, pointers, mask, *others, real=InterpreterBuilder.create_masked_load):
        count(pointers.data[mask.data], 4)
        return real(builder, pointers, mask, *others)

    class Reads(TorchDispatchMode):
        """An operator that is no view or write reads all of its input, or as much as it selects."""

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            # The interpreter wraps a kernel's arguments with the last three, and copies nothing on a CPU.
            if not function.is_view and function.__name__.split(".")[0] not in (
                "index_copy_",
                "set_",
                "new_empty",
                "copy_",
            ):
                for x in filter(torch.is_tensor, tree_leaves(args)):
                    count(np.array([x.data_ptr()]), (out if "index" in function.__name__ else x).nbytes)
            return out

    with monkeypatch.context() as patch, Reads():
        patch.setattr(InterpreterBuilder, "create_masked_load", load)
        paging.run(random_ids(1), view)
    return read


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter counts the kernels' loads")
def test_only_the_index_keys_share_of_a_step_grows_with_the_context(backend, monkeypatch):
    for length in (8192, 81920):
        read = bytes_read(length, backend, monkeypatch)
        # An index key has 8 numbers. DSA has one per token before its window, and S-KSA one per 4.
        # The twin scores the whole of the last page.
        assert 4 * 8 * (length - 16 + (length - 8) // 4) <= read.pop("index keys") <= 4 * 8 * (length + length // 4)
        # A key and a value have 32. Two layers read 16 + 12 of them, and one 8 + 16; an open chunk has 8.
        assert read == {"text": 128 * (2 * 28 + 24), "open chunk": 128 * 8 * 3, "indexer's open chunk": 128 * 8}


def test_pages_are_found_whatever_lies_between_them():
    array = torch.arange(5 * 70.0).view(5, 70)[:, 3:63].view(5, 3, 20)[..., 4:16].unflatten(2, (2, 6))
    pages, rows, items = Pages(array, torch.tensor([[4, 1], [0, 2]])), torch.tensor([0, 0, 1]), torch.tensor([2, 3, 5])
    assert torch.equal(pages.take(pages.places(rows, items)), array[[4, 1, 2], [2, 0, 2]])
