"""Loading an export whose weights are in blocks. The model computes in floating point, so they are decoded once.

transformers casts the stored numbers to the model's dtype, which holds them exactly, and loads the scales beside them.
"""

from typing import Any

import torch

from sksa_train.model.roles import declared_roles


def expect_scales(model: Any) -> None:
    scales, in_float = model.config.block_scales()
    for name, role in declared_roles(model).items() if scales else ():
        path, _, own_name = name.rpartition(".")
        weight = model.get_parameter(name) if role.use == "matrix" else None
        if weight is not None and (path not in in_float if own_name == "weight" else role.per_expert):
            grid = torch.empty(scales.grid(weight.shape), dtype=torch.float32)
            model.get_submodule(path).register_buffer(own_name + scales.suffix, grid)


@torch.no_grad()
def apply_scales(model: Any) -> None:
    if not (scales := model.config.block_scales()[0]):
        return
    for name, grid in [(name, x) for name, x in model.named_buffers() if name.endswith(scales.suffix)]:
        weight, (path, _, own_name) = model.get_parameter(name.removesuffix(scales.suffix)), name.rpartition(".")
        if weight.is_meta:
            raise ValueError("weights in blocks cannot be offloaded; export the model again with --dtype bfloat16")
        for matrix, own in zip(*(x.view(-1, *x.shape[-2:]) for x in (weight, grid)), strict=True):
            matrix.copy_(scales.decode(matrix, own))
        delattr(model.get_submodule(path), own_name)
    model.config.forget_block_scales()
