"""Opening the model that a recipe's `init` names."""

from pathlib import Path

from sksa_train.checkpoint.store import CHECKPOINTS, newest_readable
from sksa_train.errors import UserError
from sksa_train.hf.sources import CheckpointSource, Source, open_source, require_float
from sksa_train.model.config import ModelConfig
from sksa_train.recipe.schema import Recipe


def open_init(recipe: Recipe) -> Source | None:
    """A run that has a checkpoint needs only the config, and goes on even if its `init` is gone."""
    if not recipe.init:
        return None
    try:
        source = open_source(recipe.init, verify=False)
        require_float(source, recipe.init, "trained")
        names_a_run = (Path(recipe.init).expanduser() / CHECKPOINTS).is_dir()
        if names_a_run and isinstance(source, CheckpointSource) and not source.checkpoint.state.get("finished", True):
            raise UserError(f"that run has not finished; to start from where it is, name {source.checkpoint.folder}")
        return source
    except UserError as error:
        if remembered := _remembered_init(recipe):
            return remembered
        raise UserError(f"init: {error}") from None


def _remembered_init(recipe: Recipe) -> Source | None:
    checkpoint = newest_readable(Path(recipe.output_dir) / CHECKPOINTS)
    if not checkpoint or checkpoint.state["identity"]["init"] != recipe.init or not checkpoint.state.get("init_model"):
        return None
    source = CheckpointSource(checkpoint)
    source.config = ModelConfig.from_dict(checkpoint.state["init_model"])
    return source
