"""The SwiGLU feed-forward block."""

from torch import Tensor, nn

from sksa_train.model.config import ModelConfig
from sksa_train.model.context import Losses, Notes, Pass
from sksa_train.model.layers.factory import Operand, Parts


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, parts: Parts) -> None:
        super().__init__()
        self.parts = parts
        self.gate_proj = parts.column(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.up_proj = parts.column(config.hidden_size, config.intermediate_size, config.mlp_bias)
        self.down_proj = parts.row(config.intermediate_size, config.hidden_size, config.mlp_bias)

    def forward(self, x: Operand, run: Pass, notes: Notes, losses: Losses) -> Tensor:
        x = self.parts.enter(x)
        return self.down_proj(self.parts.swiglu(self.gate_proj(x), self.up_proj(x), run.backend))
