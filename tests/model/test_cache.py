import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import sksa_train
from sksa_train.model.cache import Cache
from tests.hf.models import CONFORMANCE, random_ids, random_model
from tests.model.test_decoder import CONFIGS
from tests.model.test_decoder import random_model as model_of

VARIANTS = {
    "every_kind": {},
    "dsa": {"layers": "dsa", "num_hidden_layers": 2},
    "dsa_with_window": {"layers": "dsa", "num_hidden_layers": 1, "dsa": {"local_window": 5, "sink_tokens": 2}},
    "no_window": {"summary": {"window_chunks": 0, "chunk_size": 4, "pooling": "mean"}, "num_hidden_layers": 2}
    | {"layers": ["cksa", "ksa"]},
    "sliding": {"layers": ["dense", "dsa"], "sliding_window": [70, 0], "num_hidden_layers": 2},
    "sliding beside summaries": {"layers": "sksa", "sliding_window": [9, 0, 17], "num_hidden_layers": 3},
    "shared_routes": {"layers": ["sksa", "dsa", "sksa", "dsa", "dsa"], "indexer_layers": [1, 1, 0, 0, 0]},
    "dense_inference": {"sparse": False, "layers": ["sksa", "dsa"], "num_hidden_layers": 2},
}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def random_split(length, seed):
    """Single steps, short pieces and pieces that overflow a window's room."""
    sizes = np.random.default_rng(seed).choice([1, 2, 7, 8, 9, 70], length, p=[0.75, 0.05, 0.05, 0.05, 0.07, 0.03])
    return np.diff(np.unique(np.r_[0, sizes.cumsum().clip(max=length)])).tolist()


def in_pieces(model, ids, sizes, mask=None, **options):
    cache, masks = Cache(), (torch.ones_like(ids) if mask is None else mask).split(sizes, 1)
    pieces = zip(ids.split(sizes, 1), masks, strict=True)
    outs = [model(x, return_routes=True, attention_mask=m, cache=cache, **options) for x, m in pieces]
    routes = {layer: torch.cat([out.routes[layer] for out in outs], 1) for layer in outs[0].routes}
    return torch.cat([out.logits for out in outs], 1), routes


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("case", CONFORMANCE, ids=lambda path: path.name)
def test_any_split_gives_the_published_logits_and_routes(case):
    model, expected = sksa_train.load_model(case), load_file(case / "expected.safetensors")
    ids = expected.pop("input_ids")
    for sizes in ([1] * ids.shape[1], random_split(ids.shape[1], 0)):
        logits, routes = in_pieces(model, ids, sizes)
        assert_close({"logits": logits} | {f"routes.{layer}": x for layer, x in routes.items()}, expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_any_split_of_a_padded_batch_gives_each_sequence_its_whole_forward(variant):
    model, ids = random_model(**VARIANTS[variant]), random_ids(3, 330)
    mask = torch.arange(330) >= torch.tensor([[2], [13], [150]])
    logits, routes = in_pieces(model, ids, random_split(330, 1), mask)
    assert_close(model(ids, attention_mask=mask).logits, logits)
    for row, real in enumerate(mask):
        whole = model(ids[row, real][None], return_routes=True)
        assert_close(logits[row, real][None], whole.logits)
        assert_close({layer: x[row, real][None] for layer, x in routes.items()}, whole.routes)


@pytest.mark.parametrize("backend", ["triton", "auto"])
def test_the_kernels_continue_a_cache(backend):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape = {"layers": ["cksa", "sksa", "sliding"], "sliding_window": [0, 0, 11], "num_hidden_layers": 3}
    model, ids = random_model(**shape), random_ids(2, 48)
    expected = model(ids).logits
    assert_close(in_pieces(model.to(device), ids.to(device), [37, 8, 1, 1, 1], backend=backend)[0].cpu(), expected)


def test_a_dense_cache_is_not_continued_sparsely():
    model, cache = random_model(), Cache()
    model(random_ids(1, 9), cache=cache, sparse=False)
    with pytest.raises(ValueError, match="filled with sparse=False"):
        model(random_ids(1, 1), cache=cache)


def test_reordered_sequences_continue_their_sources():
    model, ids, cache, rng = random_model(), random_ids(3, 140), Cache(), np.random.default_rng(0)
    mask = torch.arange(140) >= torch.tensor([[0], [3], [17]])
    model(ids[:, :40], attention_mask=mask[:, :40], cache=cache)
    for at in range(40, 140, 4):
        source = rng.integers(0, 3, 3) if at % 8 else rng.permutation(3)
        cache.reorder(source)
        ids[:, :at], mask = ids[source, :at], mask[source]
        logits = model(ids[:, at : at + 4], cache=cache).logits
        assert_close(logits, model(ids[:, : at + 4], attention_mask=mask[:, : at + 4], logits_to_keep=4).logits)


class LargestNewTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and function._schema.returns[0].alias_info is None:
            self.elements = max(self.elements, result.numel())
        return result


def test_a_long_prompt_leaves_a_small_cache_that_steps_do_not_copy():
    model = random_model(layers=["cksa"] * 3 + ["sksa"], num_hidden_layers=4, summary={"group_size": 8})
    ids, cache = random_ids(1, 4208), Cache()
    model(ids[:, :4200], cache=cache, logits_to_keep=1)
    keys_of_a_layer = 4200 * 2 * 8
    assert cache.nbytes < 0.35 * 4 * 2 * keys_of_a_layer * 4
    branch = copy.deepcopy(cache)
    with LargestNewTensor() as largest:
        logits = torch.cat([model(token, cache=cache).logits for token in ids[:, 4200:].split(1, 1)], 1)
    assert largest.elements < keys_of_a_layer / 4
    assert_close(logits, model(ids, logits_to_keep=8).logits)
    assert_close(model(ids[:, 4200:], cache=branch).logits, logits)


def test_a_cache_refuses_another_batch_size():
    model, cache = random_model(), Cache()
    model(random_ids(2, 3), cache=cache)
    with pytest.raises(ValueError, match="holds 2 sequences, and the input has 1"):
        model(random_ids(1, 1), cache=cache)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_cache_holds_exactly_the_arrays_that_the_layers_declare(name):
    config, cache = CONFIGS[name], Cache()
    model_of(config)(torch.arange(30)[None], cache=cache)
    held = {(*owner, streams) for streams, store in cache.stores.items() for owner in store.arrays}
    assert held == {(index, *x) for index, layer in enumerate(config.layer_specs) for x in layer.stored(config)}
