"""This rank's share of the fp32 weights and Adam's moments, as pieces of whole tensors.

It reads DeepSpeed's private attributes. No rank gathers more than it already holds.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK
from deepspeed.utils import safe_get_local_fp32_param, safe_get_local_optimizer_state
from torch import Tensor

from sksa_train.checkpoint.pieces import Piece, flat_pieces
from sksa_train.model.decoder import CausalLM
from sksa_train.model.tensors import tensor_specs
from sksa_train.parallel.mesh import Mesh

MOMENTS = ("exp_avg", "exp_avg_sq")
Fill = Callable[[list[Piece]], None]


@contextmanager
def forgetting_recomputed_modules() -> Iterator[None]:
    """Recompute stops in mid-layer, so ZeRO-3 never takes those modules off its global stack, nor frees them."""
    depth = len(FWD_MODULE_STACK)
    try:
        yield
    finally:
        del FWD_MODULE_STACK[depth:]


class _Share(NamedTuple):
    """Elements from `start` on of a flattened tensor- and expert-parallel slice."""

    name: str
    parameter: Any
    start: int
    master: Tensor
    moments: dict[str, Tensor]


class ZeroState:
    def __init__(self, zero: Any, lm: CausalLM, mesh: Mesh) -> None:
        self.zero, self.mesh, self.specs = zero, mesh, tensor_specs(lm.config)
        self._create_adam_state()
        self.shares = [self._share_of(name, parameter) for name, parameter in lm.named_parameters()]
        # ZeRO does not know buffers. Every replica holds them whole, and they have no master and no moments.
        self.buffers = [_Share(name, buffer, 0, buffer.view(-1), {}) for name, buffer in lm.named_buffers()]

    def _create_adam_state(self) -> None:
        """Adam would make it on the first update, too late to load into."""
        adam, partitions = self.zero.optimizer, getattr(self.zero, "fp32_partitioned_groups_flat", None)
        for flat in partitions or [flat for group in adam.param_groups for flat in group["params"]]:
            flat.data.zero_()  # padding is never filled
            adam.state[flat] = {"step": flat.new_zeros(())} | {key: torch.zeros_like(flat) for key in MOMENTS}
        if partitions is None:
            self.zero._lazy_init_hp_params_optimizer_state()

    def _replicas(self, name: str) -> Any:
        return self.mesh.expert_replicas if self.specs[name].role.per_expert else self.mesh.replicas

    def _share_of(self, name: str, parameter: Any) -> _Share:
        replicas, partitioned = self._replicas(name), hasattr(parameter, "ds_id")
        size = parameter.ds_tensor.numel() if partitioned else -(-parameter.numel() // replicas.size())
        start = replicas.rank() * size
        if not parameter.requires_grad:
            # DeepSpeed keeps no master of a frozen weight, but later stages and checkpoints need one.
            return _Share(name, parameter, start, torch.zeros(size, dtype=torch.float32), {})
        if partitioned:
            moments = {key: safe_get_local_optimizer_state(parameter, key) for key in MOMENTS}
            return _Share(name, parameter, start, safe_get_local_fp32_param(parameter).detach(), moments)
        if (fragment := parameter._hp_mapping) is None:
            return _Share(name, parameter, 0, torch.zeros(0), {})
        moments = {key: fragment.get_optim_state_fragment(key) for key in MOMENTS}
        return _Share(name, parameter, fragment.lp_fragment_address.start, fragment.hp_fragment.detach(), moments)

    def _pieces(self, share: _Share, name: str, flat: Tensor) -> Iterator[Piece]:
        shape, spec = getattr(share.parameter, "ds_shape", share.parameter.shape), self.specs[share.name]
        offset = [size * self.mesh.tp.rank() * (axis == spec.role.split_dim) for axis, size in enumerate(shape)]
        if spec.role.per_expert:
            offset[0] = shape[0] * self.mesh.ep.rank()
        return flat_pieces(name, spec.shape, shape, offset, share.start, flat)

    def _moment_pieces(self, share: _Share) -> Iterator[Piece]:
        for key, flat in share.moments.items():
            yield from self._pieces(share, f"adam.{key}.{share.name}", flat)

    def pieces_to_save(self) -> Iterator[Piece]:
        for share in (*self.shares, *(x for x in self.buffers if self._replicas(x.name).rank() == 0)):
            if self.mesh.tp.rank() == 0 or self.specs[share.name].role.split_dim is not None:
                yield from self._pieces(share, share.name, share.master)
                yield from self._moment_pieces(share)

    @torch.no_grad()
    def load_weights(self, fill: Fill) -> None:
        fill([piece for x in (*self.shares, *self.buffers) for piece in self._pieces(x, x.name, x.master)])
        for name, parameter, start, master, _ in self.shares:
            if hasattr(parameter, "ds_id"):
                parameter.ds_tensor.copy_(master)
            else:
                share = parameter.zero_().view(-1)[start : start + len(master)]
                share.copy_(master[: len(share)])
                dist.all_reduce(parameter.data, group=self._replicas(name))

    def load_adam(self, fill: Fill, updates: int) -> None:
        fill([piece for share in self.shares for piece in self._moment_pieces(share)])
        for state in self.zero.optimizer.state.values():
            state["step"].fill_(updates)

    @property
    def adam_updates(self) -> int:
        """This is fewer than the stage's steps if some were skipped."""
        return int(next(iter(self.zero.optimizer.state.values()))["step"])
