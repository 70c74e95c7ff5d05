"""Counting the bytes that tensors would hold, on the meta device."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# Shape, strides and dtype of a result, by operator and arguments. PyTorch works them out slowly, in Python.
_known_results: dict[Any, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}


class Allocation(NamedTuple):
    size: int
    owner: int | None


class Allocations(TorchDispatchMode):
    """Follows each storage that an operator makes until it is freed. `owner` labels new ones."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[weakref.ref, Allocation] = {}
        self.total = self.peak = 0
        self.owner: int | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(returned.alias_info for returned in func._schema.returns):
            return func(*args, **kwargs)
        call = (func, _signature(args), _signature(tuple(kwargs.items())))
        if known := _known_results.get(call):
            result = torch.empty_strided(*known[:2], dtype=known[2], device="meta")
        else:
            result = func(*args, **kwargs)
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, Tensor) and tensor.is_meta and self._add(tensor) and tensor is result:
                _known_results[call] = (tensor.shape, tensor.stride(), tensor.dtype)
        return result

    def _add(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        if weakref.ref(storage) in self.live:
            return False
        self.live[weakref.ref(storage, self._remove)] = Allocation(storage.nbytes(), self.owner)
        self.total += storage.nbytes()
        self.peak = max(self.peak, self.total)
        return True

    def _remove(self, reference: weakref.ref) -> None:
        self.total -= self.live.pop(reference).size


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_signature, value)) if isinstance(value, tuple | list) else (type(value), value)
