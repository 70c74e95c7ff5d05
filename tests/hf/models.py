"""Small models with random weights, and sources that hold them."""

from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

import torch

from sksa_train.families.frequencies import scaled_frequencies
from sksa_train.families.recurrence import gated_delta_rule
from sksa_train.model.config import ModelConfig
from sksa_train.model.decoder import CausalLM
from sksa_train.model.layers.factory import Factory
from sksa_train.model.roles import named_tensors

CONFORMANCE = sorted(path.parent for path in Path(__file__).parent.glob("conformance/*/config.json"))
INDEXER = {"heads": 8, "head_dim": 8, "query_rank": 8, "rope_dim": 4}
EVERY_KIND = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 5,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "layers": ["cksa", "sksa", "ksa", "dsa", "full"],
    "rope": {"theta": 100.0},
    "summary": {"window_chunks": 1, "group_size": 3},
    "sksa": INDEXER | {"budget": 16, "local_window": 8},
    "dsa": INDEXER | {"budget": 12},
}


RECURRENT = {"layers": "dsa", "num_hidden_layers": 4, "recurrent_layers": [1, 0, 1, 0], "indexer_layers": [1, 1, 0, 0]}
RECURRENT |= {"attention_gate": True, "deltanet": {"key_heads": 2, "value_heads": 4, "key_dim": 64, "value_dim": 24}}


def config_with(**changes):
    merged = {key: EVERY_KIND.get(key, {}) | value for key, value in changes.items() if isinstance(value, dict)}
    return ModelConfig.from_dict(EVERY_KIND | changes | merged)


def random_model(**changes):
    model = CausalLM(config_with(**changes), Factory(scaled_frequencies, gated_delta_rule))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in named_tensors(model):
        parameter.data.normal_(name.endswith("norm.weight"), 0.2, generator=generator)
        parameter.data -= 3 * name.endswith("A_log")  # Otherwise a state would forget all within a few tokens.
    return model.eval().requires_grad_(False)


def random_ids(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(1))


@dataclass
class ModelSource:
    model: CausalLM
    dtype: torch.dtype = torch.float32
    tokenizer: str | None = None
    int8: bool = False
    carried_tensors: dict = field(default_factory=dict)

    @property
    def config(self):
        return self.model.config

    def fill(self, pieces):
        for piece in pieces:
            piece.data.copy_(attrgetter(piece.name)(self.model)[piece.slices])
