"""One layer's selection and attention in a decoding step of three sequences, against dense SDPA on the same cache.

Both sides are replayed from CUDA graphs, so the host's time to launch them does not count.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.checks import worst_error
from benchmarks.gpu.table import Result, Rows, compared, warm_times
from benchmarks.gpu.workload import Scale, Workload
from sksa_train.ops.step.function import step_attention, step_routes
from sksa_train.ops.step.pages import Pages
from sksa_train.ops.visibility import Candidates, Indexer, Selection, Visibility
from tests.ops import reference

_SEQUENCES, _PAGE = 3, 16
_LAYERS = 8  # with caches of their own, so that none is found in L2


class Layer:
    """The last token of each sequence. Its keys lie in shuffled pages, or else end to end."""

    def __init__(self, work: Workload, paged: bool) -> None:
        scale, own = work.scale, work.indexer_config
        self.own, self.scale, n, device = own, work.softmax_scale, scale.tokens, scale.device
        normal = partial(torch.randn, device=device, dtype=scale.dtype)
        self.query = normal(_SEQUENCES, work.heads.query, scale.dim)
        self.key, self.value = (normal(_SEQUENCES, n, work.heads.kv, scale.dim) for _ in range(2))
        index_key = work.indexer.key.repeat(_SEQUENCES, 1, 1)
        self.table = (
            torch.randperm(_SEQUENCES * n // _PAGE, device=device).int().view(_SEQUENCES, -1) if paged else None
        )
        *self.arrays, index_keys = map(self._laid_out, (self.key, self.value, index_key))
        rows = torch.linspace(n // 2, n - 1, _SEQUENCES).long()  # queries that choose differently
        self.indexer = Indexer(work.indexer.query[rows], index_keys, work.indexer.weight[rows])
        start = torch.arange(_SEQUENCES, dtype=torch.int32, device=device) * (0 if paged else n)
        self.count = (n - own.local_window) // own.block_size
        self.candidates = Candidates(start // own.block_size, torch.full_like(start, self.count), own.block_size)
        self.spans = torch.stack([start + self.count * own.block_size, start + n], 1)[:, None]

    def _laid_out(self, x: Tensor) -> Tensor:
        if self.table is None:
            return x.flatten(0, 1)
        return x.reshape(self.table.numel(), -1, *x.shape[2:])[self.table.flatten().argsort()]

    def select(self) -> Tensor:
        return step_routes(self.indexer, self.candidates, self.own.top_k, self.own.sink_blocks, "triton", self.table)

    def attend(self, routes: Tensor) -> Tensor:
        visibility = Visibility(self.spans, None, Selection(routes, self.candidates))
        key, value = self.arrays if self.table is None else ([Pages(x, self.table)] for x in self.arrays)
        return step_attention(visibility, key, "triton")(self.query, key, value, visibility, self.scale)

    def attend_densely(self) -> Tensor:
        grouped = self.query.unflatten(1, (self.key.shape[2], -1))  # the heads that share a key are its rows
        return F.scaled_dot_product_attention(grouped, self.key.transpose(1, 2), self.value.transpose(1, 2))

    def expected(self, routes: Tensor) -> Tensor:
        """Of the last sequence."""
        block = torch.arange(self.key.shape[1], device=routes.device) // self.own.block_size
        mask = torch.isin(block, routes[-1]) | (block >= self.count)
        inputs = (x.double() for x in (self.query[-1:], self.key[-1], self.value[-1]))
        return reference.attention(*inputs, mask[None], self.scale)


def _replayed(scale: Scale, run: Callable[[], object]) -> Callable[[], object]:
    run()
    if scale.device.type != "cuda":
        return run
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


@torch.no_grad()
def _step(scale: Scale, method: str, paged: bool) -> Result:
    work = Workload(scale, scale.heads[-1], method)
    layers = [Layer(work, paged) for _ in range(_LAYERS if scale.device.type == "cuda" else 1)]
    routes = layers[0].select()
    error = worst_error(scale, {"out": (layers[0].attend(routes)[-1:], layers[0].expected(routes))})
    runs = {
        "ours": lambda: [x.attend(x.select()) for x in layers],
        "selection": lambda: [x.select() for x in layers],
        "attention": lambda: [x.attend(routes) for x in layers],
        "dense": lambda: [x.attend_densely() for x in layers],
    }
    times = warm_times({name: _replayed(scale, run) for name, run in runs.items()}, 9 * scale.repeats - 8)
    ours, selection, attention, dense = (x / len(layers) for x in times.values())
    parts = {"selection": selection * 1e3, "attention": attention * 1e3}
    return compared(ours, "dense SDPA", dense, None) | {"error": error, "kernel_ms": parts}


def decoding_rows(scale: Scale) -> Rows:
    for method in ("DSA", "S-KSA"):
        for paged, layout in ((False, "one array"), (True, f"pages of {_PAGE}")):
            yield f"A layer's decoding step: {method}, {layout}", partial(_step, scale, method, paged)
