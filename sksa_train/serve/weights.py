"""Filling the served model from an export's tensors."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from sksa_train.hf.files.tensor_names import EMBEDDING, HEAD, SUMMARY_EMBEDDING
from sksa_train.model.config import ModelConfig
from sksa_train.model.layers.tensor_parallel import TensorParallel
from sksa_train.model.roles import declared_roles
from sksa_train.serve.layers import FusedExperts


def _as_in_model(weights: Iterable[tuple[str, Tensor]], config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        if name == EMBEDDING and config.has_summaries:
            yield SUMMARY_EMBEDDING, tensor[config.vocab_size]
        if name != HEAD or not config.tie_word_embeddings:
            yield name, tensor[: config.vocab_size] if name in (EMBEDDING, HEAD) else tensor


def load_weights(
    model: nn.Module, weights: Iterable[tuple[str, Tensor]], config: ModelConfig, tp: TensorParallel
) -> set[str]:
    """Returns the parameters' names. vLLM looks for missing ones only in a model that is not quantised."""
    parameters, modules, roles = dict(model.named_parameters()), dict(model.named_modules()), declared_roles(model)
    filled = set()
    for name, tensor in _as_in_model(weights, config):
        owner, _, own_name = name.rpartition(".")
        if isinstance(module := modules.get(owner), FusedExperts):
            filled |= set(map(id, module.load(own_name, tensor)))
            continue
        if name not in parameters:
            raise ValueError(f"the export has the tensor {name}, which the model of its config.json does not")
        load = getattr(parameters[name], "weight_loader", None)
        if load is None and (split_dim := roles[name].split_dim) is not None:
            tensor = tensor.chunk(tp.size, split_dim)[tp.rank]
        (load or default_weight_loader)(parameters[name], tensor)
        filled.add(id(parameters[name]))
    if missing := [name for name, parameter in parameters.items() if id(parameter) not in filled]:
        raise ValueError(f"the export lacks {len(missing)} of its model's tensors, such as {missing[0]}")
    return set(parameters)
