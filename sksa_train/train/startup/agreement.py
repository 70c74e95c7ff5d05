"""Each node reads its own code, recipe and command line. Where those differ, ranks would train different runs."""

from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from sksa_train.errors import UserError
from sksa_train.parallel.mesh import from_all_ranks
from sksa_train.recipe.schema import Recipe
from sksa_train.train.startup.identity import differences


@cache  # an update of the files does not change the code that is running
def _software() -> dict[str, Any]:
    source = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py")))
    libraries = {name: version(name) for name in ("torch", "deepspeed", "megatron-core")}
    return {"the hash of sksa_train's code": xxhash.xxh32_hexdigest(source)} | libraries


def check_ranks_agree(recipe: Recipe) -> None:
    """Called by every rank."""
    settings: dict[str, Any] = _software() | recipe.model_dump(mode="json")
    settings["stages"] = {stage.pop("name"): stage for stage in settings["stages"]}
    first, *others = from_all_ranks(settings)
    for rank, other in enumerate(others, 1):
        if other != first:
            found = next(differences(first, other), None) or "the second has more settings"
            raise UserError(
                f"ranks 0 and {rank} differ: {found.replace(' was ', ' is ').replace(', and is now ', ' and ')}; "
                "give every node the same software, recipe and overrides"
            )
