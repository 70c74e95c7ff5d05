"""A recipe worked out: each stage's model, steps and schedule. All checks come before any work."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sksa_train.data.builtin import BUILTIN
from sksa_train.data.dataset import Dataset
from sksa_train.errors import UserError
from sksa_train.hf.sources import Source
from sksa_train.model.config import ModelConfig
from sksa_train.model.roles import Role
from sksa_train.model.tensors import tensor_specs
from sksa_train.recipe.loading import merged
from sksa_train.recipe.schema import Recipe, Stage
from sksa_train.recipe.validation import validated
from sksa_train.train.planning.init_model import open_init
from sksa_train.train.planning.kept import Kept
from sksa_train.train.planning.learning import check_can_learn
from sksa_train.train.planning.retrofit import inherited_model, with_retrofit_defaults
from sksa_train.train.planning.stage_checks import (
    check_family,
    check_growth,
    check_new_indexers,
    check_split,
    check_stage,
    trained_groups,
)

MAX_SAMPLE_NUMBER = 10**12

_LEAST_KL_ROWS, _WIDEST_KL_STRIDE = 512, 16


@dataclass(frozen=True)
class StagePlan:
    spec: Stage
    config: ModelConfig
    first_step: int  # steps count from 1, across stages
    seq_len: int
    batch_size: int
    trained: frozenset[str]  # parameter groups
    has_routes: bool = True  # false while the model's indexers have never trained
    had_routes: bool = True  # the same before this stage

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def last_step(self) -> int:
        return self.first_step + self.spec.steps - 1

    @property
    def kl_stride(self) -> int:
        """The KL covers one query row in so many."""
        rows = self.spec.kl_rows
        if rows == "auto" and self.trained == {"indexer"} and self.spec.attention == "dense":
            # The backbone's forward is then the fixed cost of an update, and these rows add a fraction of it.
            rows = max(_LEAST_KL_ROWS, self.seq_len // _WIDEST_KL_STRIDE)
        return max(1, self.seq_len // rows) if isinstance(rows, int) else 1

    def trains(self, role: Role) -> bool:
        return role.group in self.trained and role.use != "state"

    def lr(self, step: int) -> float:
        spec, done = self.spec, step - self.first_step
        if done < spec.warmup:
            return spec.start_lr + (spec.lr - spec.start_lr) * done / spec.warmup
        decayed = max(0, done - (spec.steps - spec.decay)) / max(1, spec.decay)
        return spec.lr + (spec.min_lr - spec.lr) * decayed

    def mix_coeff(self, step: int) -> float:
        annealed = min(1, (step - self.first_step) / self.spec.anneal_steps) if self.spec.anneal_steps else 0
        return self.config.summary.mix_coeff * (1 - annealed)

    def config_after(self, step: int) -> ModelConfig:
        """The model that a checkpoint of this step holds. With untrained indexers it attends densely."""
        summary = replace(self.config.summary, mix_coeff=self.mix_coeff(step + 1))
        return replace(self.config, summary=summary, sparse=self.config.sparse and self.has_routes)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    init: Source | None
    stages: tuple[StagePlan, ...]
    kept: Kept  # from the checkpoint that it continues, if any

    @property
    def last_step(self) -> int:
        return self.stages[-1].last_step

    @property
    def final_config(self) -> ModelConfig:
        return self.stages[-1].config_after(self.last_step)

    @cached_property
    def tokenizer(self) -> str | None:
        name = self.recipe.tokenizer or (self.init.tokenizer if self.init else None)
        return str(Path(name).resolve()) if name and Path(name).is_dir() else name

    @property
    def alignment(self) -> int:
        """Whole chunks of every stage."""
        return math.lcm(*(stage.config.chunk_size for stage in self.stages))

    def data_parallel_size(self, world_size: int) -> int:
        """Checks that the layout fits every stage."""
        tp, cp, ep = self.recipe.parallel.tp, self.recipe.parallel.cp, self.recipe.parallel.ep
        for stage in self.stages:
            check_split(stage.config, self.recipe.parallel)
        if world_size % (tp * cp):
            raise UserError(
                f"parallel.tp x parallel.cp is {tp} x {cp}, which does not divide the job's {world_size} rank(s); "
                f"launch a multiple of {tp * cp} with `sksa-train launch --ranks`, or lower them"
            )
        dp, micro = world_size // (tp * cp), self.recipe.micro_batch_size
        if dp * cp % ep:
            raise UserError(
                f"parallel.ep is {ep}, which does not divide the job's {dp * cp} dp x cp rank(s); "
                f"launch a multiple of {tp * math.lcm(cp, ep)} with `sksa-train launch --ranks`, or lower it"
            )
        for stage in self.stages:
            if stage.batch_size % (dp * micro):
                raise UserError(
                    f"batch_size is {stage.batch_size} in stage {stage.name}, but {dp} data-parallel rank(s) take "
                    f"micro_batch_size={micro} each; use a multiple of {dp * micro}, or raise parallel.cp"
                )
        return dp

    def check_files(self, tokenizer: Any = None) -> None:
        data, vocab_size = self.recipe.data, self.stages[0].config.vocab_size
        for key, prefixes in (("data.train", data.train), ("data.held_out", data.held_out or {})):
            for prefix in prefixes:
                if prefix in BUILTIN and not self.tokenizer:
                    raise UserError(f"{key} is built-in text, which needs a `tokenizer`; `bytes` needs no download")
                try:
                    if prefix not in BUILTIN:
                        Dataset(prefix).check(vocab_size, max(stage.seq_len for stage in self.stages), tokenizer)
                except UserError as error:
                    raise UserError(f"{key}: {error}") from None


def plan_job(recipe: Recipe) -> Job:
    kept = Kept(recipe)
    recipe = kept.recipe(recipe)
    init = open_init(recipe)
    previous = init.config if init else None
    has_routes = previous is not None and (previous.sparse or recipe.model.get("sparse") is True)
    tree, stated = merged(inherited_model(init) if init else {}, recipe.model), recipe.model
    stages: list[StagePlan] = []
    for spec in recipe.stages:
        key = f"stages.{spec.name}"
        if [other.name for other in recipe.stages].count(spec.name) > 1:
            raise UserError(f"{key} appears twice; give each stage a name of its own")
        seq_len = spec.seq_len or recipe.seq_len
        tree = merged({"max_position_embeddings": seq_len}, merged(tree, spec.model))
        stated = merged(stated, spec.model)
        tree = with_retrofit_defaults(tree, stated, previous, seq_len)
        tree = kept.model(recipe, spec, tree)  # last, so that it overrules every default
        config = validated(ModelConfig, tree, f"{key}.model." if spec.model and stages else "model.")
        config = replace(config, max_position_embeddings=max(config.max_position_embeddings, seq_len))
        check_family(config)
        if previous:
            check_growth(previous, config, key)
        if spec.steps:
            check_stage(spec, config, seq_len, key)
            check_new_indexers(previous, config, key)
            first_step = stages[-1].last_step + 1 if stages else 1
            groups = trained_groups(spec, config, key)
            if first_step + spec.steps - 1 > kept.step:  # a stage that is over must not hold up the later ones
                check_can_learn(spec, config, groups, seq_len, f"at seq_len {seq_len}")
            had_routes = not config.indexers or (has_routes and _same_indexers(previous, config))
            has_routes = had_routes or spec.losses.kl > 0
            if spec.attention == "sparse" and not has_routes:
                raise UserError(f"{key}.attention is sparse, but its indexers have never trained; add losses.kl")
            batch_size = spec.batch_size or recipe.batch_size
            stages.append(StagePlan(spec, config, first_step, seq_len, batch_size, groups, has_routes, had_routes))
            previous = stages[-1].config_after(stages[-1].last_step)
            tree = asdict(previous) | {"sparse": config.sparse}
    if not stages:
        raise UserError("every stage has `steps: 0`; give one some updates")
    for first, last in recipe.data.skip:
        if first > last:
            raise UserError(f"data.skip holds {[first, last]}; write the smaller number first")
        if last > MAX_SAMPLE_NUMBER:
            raise UserError(f"data.skip holds {[first, last]}, but samples are numbered up to {MAX_SAMPLE_NUMBER:,}")
    return Job(recipe, init, tuple(stages), kept)


def _same_indexers(before: ModelConfig | None, after: ModelConfig) -> bool:
    stored = tensor_specs(before) if before else {}
    return all(name in stored for name, spec in tensor_specs(after).items() if spec.role.group == "indexer")
