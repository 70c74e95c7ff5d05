"""The keys of sliding windows."""

from sksa_train.errors import UserError
from sksa_train.families.keys.checks import Keys


def refuse_windows(keys: Keys, length: int) -> None:
    """A window that spans the whole length hides nothing, and passes."""
    window = keys.get("sliding_window")
    kinds = set(keys.get("layer_types") or ["sliding_attention" if window else "full_attention"]) - {"full_attention"}
    if kinds == {"sliding_attention"} and window:
        if window < length:
            raise UserError(
                f"sliding_window is {window}, less than the model's length of {length}; that is not supported"
            )
    elif kinds:
        raise UserError(f"layer_types holds {min(kinds)!r}, which is not supported")
