"""Loading a model for inference."""

from pathlib import Path

import torch

from sksa_train.checkpoint.pieces import Piece
from sksa_train.hf.sources import Source, empty_model, open_source
from sksa_train.model.config import ModelConfig
from sksa_train.model.decoder import CausalLM
from sksa_train.model.roles import named_tensors


def load_model(source: str | Path, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> CausalLM:
    """An export, a run, a checkpoint, a KSA-format folder or a hub name, in eval mode. int8 weights stay int8."""
    return build_model(open_source(source), dtype, device)


def build_model(
    source: Source, dtype: torch.dtype, device: torch.device | str = "cpu", config: ModelConfig | None = None
) -> CausalLM:
    """`config` may change what needs no other weights, such as a budget."""
    model = empty_model(config or source.config, source.int8, dtype, device)
    source.fill(Piece.whole(*item) for item in named_tensors(model))
    return model.eval()
