"""Telling DeepSpeed that experts have replicas of their own, which it reduces and partitions over."""

from typing import Any

from deepspeed.moe.layer import MoE
from deepspeed.utils import groups
from torch import nn

from sksa_train.parallel.mesh import Mesh

_NAME = "experts"


class ExpertGroups(MoE):
    """Stands in a model for DeepSpeed's own layer, without which it ignores the marks on experts."""

    def __init__(self, mesh: Mesh) -> None:
        nn.Module.__init__(self)
        self.mesh, self.num_experts = mesh, mesh.ep.size()

    def set_deepspeed_parallelism(self, *_: Any) -> None:
        groups._EXPERT_PARALLEL_GROUP[_NAME] = self.mesh.ep
        groups._EXPERT_DATA_PARALLEL_GROUP[_NAME] = self.mesh.expert_replicas
        # Otherwise ZeRO-1 in bf16 leaves the other tensor-parallel slices out of the gradient's norm.
        groups.expert_tensor_parallel_world_size = self.mesh.tp.size()


def mark_as_sharded_experts(optimizer_group: dict[str, Any]) -> None:
    optimizer_group |= {"moe": True, "name": _NAME}
    for parameter in optimizer_group["params"]:
        parameter.allreduce, parameter.group_name = False, _NAME
