"""The keys of sliding windows: `sliding_window` for the size, and in some families `layer_types` for the layers."""

from typing import Any

from sksa_train.errors import UserError
from sksa_train.families.keys.checks import Keys, Values, check_size
from sksa_train.model.config import ModelConfig
from sksa_train.model.per_layer import shortest

FULL, SLIDING = "full_attention", "sliding_attention"


def read_windows(keys: Keys) -> Values:
    window: Any = keys.get("sliding_window")
    kinds = keys.get("layer_types") or [FULL if window is None else SLIDING]
    if others := set(kinds) - {FULL, SLIDING}:
        raise UserError(f"layer_types holds {min(others)!r}, which is not supported")
    if SLIDING in kinds:
        check_size(f"for layers of {SLIDING}, sliding_window", window)
    return {"sliding_window": shortest([window if kind == SLIDING else 0 for kind in kinds])}


def write_window(config: ModelConfig) -> dict[str, Any]:
    """For a family in which all layers have the window, or none has."""
    return {"sliding_window": max(config.per_layer["sliding_window"]) or None}


def write_layer_types(config: ModelConfig) -> dict[str, Any]:
    kinds = [SLIDING if window else FULL for window in config.per_layer["sliding_window"]]
    return write_window(config) | {"layer_types": kinds}


def write_qwen_windows(config: ModelConfig) -> dict[str, Any]:
    """Qwen's files have a switch, and older readers take the first windowed layer from `max_window_layers`."""
    if SLIDING not in (keys := write_layer_types(config))["layer_types"]:
        return {}
    return keys | {"use_sliding_window": True, "max_window_layers": keys["layer_types"].index(SLIDING)}
