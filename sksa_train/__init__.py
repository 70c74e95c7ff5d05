"""Train language models with learned sparse attention (S-KSA, DSA)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sksa_train.hf.load import load_model

__all__ = ["load_model"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without PyTorch.
    if name == "load_model":
        return import_module("sksa_train.hf.load").load_model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
