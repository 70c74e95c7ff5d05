"""Make the interpreter show what a GPU would: stray addresses, and memory that was never written."""

from contextlib import contextmanager

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from sksa_train.ops.runtime.launch import recording


def _extent(x):
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)) if x.numel() else -1
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()


@contextmanager
def addresses_checked(monkeypatch):
    """Every load, store and atomic must stay inside one of its launch's tensors. Yields the launches."""

    def checked(method, pointers_at, mask_at):
        def call(builder, *args, **kwargs):
            addresses = args[pointers_at].data[args[mask_at].data.astype(bool)]
            if addresses.size:
                extents = [_extent(x) for x in launches[-1].args if torch.is_tensor(x)]
                assert any(lo <= np.min(addresses) and np.max(addresses) < hi for lo, hi in extents), "stray address"
            return method(builder, *args, **kwargs)

        return call

    accesses = {"create_masked_load": (0, 1), "create_masked_store": (0, 2), "create_atomic_rmw": (1, 3)}
    for name, places in accesses.items():
        monkeypatch.setattr(InterpreterBuilder, name, checked(getattr(InterpreterBuilder, name), *places))
    with recording() as launches:
        yield launches


@contextmanager
def poisoned_memory():
    """`torch.empty` gives NaN, or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
