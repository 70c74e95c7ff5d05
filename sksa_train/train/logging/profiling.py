"""Chrome traces of the steps that the recipe names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from sksa_train.recipe.schema import Recipe
from sksa_train.train.run_folder import PROFILE


@contextmanager
def profiled(recipe: Recipe, step: int) -> Iterator[None]:
    if step not in recipe.profile.steps or dist.get_rank() not in recipe.profile.ranks:
        yield
        return
    # Not `record_shapes`: it keeps tensors alive, and a long-context step has no memory to spare.
    with torch.profiler.profile() as profiler:
        yield
    folder = Path(recipe.output_dir) / PROFILE
    folder.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(folder / f"step_{step}_rank_{dist.get_rank()}.json.gz"))
