"""The SwiGLU feed-forward block."""

import torch.nn.functional as F
from torch import Tensor, nn

from sksa_train.model.config import ModelConfig
from sksa_train.model.parts import Parts
from sksa_train.model.passes import Losses, Notes, Pass
from sksa_train.ops.fusion import fused


@fused
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, parts: Parts) -> None:
        super().__init__()
        self.parts = parts
        self.gate_proj = parts.column(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.up_proj = parts.column(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.down_proj = parts.row(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(self, x: Tensor, run: Pass, notes: Notes, losses: Losses) -> Tensor:
        x = self.parts.enter(x)
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))
