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
from sksa_train.model.parameters import parameter_group, parameter_shapes
from sksa_train.train.init_model import open_init
from sksa_train.train.new_weights import copied_width
from sksa_train.train.recipe import Parallel, Recipe, Stage
from sksa_train.train.recipe_check import validated
from sksa_train.train.recipe_file import merged


@dataclass(frozen=True)
class StagePlan:
    spec: Stage
    config: ModelConfig
    first_step: int  # steps count from 1, across stages
    seq_len: int
    batch_size: int
    trained: frozenset[str]  # parameter groups
    has_routes: bool = True  # false while the model's indexers have never trained

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def last_step(self) -> int:
        return self.first_step + self.spec.steps - 1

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
        """Documents take whole chunks in every stage, so that a stage goes on where the last stopped."""
        return math.lcm(*(stage.config.chunk_size for stage in self.stages))

    def data_parallel_size(self, world_size: int) -> int:
        """Checks that the layout fits every stage."""
        tp, cp, ep = self.recipe.parallel.tp, self.recipe.parallel.cp, self.recipe.parallel.ep
        for stage in self.stages:
            _check_split(stage.config, self.recipe.parallel)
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
    init = open_init(recipe)
    previous = init.config if init else None
    has_routes = previous is not None and (previous.sparse or recipe.model.get("sparse") is True)
    tree = merged(asdict(previous) | {"sparse": True} if previous else {}, recipe.model)
    stages: list[StagePlan] = []
    for spec in recipe.stages:
        key = f"stages.{spec.name}"
        if [other.name for other in recipe.stages].count(spec.name) > 1:
            raise UserError(f"{key} appears twice; give each stage a name of its own")
        seq_len = spec.seq_len or recipe.seq_len
        tree = merged({"max_position_embeddings": seq_len}, merged(tree, spec.model))
        config = validated(ModelConfig, tree, f"{key}.model." if spec.model and stages else "model.")
        config = replace(config, max_position_embeddings=max(config.max_position_embeddings, seq_len))
        if previous:
            _check_growth(previous, config, key)
        if spec.steps:
            _check_stage(spec, config, seq_len, key)
            _check_new_indexers(previous, config, key)
            first_step = stages[-1].last_step + 1 if stages else 1
            groups = _trained_groups(spec, config, key)
            has_routes = spec.losses.kl > 0 or not config.indexers or (has_routes and _same_indexers(previous, config))
            if spec.attention == "sparse" and not has_routes:
                raise UserError(f"{key}.attention is sparse, but its indexers have never trained; add losses.kl")
            batch_size = spec.batch_size or recipe.batch_size
            stages.append(StagePlan(spec, config, first_step, seq_len, batch_size, groups, has_routes))
            previous = stages[-1].config_after(stages[-1].last_step)
            tree = asdict(previous) | {"sparse": config.sparse}
    if not stages:
        raise UserError("every stage has `steps: 0`; give one some updates")
    job = Job(recipe, init, tuple(stages))
    for stage in stages:
        if stage.seq_len % job.alignment:
            raise UserError(f"seq_len is {stage.seq_len}; use a multiple of model.summary.chunk_size ({job.alignment})")
    if reversed_range := [pair for pair in recipe.data.skip if pair[0] > pair[1]]:
        raise UserError(f"data.skip holds {list(reversed_range[0])}; write the smaller number first")
    return job


def _check_split(config: ModelConfig, parallel: Parallel) -> None:
    sizes = [("tp", "num_key_value_heads", config.num_key_value_heads)]
    if len(config.expert_layers) < config.num_hidden_layers:
        sizes.append(("tp", "intermediate_size", config.intermediate_size))
    if config.expert_layers:
        sizes += [
            ("tp", "moe.intermediate_size", config.moe.intermediate_size),
            ("ep", "moe.experts", config.moe.experts),
        ]
    elif parallel.ep > 1:
        raise UserError(f"parallel.ep is {parallel.ep}, but the model has no experts; leave it at 1")
    for kind, key, size in sizes:
        if size % (ranks := getattr(parallel, kind)):
            raise UserError(f"parallel.{kind} is {ranks}, which does not divide model.{key} ({size}); use a divisor")
    if parallel.ep > 1 and parallel.zero == 3:
        raise UserError("DeepSpeed cannot combine parallel.ep with ZeRO-3; use parallel.zero=2, or parallel.ep=1")


def _same_indexers(before: ModelConfig | None, after: ModelConfig) -> bool:
    stored = parameter_shapes(before) if before else {}
    return all(name in stored for name in parameter_shapes(after) if parameter_group(name) == "indexer")


def _check_growth(before: ModelConfig, after: ModelConfig, key: str) -> None:
    """A stage may add or drop summary, pooling and indexer weights, but not reshape any."""
    old, new = parameter_shapes(before), parameter_shapes(after)
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name) and (parameter_group(name) == "backbone" or (name in old and name in new)):
            was, becomes = (list(shapes[name]) if name in shapes else "absent" for shapes in (old, new))
            raise UserError(
                f"{key}: the `model` settings turn {name} from {was} into {becomes}; "
                "keep the sizes of the weights that this stage starts from"
            )


def _check_new_indexers(before: ModelConfig | None, after: ModelConfig, key: str) -> None:
    for index, layer in enumerate(after.layer_specs):
        own, is_new = layer.indexer, before is None or before.layer_specs[index].kind != layer.kind
        if own is None or own.start == "random" or not is_new:
            continue
        problem = f"{key}: model.{layer.kind}.start is backbone, which needs"
        if before is None:
            raise UserError(f"{problem} a trained one; set `init`, or add the indexers in a later stage")
        if layer.kind == "sksa" and after.sksa.v_source != "independent":
            raise UserError(f"{problem} v_source: independent")
        if not copied_width(after, own):
            raise UserError(
                f"{problem} head_dim - rope_dim of at least {2 * after.num_key_value_heads} and a query_rank of "
                f"at least {2 * after.num_attention_heads}; raise them, or use start: random"
            )


def _check_stage(spec: Stage, config: ModelConfig, seq_len: int, key: str) -> None:
    losses = spec.losses
    indexed = (bool(config.indexers), "an sksa or dsa layer")
    summarised = (config.has_summaries, "a layer with summaries")
    needs: dict[str, tuple[Any, bool, str]] = {
        "losses.kl": (losses.kl, *indexed),
        "attention": (spec.attention == "sparse", *indexed),
        "losses.distill_logits": (losses.distill_logits, config.kinds != {"dense"}, "a layer that is not dense"),
        "losses.distill_attention": (losses.distill_attention, config.kinds != {"dense"}, "a layer that is not dense"),
        "losses.compress": (losses.compress, "cksa" in config.kinds, "a cksa layer"),
        "losses.balance": (losses.balance, bool(config.expert_layers), "a layer with experts"),
        "anneal_steps": (spec.anneal_steps, *summarised),
    }
    for option, (asked, possible, what) in needs.items():
        if asked and not possible:
            where = "moe" if option == "losses.balance" else "layers"
            raise UserError(f"{key}.{option} needs {what}; add one to model.{where}, or remove the setting")
    if not any(losses.model_dump().values()):
        raise UserError(f"{key}.losses are all 0; give one a weight")
    if spec.warmup + spec.decay > spec.steps:
        raise UserError(
            f"{key}: warmup + decay is {spec.warmup + spec.decay}, more than its {spec.steps} steps; lower them"
        )
    if spec.anneal_steps and not config.summary.mix_coeff:
        raise UserError(f"{key}.anneal_steps has nothing to anneal; set model.summary.mix_coeff, or remove it")
    if (spec.anneal_steps or 0) > spec.steps:
        raise UserError(f"{key}.anneal_steps is {spec.anneal_steps}, more than its {spec.steps} steps; lower it")
    for indexer in config.indexers.values():
        if losses.kl and seq_len <= (first := indexer.first_position_with(2)):
            raise UserError(
                f"{key}: at seq_len {seq_len} no query has two blocks outside its local window, so the indexers "
                f"would learn nothing; use more than {first}, or a smaller local_window"
            )


def _trained_groups(spec: Stage, config: ModelConfig, key: str) -> frozenset[str]:
    present = {parameter_group(name) for name in parameter_shapes(config)}
    reaches_backbone = any(spec.losses.model_dump(exclude={"kl"}).values())
    reached = {group for group in present if (spec.losses.kl if group == "indexer" else reaches_backbone)}
    trained = reached if spec.train == "all" else set(spec.train)
    if absent := trained - present:
        raise UserError(f"{key}.train lists {min(absent)}, but the model has only: {', '.join(sorted(present))}")
    if idle := trained - reached:
        loss = "kl" if min(idle) == "indexer" else "lm"
        raise UserError(f"{key}.train lists {min(idle)}, which no loss reaches; add losses.{loss}, or remove it")
    if spec.losses.kl and "indexer" not in trained:
        raise UserError(f"{key}.losses.kl trains only the indexer; add that to `train`, or remove the loss")
    if reaches_backbone and not trained - {"indexer"}:
        raise UserError(f"{key}.losses: only `kl` reaches the indexer; remove the others, or add to `train`")
    return frozenset(trained)
