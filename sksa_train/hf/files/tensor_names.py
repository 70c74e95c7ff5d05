"""How a file names and cuts the experts' weights. All other tensors are stored as the model has them."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from sksa_train.checkpoint.pieces import Piece
from sksa_train.families.keys.sparse import PUBLISHED_EXPERTS

EMBEDDING, HEAD, SUMMARY_EMBEDDING = "model.embed_tokens.weight", "lm_head.weight", "model.summary_embedding"
Shapes = dict[str, tuple[int, ...]]
_IN_MOE_BLOCK = re.compile(r"(.*)\.mlp\.(?:gate\.weight|experts\.(gate_up_proj|down_proj)(_scale)?)")


class Naming(NamedTuple):
    block: str = "mlp"
    per_expert: tuple[str, str, str] | None = None  # gate, up and down, where each expert has tensors of its own
    joined: bool = False  # otherwise: whether `gate_up_proj` is [E, 2 I, H], not the model's [E, 2, I, H]


# As published, then as transformers 5 can save them.
_NAMINGS = {family: (Naming(*names), Naming(joined=True)) for family, names in PUBLISHED_EXPERTS.items()}


def namings(model_type: str) -> tuple[Naming, ...]:
    """Those that are read. An export has the first."""
    return _NAMINGS.get(model_type, (Naming(),))


def stored_pieces(piece: Piece, naming: Naming) -> Iterator[Piece]:
    """A box of a parameter as boxes of stored tensors, which share its memory. Scales are cut like their weights."""
    found = _IN_MOE_BLOCK.fullmatch(piece.name)
    if not found:
        yield piece
        return
    layer, projection, scale = found.groups("")
    name = piece.name.replace(".mlp.", f".{naming.block}.")
    _, shape, offset, data = piece
    if projection and naming.per_expert:
        for expert, rows in enumerate(data, offset[0]):
            for role, matrix in enumerate(rows, offset[1]) if projection == "gate_up_proj" else [(2, rows)]:
                name = f"{layer}.{naming.block}.experts.{expert}.{naming.per_expert[role]}.weight{scale}"
                yield Piece(name, shape[-2:], offset[-2:], matrix)
    elif projection == "gate_up_proj" and naming.joined:
        experts, _, width, columns = shape
        for role, half in enumerate(data.unbind(1), offset[1]):
            yield Piece(name, (experts, 2 * width, columns), (offset[0], role * width + offset[2], offset[3]), half)
    else:
        yield piece._replace(name=name)


def named_shapes(shapes: Mapping[str, tuple[int, ...]], naming: Naming) -> Shapes:
    """The stored tensors that hold parameters of these shapes."""
    wholes = (Piece.whole(name, torch.empty(shape, device="meta")) for name, shape in shapes.items())
    return {piece.name: piece.shape for whole in wholes for piece in stored_pieces(whole, naming)}
