"""How the kernels hold a key that is too wide for one tile."""

from torch import Tensor

from sksa_train.ops.runtime.settings import padded_dim
from sksa_train.ops.visibility import Value

WIDEST_HEAD = 256  # of keys that several heads have
WIDEST_LATENT, WIDEST_TAIL = 512, 64


def is_latent(key: Tensor, value: Value | None = None) -> bool:
    """Whether attention over these is for the kernels of this package."""
    return isinstance(value, int) or any(x.shape[-1] > WIDEST_HEAD for x in (key, value) if x is not None)


def key_parts(dim: int, shared_value: int = 0) -> dict[str, int]:
    """A main part, which holds a value that lies in the key, and a tail. 576 in one tile would be padded to 1,024."""
    main = padded_dim(max(shared_value, dim - WIDEST_TAIL, 1))
    return {"DIM": dim, "MAIN": main, "TAIL": padded_dim(dim - main) if dim > main else 0}
