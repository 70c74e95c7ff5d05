"""The mixture-of-experts block: softmax top-k routing that drops no row."""

from torch import Tensor, nn

from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext, LayerState, Losses
from sksa_train.model.layers.arithmetic import Operand
from sksa_train.model.layers.factory import Factory, Linear
from sksa_train.model.roles import amend
from sksa_train.ops.matmul import linear


class Router(Linear):
    def forward(self, x: Tensor) -> Tensor:
        """[rows, E] -> each row's probabilities [rows, experts], in fp32."""
        return linear(x.float(), self.weight.float()).softmax(1)


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ModelConfig, factory: Factory) -> None:
        super().__init__()
        self.moe, self.tp, self.arithmetic = config.moe, factory.tp, factory.arithmetic
        self.gate = amend(Router(config.hidden_size, self.moe.experts, bias=False), reads_input=True)
        self.experts = factory.experts(self.moe.experts, config.hidden_size, self.moe.intermediate_size)

    def forward(self, x: Operand, context: ForwardContext, state: LayerState, losses: Losses) -> Tensor:
        """Adds the losses that the context asks for to `losses`."""
        probabilities = self.gate(self.arithmetic.unrounded(x))
        if state.experts is None:
            state.experts = self.arithmetic.top_experts(probabilities, self.moe.top_k, context.backend)
        for loss in context.layer_losses:
            if (value := loss.after_routing(probabilities, context, state)) is not None:
                losses[loss.name] = value
        weights = probabilities.gather(1, state.experts)
        if self.moe.renormalize:
            weights = weights / weights.sum(1, keepdim=True)
        return self.tp.sum(self.experts(self.tp.enter(x), self.tp.enter(weights), state))
