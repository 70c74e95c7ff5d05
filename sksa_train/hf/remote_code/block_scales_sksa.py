"""Loading an export whose weights are in blocks. The model computes in floating point, so they are decoded once.

Until then each such weight gives its place to two buffers, which transformers fills with its numbers and its scales.
"""

from typing import Any

import torch
from torch import nn

from sksa_train.model.roles import declared_roles


def expect_blocks(model: Any) -> dict[str, torch.dtype]:
    """Returns the weights that it has taken away, with their dtypes."""
    (scales, in_float), taken = model.config.block_scales(), {}
    for name, role in declared_roles(model).items() if scales else ():
        path, _, own_name = name.rpartition(".")
        module, weight = model.get_submodule(path), model.get_parameter(name) if role.use == "matrix" else None
        if (
            weight is not None
            and path not in in_float
            and (role.per_expert or (own_name, weight.dim()) == ("weight", 2))
        ):
            delattr(module, own_name)
            numbers = torch.empty(scales.numbers_shape(weight.shape), dtype=scales.dtype)
            grid = torch.empty(
                scales.grid(weight.shape), dtype=torch.float32 if numbers.is_floating_point() else torch.uint8
            )
            module.register_buffer(own_name + scales.numbers_suffix, numbers)
            module.register_buffer(own_name + scales.suffix, grid)
            taken[name] = weight.dtype
    return taken


def decode_blocks(model: Any, taken: dict[str, torch.dtype]) -> None:
    scales, _ = model.config.block_scales()
    for name, dtype in taken.items():
        path, _, own_name = name.rpartition(".")
        module, names = model.get_submodule(path), (own_name + scales.numbers_suffix, own_name + scales.suffix)
        numbers, grid = (module.get_buffer(x) for x in names)
        if numbers.is_meta:
            raise ValueError("weights in blocks cannot be offloaded; export the model again with --dtype bfloat16")
        for stored in names:
            delattr(module, stored)
        setattr(module, own_name, nn.Parameter(scales.decode_as(numbers, grid, dtype)))
    if scales:
        model.config.forget_block_scales()
