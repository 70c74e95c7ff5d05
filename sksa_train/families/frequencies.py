"""The frequencies of a scaled RoPE, from transformers' own functions. A model's factory hands this to its layers."""

from dataclasses import asdict
from functools import cache
from typing import Any

import torch
from torch import Tensor

from sksa_train.model.sections import MAX_POSITIONS, RopeConfig


@cache
def scaled_frequencies(rope: RopeConfig, width: int, is_long: bool) -> tuple[Tensor, float]:
    """Radians per position for each of the width / 2 pairs, and the factor for queries and keys.

    `is_long` chooses between LongRoPE's two sets of factors.
    """
    from transformers import PreTrainedConfig  # It takes a second or two, which unscaled RoPE need not spend.
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters: dict[str, Any] = asdict(rope)
    parameters |= {"rope_type": rope.type, "rope_theta": rope.theta, "partial_rotary_factor": 1.0}
    if rope.type == "longrope":
        # An indexer rotates another width than the heads. Each of its pairs takes the factor of the pair that is
        # nearest in frequency on the faster side.
        for key in ("short_factor", "long_factor"):
            parameters[key] = [parameters[key][2 * pair * len(parameters[key]) // width] for pair in range(width // 2)]
    config = PreTrainedConfig()
    config.update({"head_dim": width, "hidden_size": width, "num_attention_heads": 1, "rope_parameters": parameters})
    config.max_position_embeddings = MAX_POSITIONS  # It is read only in place of values that `parameters` states.
    with torch.device("cpu"):
        return ROPE_INIT_FUNCTIONS[rope.type](config, seq_len=MAX_POSITIONS + 1 if is_long else None)
