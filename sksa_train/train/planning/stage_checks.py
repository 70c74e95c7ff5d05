"""What a stage's settings must satisfy. Each refusal names the key, the cause and the fix."""

from sksa_train.errors import UserError
from sksa_train.families.registry import STOCK_FAMILIES
from sksa_train.model.config import ModelConfig
from sksa_train.model.tensors import tensor_specs
from sksa_train.recipe.schema import Parallel, Stage
from sksa_train.train.losses.registry import INDEXER_KL, weighted_losses
from sksa_train.train.startup.new_weights import obstacle_to_copying


def check_family(config: ModelConfig) -> None:
    if config.family not in (None, *(known := [family.model_type for family in STOCK_FAMILIES])):
        raise UserError(f"model.family is {config.family!r}; leave it out, or use one of {', '.join(known)}")


def check_split(config: ModelConfig, parallel: Parallel) -> None:
    sizes = [("tp", "num_key_value_heads", config.num_key_value_heads)]
    if config.deltanet and "recurrent" in config.kinds:
        sizes.append(("tp", "deltanet.key_heads", config.deltanet.key_heads))
    if len(config.expert_layers) < config.num_hidden_layers:
        sizes.append(("tp", "intermediate_size", config.intermediate_size))
    if config.expert_layers:
        sizes += [
            ("tp", "moe.intermediate_size", config.moe.intermediate_size),
            ("tp", "moe.shared_intermediate_size", config.moe.shared_intermediate_size),
            ("ep", "moe.experts", config.moe.experts),
        ]
    elif parallel.ep > 1:
        raise UserError(f"parallel.ep is {parallel.ep}, but the model has no experts; leave it at 1")
    for kind, key, size in sizes:
        if size % (ranks := getattr(parallel, kind)):
            raise UserError(f"parallel.{kind} is {ranks}, which does not divide model.{key} ({size}); use a divisor")
    if parallel.ep > 1 and parallel.zero == 3:
        raise UserError("DeepSpeed cannot combine parallel.ep with ZeRO-3; use parallel.zero=2, or parallel.ep=1")


def check_growth(before: ModelConfig, after: ModelConfig, key: str) -> None:
    """A stage may add or drop summary, pooling and indexer weights, but not reshape any."""
    specs = tensor_specs(before), tensor_specs(after)
    old, new = ({name: spec.shape for name, spec in by_name.items()} for by_name in specs)
    for name, spec in sorted((specs[0] | specs[1]).items()):
        if old.get(name) != new.get(name) and (spec.role.group == "backbone" or (name in old and name in new)):
            was, becomes = (list(shapes[name]) if name in shapes else "absent" for shapes in (old, new))
            raise UserError(
                f"{key}: the `model` settings turn {name} from {was} into {becomes}; "
                "keep the sizes of the weights that this stage starts from"
            )


def check_new_indexers(before: ModelConfig | None, after: ModelConfig, key: str) -> None:
    for index, layer in enumerate(after.layer_specs):
        earlier = before and before.layer_specs[index]
        indexer, is_new = layer.indexer, not earlier or earlier.kind != layer.kind or earlier.reuses_routes
        if indexer is None or indexer.start == "random" or not is_new:
            continue
        problem = f"{key}: model.{layer.kind}.start is backbone, which needs"
        if before is None:
            raise UserError(f"{problem} a trained one; set `init`, or add the indexers in a later stage")
        if lacking := obstacle_to_copying(after, indexer):
            raise UserError(f"{problem} {lacking}; set that, or use start: random")


def check_stage(spec: Stage, config: ModelConfig, seq_len: int, key: str) -> None:
    lacking = {f"losses.{loss.name}": loss.lacks(config) for loss in weighted_losses(spec.losses)}
    if spec.attention == "sparse":
        lacking["attention"] = INDEXER_KL.lacks(config)
    if spec.anneal_steps and not config.has_summaries:
        lacking["anneal_steps"] = "a layer with summaries; add one to model.layers"
    for option, what in lacking.items():
        if what:
            raise UserError(f"{key}.{option} needs {what}, or remove the setting")
    if not weighted_losses(spec.losses):
        raise UserError(f"{key}.losses are all 0; give one a weight")
    if spec.warmup + spec.decay > spec.steps:
        raise UserError(
            f"{key}: warmup + decay is {spec.warmup + spec.decay}, more than its {spec.steps} steps; lower them"
        )
    if spec.anneal_steps and not config.summary.mix_coeff:
        raise UserError(f"{key}.anneal_steps has nothing to anneal; set model.summary.mix_coeff, or remove it")
    if (spec.anneal_steps or 0) > spec.steps:
        raise UserError(f"{key}.anneal_steps is {spec.anneal_steps}, more than its {spec.steps} steps; lower it")
    if seq_len % config.chunk_size:
        raise UserError(f"seq_len is {seq_len}; use a multiple of model.summary.chunk_size ({config.chunk_size})")


def trained_groups(spec: Stage, config: ModelConfig, key: str) -> frozenset[str]:
    present = {tensor.role.group for tensor in tensor_specs(config).values()}
    reaches_backbone = any(not loss.trains_indexers for loss in weighted_losses(spec.losses))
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
    moe = config.moe
    if "backbone" in trained and config.expert_layers and moe.renormalize and moe.top_k == 1 < moe.experts:
        raise UserError(
            f"{key}: with model.moe.top_k 1 a renormalised weight is always 1, so the routers would get no gradient; "
            "set model.moe.renormalize=false"
        )
    return frozenset(trained)
