"""The pattern of a Gated DeltaNet layer. It reads no keys: a state of fixed size stands for all earlier text."""

from dataclasses import dataclass

import numpy as np

from sksa_train.model.attention.patterns.pattern import KeyPattern
from sksa_train.model.sequence.streams import KeyArray


@dataclass(frozen=True)
class Recurrent(KeyPattern):
    @property
    def key_arrays(self) -> tuple[KeyArray, ...]:
        return ()

    @property
    def in_dense_model(self) -> KeyPattern:
        return self

    def keys_read(self, position: np.ndarray, sparse: bool) -> np.ndarray:
        return np.zeros_like(position)
