"""The choice between the Triton kernels and their PyTorch twins."""

import warnings
from collections.abc import Callable
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from sksa_train.ops.attention.twin import TorchAttention
from sksa_train.ops.kl.twin import kl_and_gradients
from sksa_train.ops.select.twin import select_blocks

Backend = Literal["auto", "triton", "torch"]


class Kernels(NamedTuple):
    attention: Callable[..., Any]  # a class: planned once, then run on each group of heads
    latent_attention: Callable[..., Any]  # the same for one wide key
    select_blocks: Callable[..., Tensor]
    kl_and_gradients: Callable[..., tuple[Tensor, ...]]


def resolve_backend(backend: str, device: torch.device) -> str:
    if backend not in get_args(Backend):
        raise ValueError(f"backend is {backend!r}; use 'auto', 'triton' or 'torch'")
    if backend != "auto":
        return backend
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        warnings.warn("this GPU is too old for the Triton kernels, so attention runs slowly on the CPU", stacklevel=1)
        return "torch"
    return "triton" if device.type in ("cuda", "meta") and find_spec("triton") else "torch"


def is_repeatable(deterministic: bool) -> bool:
    """PyTorch's own switch asks for the same, unless it is set only to warn."""
    switched = (
        torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    return deterministic or switched


def uses_triton(backend: str, like: Tensor) -> bool:
    """Raises if it should, but cannot on such a tensor."""
    if resolve_backend(backend, like.device) == "torch":
        return False
    from sksa_train.ops.runtime.launch import check_runnable

    check_runnable(like.device, like.dtype)
    return True


def kernels_for(backend: str, like: Tensor) -> Kernels:
    return _triton_kernels() if uses_triton(backend, like) else _twins(like.device)


@cache
def _triton_kernels() -> Kernels:
    from sksa_train.ops.attention.launcher import TritonAttention
    from sksa_train.ops.kl.launcher import kl_and_gradients
    from sksa_train.ops.latent.launcher import LatentAttention
    from sksa_train.ops.select.launcher import select_blocks

    return Kernels(TritonAttention, LatentAttention, select_blocks, kl_and_gradients)


@cache
def _twins(device: torch.device) -> Kernels:
    if device.type == "cpu":
        return Kernels(TorchAttention, TorchAttention, select_blocks, kl_and_gradients)

    # The twins are CPU code. For other devices they are a reference, reached by copying.
    def on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def copied(*args: Any) -> Any:
            return moved(function(*moved(args, torch.device("cpu"))), device)

        return copied

    methods = {name: on_cpu(getattr(TorchAttention, name)) for name in ("__init__", "forward", "backward")}
    attention = type("CopiedAttention", (TorchAttention,), methods)
    return Kernels(attention, attention, on_cpu(select_blocks), on_cpu(kl_and_gradients))


def moved(value: Any, device: torch.device) -> Any:
    """A tensor, or (named) tuples of them, on another device."""
    if isinstance(value, tuple):
        items = [moved(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value.to(device) if isinstance(value, Tensor) else value
