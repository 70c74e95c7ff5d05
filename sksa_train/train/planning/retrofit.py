"""The settings that indexers get, where a recipe is silent, when they are added to a model that has trained.

A config's own defaults are the published ones, made for thousands of updates with a large budget. They stay, since
stored models rely on them, and models that start with their indexers use them.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from sksa_train.errors import UserError
from sksa_train.hf.sources import CheckpointSource, Source
from sksa_train.model.config import ModelConfig
from sksa_train.model.sections import DsaConfig
from sksa_train.recipe.loading import merged
from sksa_train.recipe.validation import validated
from sksa_train.train.startup.new_weights import obstacle_to_copying

Tree = dict[str, Any]
_DSA_WINDOW, _DSA_SINKS = 128, 4


def inherited_model(init: Source) -> Tree:
    """What a recipe's `model` changes. Unlike a checkpoint, an export does not say how its KL was taken."""
    tree = asdict(init.config) | {"sparse": True}
    trained = () if isinstance(init, CheckpointSource) else init.config.kinds & {"sksa", "dsa"}
    return merged(tree, {kind: {"kl_on_sinks": False} for kind in trained})


def stock_indexer(config: ModelConfig) -> Tree:
    """For an MLA model with a query latent: with these, and no window or sinks, it has a stock architecture."""
    assert config.mla
    # These are GLM-5's. Only its architecture shares routes, and for V3.2's vLLM ignores the model's chat template.
    return {"rope_dim": config.mla.rope_dim, "rope_interleaved": True, "query_rank": config.mla.query_rank, "heads": 32}


def with_retrofit_defaults(tree: Tree, stated: Mapping[str, Any], before: ModelConfig | None, seq_len: int) -> Tree:
    """`tree` is a stage's model, `stated` what the recipe says of it, and `before` the model that it starts from."""
    if before is None:
        return tree
    try:
        config = validated(ModelConfig, tree)
    except UserError:
        return tree  # the caller's own check names the key
    for kind, indexer in {layer.kind: layer.routed for layer in config.layer_specs}.items():
        if indexer is None or kind in before.kinds:
            continue
        better: Tree = {"kl_on_sinks": False, "start": "random" if obstacle_to_copying(config, indexer) else "backbone"}
        if config.has_query_latent:
            better |= stock_indexer(config)
        elif isinstance(indexer, DsaConfig):
            # A trained model leans on its latest and its first tokens, which a new indexer is slow to find.
            room = min(indexer.budget, seq_len) // 4
            better |= {"local_window": min(_DSA_WINDOW, room), "sink_tokens": min(_DSA_SINKS, room)}
        # A value that differs from the published one was chosen by the run that `init` names.
        usual, chosen = asdict(type(indexer)()), asdict(getattr(before, kind))
        left_open = [key for key in better if key not in stated.get(kind, ()) and chosen[key] == usual[key]]
        tree = merged(tree, {kind: {key: better[key] for key in left_open}})
    return tree
