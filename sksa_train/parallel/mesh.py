"""The ranks of a job, and the groups that they form."""

import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state


@dataclass(frozen=True)
class Mesh:
    """world = dp x cp x tp, with tensor-parallel ranks adjacent."""

    device: torch.device
    tp: Any
    cp: Any
    dp: Any
    replicas: Any  # dp x cp: the ranks that hold the same weights

    @classmethod
    def create(cls, device: torch.device, tp: int, cp: int, timeout_minutes: int = 30) -> "Mesh":
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            tp, context_parallel_size=cp, create_gloo_process_groups=False, distributed_timeout_minutes=timeout_minutes
        )
        return cls(
            device,
            parallel_state.get_tensor_model_parallel_group(),
            parallel_state.get_context_parallel_group(),
            parallel_state.get_data_parallel_group(),
            parallel_state.get_data_parallel_group(with_context_parallel=True),
        )


def join_job(timeout_minutes: int = 30) -> torch.device:
    """Connect to the launcher's other ranks, or make a job of one. Returns this rank's device."""
    launched = "WORLD_SIZE" in os.environ
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))
    device = torch.device("cuda", local_rank) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        if not launched:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        alone: dict[str, Any] = {} if launched else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(minutes=timeout_minutes), **alone)
    return device


@cache
def host_group(purpose: str = "control") -> Any:
    """All ranks over gloo, for messages that must not wait for a device. One group per thread."""
    return dist.new_group(backend="gloo", group_desc=purpose)


def from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=host_group())
    return values
