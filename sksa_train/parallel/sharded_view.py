"""A context-parallel rank's view of a pack, and the differentiable gather of what its rows read.

Every rank works out on the host what every other needs, so one all-to-all moves exactly that:
a halo and summaries for KSA and C-KSA layers, and a document's earlier keys for the rest.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sksa_train.model.sequence.streams import Segments, Stream, padded_lengths, starts_of
from sksa_train.model.sequence.view import Reach, View
from sksa_train.parallel.head_exchange import HeadExchange, heads_of
from sksa_train.parallel.zigzag import zigzag


def view_of(lengths: Sequence[int] | np.ndarray, chunk_size: int, device: torch.device, group: Any) -> View:
    return View(lengths, chunk_size, device) if group.size() == 1 else ShardedView(lengths, chunk_size, device, group)


class ShardedView(View):
    def __init__(self, lengths: Sequence[int] | np.ndarray, chunk_size: int, device: torch.device, group: Any) -> None:
        self.group = group
        self.all_segments, self.segment_rank = zigzag(padded_lengths(lengths, chunk_size), chunk_size, group.size())
        self.is_mine = self.segment_rank == group.rank()
        super().__init__(lengths, chunk_size, device, Segments(*(column[self.is_mine] for column in self.all_segments)))

    def sum_over_shards(self, x: Tensor) -> Tensor:
        total = x.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total

    @property
    def run_lengths(self) -> np.ndarray:
        return self.padded

    def to_whole_documents(self, x: Tensor) -> Tensor:
        return self._head_exchange(x.shape[1]).to_documents(x)

    def own_heads(self, n_heads: int) -> slice:
        return heads_of(self.group.rank(), self.group.size(), n_heads)

    def to_own_rows(self, x: Tensor, n_heads: int) -> Tensor:
        return self._head_exchange(n_heads).to_rows(x)

    def _head_exchange(self, n_heads: int) -> HeadExchange:
        def make() -> HeadExchange:
            holders = self.segment_rank[self.all_segments.items(1)[0]]
            order = np.argsort(holders, kind="stable")
            return HeadExchange(
                holders, self.tensor(order, torch.int64), self.tensor(order.argsort(), torch.int64), n_heads, self.group
            )

        return self.cached(("head exchange", n_heads), make)

    def _reach(self, stream: Stream) -> Reach:
        segments, me = self.all_segments, self.group.rank()
        owner = self.segment_rank[segments.items(stream.unit)[0]]
        base = starts_of(self.padded // stream.unit)[segments.document]
        first, end = stream.first_item(segments.start, self.chunk_size), segments.stop // stream.unit
        lo, hi, mine = base + first, base + end, self.is_mine

        needed = np.flatnonzero(_covered(np.zeros_like(lo[mine]), lo[mine], hi[mine], (1, len(owner))))
        held = np.flatnonzero(owner == me)
        sends = _covered(
            self.segment_rank, held.searchsorted(lo), held.searchsorted(hi), (self.group.size(), len(held))
        )
        return Gather(self, needed.searchsorted(lo[mine]) - first[mine], sends, owner[needed])


def _covered(row: np.ndarray, lo: np.ndarray, hi: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The table that is true in each [row, lo:hi]."""
    changes = np.zeros((shape[0], shape[1] + 1), dtype=np.int32)
    np.add.at(changes, (row, lo), 1)
    np.add.at(changes, (row, hi), -1)
    return changes.cumsum(1, out=changes)[:, :-1] > 0


class Gather(Reach):
    """`sends` [rank, held item] says who needs what; `sources` names each needed item's holder."""

    def __init__(self, view: ShardedView, origins: np.ndarray, sends: np.ndarray, sources: np.ndarray) -> None:
        super().__init__(origins, len(sources))
        self.group, self.n_held = view.group, sends.shape[1]
        self.send_sizes = sends.sum(1).tolist()
        self.receive_sizes = np.bincount(sources, minlength=len(sends)).tolist()
        arrival = np.argsort(sources, kind="stable")
        self.sent, self.arrival, self.restore = (
            view.tensor(index, torch.int64) for index in (sends.nonzero()[1], arrival, arrival.argsort())
        )

    @property
    def exchange(self) -> "Gather":
        return self  # as an attribute, a cycle that would keep each pack's indices on the device

    def _start(self, outgoing: Tensor, out_sizes: list[int], in_sizes: list[int]) -> Callable[[], Tensor]:
        incoming = outgoing.new_empty(sum(in_sizes), *outgoing.shape[1:])
        work = dist.all_to_all_single(incoming, outgoing, in_sizes, out_sizes, self.group, async_op=True)

        def wait() -> Tensor:
            assert work is not None
            work.wait()
            return incoming

        return wait

    def start_fetch(self, held: Tensor) -> Callable[[], Tensor]:
        wait = self._start(held.index_select(0, self.sent), self.send_sizes, self.receive_sizes)
        return lambda: wait().index_select(0, self.restore)

    def start_return(self, grad: Tensor) -> Callable[[], Tensor]:
        wait = self._start(grad.index_select(0, self.arrival), self.receive_sizes, self.send_sizes)

        def add_up() -> Tensor:
            total = grad.new_zeros(self.n_held, *grad.shape[1:], dtype=torch.float32)
            # Rank by rank: no row repeats within one, so the sum's order is fixed on a GPU too.
            for rows, part in zip(self.sent.split(self.send_sizes), wait().split(self.send_sizes), strict=True):
                total.index_add_(0, rows, part.float())
            return total.to(grad.dtype)

        return add_up

    def start(self, *produced: Tensor) -> Callable[[], tuple[Tensor, ...]]:
        flat, under_way = [x.flatten(1) for x in produced], _UnderWay(self, [])
        ticket = _Depart.apply(under_way, torch.cat(flat, 1))

        def wait() -> tuple[Tensor, ...]:
            fetched = _Arrive.apply(under_way, ticket).split([x.shape[1] for x in flat], 1)
            return tuple(y.unflatten(1, x.shape[1:]) for x, y in zip(produced, fetched, strict=True))

        return wait


class _UnderWay(NamedTuple):
    gather: Gather
    waits: list[Callable[[], Tensor]]  # that of the transfer in progress, in either direction


class _Depart(torch.autograd.Function):
    """Its empty result ties it to `_Arrive`. Backward runs in reverse order, so what lies between overlaps again."""

    @staticmethod
    def forward(ctx: Any, under_way: _UnderWay, held: Tensor) -> Tensor:
        ctx.under_way = under_way
        under_way.waits.append(under_way.gather.start_fetch(held))
        return held.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, Tensor]:
        return None, ctx.under_way.waits.pop()()


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, under_way: _UnderWay, ticket: Tensor) -> Tensor:
        ctx.under_way = under_way
        return under_way.waits.pop()()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        ctx.under_way.waits.append(ctx.under_way.gather.start_return(grad))
        return None, grad.new_empty(0)
