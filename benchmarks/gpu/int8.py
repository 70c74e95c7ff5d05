"""W8A8 models against the same models in bf16. The first layer is checked on the inputs that are timed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.gpu.checks import worst_error
from benchmarks.gpu.table import Result, Rows, compared, warm_times
from benchmarks.gpu.workload import Scale
from benchmarks.models import QWEN3_4B, in_int8
from sksa_train.model.cache import Cache
from sksa_train.model.config import ModelConfig, MoeConfig
from sksa_train.model.context import ForwardContext, LayerState
from sksa_train.model.decoder import CausalLM
from sksa_train.model.layers.int8 import Int8Experts, Int8Linear
from sksa_train.model.layers.norms import ResidualNorm
from sksa_train.model.sequence.view import View
from tests.ops import reference

_COMMON = {"vocab_size": 256, "max_position_embeddings": 4096, "layers": "dense", "num_hidden_layers": 1}
_QWEN3_4B = replace(QWEN3_4B, tie_word_embeddings=False, **_COMMON)
_QWEN3_30B_A3B = replace(
    _QWEN3_4B, hidden_size=2048, num_key_value_heads=4, moe=MoeConfig(experts=128, top_k=8, intermediate_size=768)
)
_HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
_TINY = ModelConfig(**_COMMON | _HEADS, hidden_size=16, intermediate_size=24)
_TINY_EXPERTS = replace(_TINY, moe=MoeConfig(experts=2, top_k=2, intermediate_size=8))
_SAMPLE = 4


class Pair:
    """A model with random weights, its int8 form, and a batch of prompts."""

    def __init__(self, scale: Scale, experts: bool, layers: int = 4) -> None:
        self.scale, tiny = scale, scale.device.type == "cpu"
        config = ((_TINY, _TINY_EXPERTS) if tiny else (_QWEN3_4B, _QWEN3_30B_A3B))[experts]
        torch.manual_seed(0)
        with scale.device:
            self.float = CausalLM(replace(config, num_hidden_layers=1 if tiny else layers), dtype=scale.dtype)
            self.prompts = torch.randint(config.vocab_size, (1, 40) if tiny else (8, 2048))
            self.hidden = torch.randn(self.prompts.numel(), config.hidden_size, dtype=scale.dtype)
        for name, parameter in self.float.requires_grad_(False).named_parameters():
            parameter.normal_(float(name.endswith("norm.weight")), parameter.shape[-1] ** -0.5)
        self.int8 = in_int8(self.float)

    @torch.no_grad()
    def prefill(self, model: CausalLM) -> Cache:
        model(self.prompts, backend="triton", cache=(cache := Cache()), logits_to_keep=1)
        return cache

    @torch.no_grad()
    def decode(self, model: CausalLM, cache: Cache) -> None:
        model(self.prompts[:, :1], backend="triton", cache=cache)

    @torch.no_grad()
    def feed_forward(self, model: CausalLM) -> None:
        layer, run = model.model.layers[0], ForwardContext(View([len(self.hidden)], 1, self.scale.device), "triton")
        layer.mlp(layer.post_attention_layernorm(self.hidden, self.hidden, "triton")[1], run, LayerState(), {})

    def check(self, run: Callable[[], object]) -> float:
        pairs: dict[str, tuple[Tensor, Tensor]] = {}

        def compare(name: str, module: nn.Module, inputs: tuple, output: Tensor) -> None:
            pairs[name] = _with_reference(module, inputs, output)

        modules = self.int8.model.layers[0].named_modules()
        watched = [(name, x) for name, x in modules if isinstance(x, Int8Linear | Int8Experts | ResidualNorm)]
        hooks = [module.register_forward_hook(partial(compare, name)) for name, module in watched]
        try:
            run()
        finally:
            for hook in hooks:
                hook.remove()
        return worst_error(self.scale, pairs)


def _with_reference(module: nn.Module, inputs: tuple, output: Tensor) -> tuple[Tensor, Tensor]:
    def sample(x: Tensor) -> Tensor:
        return x[torch.linspace(0, len(x) - 1, _SAMPLE).long()].cpu()

    if isinstance(module, ResidualNorm):
        x = sum(sample(y).double() for y in inputs[:2] if y is not None)
        expected = x * (x.square().mean(1, keepdim=True) + module.eps).rsqrt() * module.weight.cpu()
        (values, scales), normed = map(sample, output[1].rounded), sample(output[1].unrounded)
        return torch.cat([normed, values * scales]), torch.cat([expected, reference.rounded_to_int8(normed)])
    x, dtype = [sample(y) for y in inputs[0].rounded], output.dtype
    if isinstance(module, Int8Linear):
        return sample(output), reference.int8_product(x, (module.weight, module.weight_scale), dtype)
    chosen, weights = sample(inputs[2].experts), sample(inputs[1])
    return sample(output), reference.int8_experts(x, chosen, weights, *module.stacked(), dtype)


def _against_float(scale: Scale, experts: bool, work: str, target: float | None) -> Result:
    pair = Pair(scale, experts)
    runs = {
        name: partial(getattr(pair, work), model, *([pair.prefill(model)] if work == "decode" else []))
        for name, model in (("int8", pair.int8), ("float", pair.float))
    }
    error, times = pair.check(runs["int8"]), warm_times(runs, 3 * scale.repeats - 2)
    return compared(times["int8"], "bf16", times["float"], target) | {"error": error}


def int8_rows(scale: Scale) -> Rows:
    for work, target in (("prefill", 1.4), ("feed_forward", None), ("decode", None)):
        for experts, kind in ((False, "dense"), (True, "experts")):
            yield f"W8A8 {work.replace('_', '-')}: {kind}", partial(_against_float, scale, experts, work, target)
