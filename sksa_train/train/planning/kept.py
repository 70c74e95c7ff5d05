"""A run that has begun keeps its checkpoint's value for any key that its recipe leaves out.

So a release may change a default without changing a run that is under way. A checkpoint's `kept` is shaped like a
recipe, with `stages` by name and `*` for a stage that it does not name.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from sksa_train.checkpoint.store import CHECKPOINTS, Checkpoint, named_checkpoint, newest_readable
from sksa_train.errors import UserError
from sksa_train.model.config import ModelConfig
from sksa_train.recipe.loading import merged
from sksa_train.recipe.schema import Recipe, Stage
from sksa_train.recipe.validation import validated
from sksa_train.train.run_folder import RECIPE

Tree = dict[str, Any]
# These say how one launch runs. Only their defaults are kept, so that `stop_after=1` does not hold for ever.
_PER_LAUNCH = (
    *("parallel", "micro_batch_size", "backend", "recompute", "compile"),
    *("checkpoint", "log", "eval", "wandb", "profile", "stop_after", "time_limit_minutes"),
)
_OWN_IN_A_BRANCH = ("seed", "init", "branch_from", "data")
_OPTIONAL_SECTIONS = ("sksa", "dsa", "summary")


class Kept:
    def __init__(self, recipe: Recipe) -> None:
        self.checkpoint = own = newest_readable(Path(recipe.output_dir) / CHECKPOINTS)
        if own is None and recipe.branch_from:
            self.checkpoint = named_checkpoint(recipe.branch_from)
        self.is_own = own is not None  # or else the run is new, or about to branch
        stored = kept_by(self.checkpoint) if self.checkpoint else {}
        self.tree = {key: value for key, value in stored.items() if own or key not in _OWN_IN_A_BRANCH}
        self.step = self.checkpoint.state["step"] if self.checkpoint else 0
        self.unusual: dict[str, Any] = {}  # by key, the values kept that a new run would not have

    def _of_stage(self, name: str) -> Tree:
        stages = self.tree.get("stages", {})
        return stages.get(name, stages.get("*", {}))

    def recipe(self, recipe: Recipe) -> Recipe:
        """With every key that it leaves out filled in, except those of the model."""
        if not self.tree:
            return recipe
        stages = [self._filled(spec, self._of_stage(spec.name), f"stages.{spec.name}.") for spec in recipe.stages]
        return validated(Recipe, self._filled(recipe, self.tree, "") | {"stages": stages})

    def _filled(self, section: BaseModel, kept: Tree, prefix: str) -> Tree:
        tree = section.model_dump(mode="json")
        for key in [key for key in tree if key in kept and key not in ("stages", "model")]:
            # `losses` is one value: within it, leaving a loss out is how to switch it off.
            if isinstance(inner := getattr(section, key), BaseModel) and key != "losses" and kept[key]:
                tree[key] = self._filled(inner, kept[key], f"{prefix}{key}.")
            elif key not in section.model_fields_set:
                value = tree[key] | kept[key] if key == "losses" else kept[key]
                if value != tree[key]:
                    tree[key] = self.unusual[prefix + key] = value
        return tree

    def model(self, recipe: Recipe, spec: Stage, tree: Tree) -> Tree:
        """`tree` is the stage's model as a new run would have it."""
        kept = _left_out(self._of_stage(spec.name).get("model", {}), _stated_model(recipe, spec))
        if kept:
            with suppress(UserError):  # today's defaults need not even fit this run's other settings
                config = validated(ModelConfig, tree)
                usual = dict(_leaves(in_use(asdict(config), config)))
                changed = ((key, value) for key, value in _leaves(kept) if usual.get(key, value) != value)
                self.unusual |= {f"stages.{spec.name}.model.{key}": value for key, value in changed}
        return merged(tree, kept)

    def to_store(self, recipe: Recipe, configs: Mapping[str, ModelConfig], begun: Sequence[str]) -> Tree:
        """What has had an effect is kept as it is. Of the rest, the defaults are."""
        own: Tree = {"output_dir": True, "model": True, "stages": True, "data": {"train", "held_out"}}
        effective = recipe.model_dump(mode="json", exclude=own | dict.fromkeys(_PER_LAUNCH, True))
        tree = merged(merged(_defaults(Recipe), self.tree), effective)
        usual = _defaults(Stage) | {key: value for key, value in self._of_stage("*").items() if key != "model"}
        tree["stages"] = {"*": usual}
        for spec in recipe.stages:
            if (config := configs.get(spec.name)) is None:
                continue
            model = in_use(asdict(config), config)
            if spec.name in begun:
                tree["stages"][spec.name] = spec.model_dump(mode="json") | {"model": model}
            else:
                # The mixing weight follows from the stages before, which may still be edited.
                stated = merged(_stated_model(recipe, spec), {"summary": {"mix_coeff": None}})
                sections = {key: model[key] for key in _OPTIONAL_SECTIONS if key in model}
                tree["stages"][spec.name] = usual | {"model": _left_out(sections, stated)}
        return tree


def kept_by(checkpoint: Checkpoint) -> Tree:
    """Version 1 has no `kept`, but most values are elsewhere in its state, and the rest had one default."""
    state = checkpoint.state
    if checkpoint.version > 1:
        return state["kept"]
    identity, tuning, usual = state["identity"], state["tuning"], {"kl_rows": "all"}
    stages: Tree = {"*": usual | {"model": {key: state["model"][key] for key in ("sksa", "dsa")}}}
    for name, stage in identity["stages"].items():
        stages[name] = usual | tuning["stages"][name] | {key: stage[key] for key in ("attention", "model")}
    data = {key: identity["data"][key] for key in ("mask_documents", "skip")}
    tree = tuning | {"seed": identity["seed"], "init": identity["init"], "data": data, "stages": stages}
    with suppress(OSError, yaml.YAMLError, LookupError, TypeError):
        tree["branch_from"] = yaml.safe_load((checkpoint.folder.parent.parent / RECIPE).read_bytes())["branch_from"]
    return tree | {"deterministic": True}


def in_use(model: Tree, config: ModelConfig) -> Tree:
    """Without the sections of layer kinds that `config` does not have."""
    used = {*config.kinds, *["summary"] * config.has_summaries}
    return {key: value for key, value in model.items() if key in used or key not in _OPTIONAL_SECTIONS}


def _stated_model(recipe: Recipe, spec: Stage) -> Tree:
    tree = recipe.model
    for stage in recipe.stages[: recipe.stages.index(spec) + 1]:
        tree = merged(tree, stage.model)
    return tree


def _left_out(values: Tree, stated: Tree) -> Tree:
    return {
        key: _left_out(value, stated[key]) if key in stated else value
        for key, value in values.items()
        if key not in stated or (isinstance(value, dict) and isinstance(stated[key], dict))
    }


def _leaves(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in to_jsonable_python(tree).items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _defaults(schema: type[BaseModel]) -> Tree:
    optional = {key: info for key, info in schema.model_fields.items() if not info.is_required() and key != "model"}
    return {key: to_jsonable_python(info.get_default(call_default_factory=True)) for key, info in optional.items()}
