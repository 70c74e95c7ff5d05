"""The gated feed-forward block."""

from torch import Tensor, nn

from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext, LayerState, Losses
from sksa_train.model.layers.arithmetic import Operand
from sksa_train.model.layers.factory import Factory
from sksa_train.model.roles import amend


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, factory: Factory, width: int = 0) -> None:
        super().__init__()
        self.tp, self.arithmetic = factory.tp, factory.arithmetic
        self.gated = self.arithmetic.swiglu if config.hidden_act == "silu" else self.arithmetic.geglu
        hidden, width, bias = config.hidden_size, width or config.intermediate_size, config.mlp_bias
        self.gate_proj, self.up_proj = (amend(factory.column(hidden, width, bias), reads_input=True) for _ in range(2))
        self.down_proj = factory.row(width, hidden, bias)

    def forward(self, x: Operand, context: ForwardContext, state: LayerState, losses: Losses) -> Tensor:
        x = self.tp.enter(x)
        return self.down_proj(self.gated(self.gate_proj(x), self.up_proj(x), context.backend))
