"""One rank of a job that does not exist. Its collectives are written down and move nothing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sksa_train.parallel.mesh import Mesh


class Collective(NamedTuple):
    group: str
    name: str
    dtype: torch.dtype
    sends: tuple[int, ...]  # bytes, by rank of the group
    receives: tuple[int, ...]
    sent: float  # bytes that leave this rank


class _Finished(dist.Work):
    def wait(self, *timeout: Any) -> bool:
        return True


class _SilentGroup(dist.ProcessGroup):
    def __init__(self, label: str, rank: int, size: int, trace: list[Collective]) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]
        self.label, self.trace = label, trace

    def _note(self, name: str, tensor: Tensor, sends: Sequence[int], receives: Sequence[int], sent: float) -> Any:
        self.trace.append(Collective(self.label, name, tensor.dtype, tuple(sends), tuple(receives), sent))
        return _Finished()

    def allreduce(self, tensors: Any, options: Any = None) -> Any:  # type: ignore[override]
        (tensor,), n = tensors, self.size()
        sizes = [tensor.nbytes] * n
        return self._note("all_reduce", tensor, sizes, sizes, 2 * tensor.nbytes * (n - 1) / n)  # as a ring

    def all_gather_single(self, output: Tensor, own: Tensor, options: Any = None) -> Any:
        n = self.size()
        return self._note("all_gather", own, [own.nbytes] * n, [output.nbytes // n] * n, own.nbytes * (n - 1))

    def all_to_all_single(
        self, output: Tensor, own: Tensor, output_rows: list[int], own_rows: list[int], options: Any = None
    ) -> Any:
        row = own.shape[1:].numel() * own.element_size()
        sends, receives = ([rows * row for rows in sizes] for sizes in (own_rows, output_rows))
        return self._note("all_to_all", own, sends, receives, sum(sends) - sends[self.rank()])

    _allgather_base, alltoall_base = all_gather_single, all_to_all_single  # type: ignore[assignment]  # older names


@contextmanager
def silent_mesh(
    tp: int, cp: int, rank: int = 0, device: str = "meta", ep: int = 1
) -> Iterator[tuple[Mesh, list[Collective]]]:
    """The mesh of one of tp x cp ranks, and the list to which its collectives are added."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    trace: list[Collective] = []
    places = {"tp": (rank % tp, tp), "cp": (rank // tp, cp), "dp": (0, 1), "replicas": (rank // tp, cp)}
    places |= {"ep": (rank // tp % ep, ep), "expert_replicas": (rank // tp // ep, max(1, cp // ep))}
    groups = {label: _SilentGroup(label, *place, trace) for label, place in places.items()}
    # Megatron-Core ignores the group that it is handed unless there is a default one.
    alone = not dist.is_initialized()
    if alone:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        yield Mesh(torch.device(device), **groups), trace
    finally:
        if alone:
            dist.destroy_process_group()
