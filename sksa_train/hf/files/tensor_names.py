"""From the model's tensors to those that a family's files hold, as its `Naming` says."""

import re
from collections.abc import Iterator, Mapping, Sequence

import torch

from sksa_train.checkpoint.pieces import Piece
from sksa_train.families.naming import Naming

EMBEDDING, HEAD, SUMMARY_EMBEDDING = "model.embed_tokens.weight", "lm_head.weight", "model.summary_embedding"
CARRIED = "carried."  # It starts the name under which a source gives a tensor of its `carried_tensors`.
Shapes = dict[str, tuple[int, ...]]
_IN_LAYER = re.compile(r"(model\.layers\.\d+)\.(\w+)\.(.*)")
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale|_scale_inv)?")


def layer_of(name: str) -> int | None:
    return int(found[1].rpartition(".")[2]) if (found := _IN_LAYER.fullmatch(name)) else None


def float_modules(shapes: Mapping[str, Sequence[int]], scale_suffix: str) -> list[str]:
    """Of the files' projections, those that have no scale. A tied head is one, though it is not stored."""
    matrices = {name for name, shape in shapes.items() if name.endswith(".weight") and len(shape) == 2}
    return [x.removesuffix(".weight") for x in matrices - {EMBEDDING} | {HEAD} if x + scale_suffix not in shapes]


def stored_pieces(piece: Piece, naming: Naming, shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Piece]:
    """A box of a tensor as boxes of stored ones, which share its memory. Scales are cut like their weights.

    `shapes` are those of all the model's tensors.
    """
    piece = _in_fused(piece, naming, shapes)
    if in_layer := _IN_LAYER.fullmatch(name := piece.name):
        layer, module, within = in_layer.groups()
        name = f"{layer}.{naming.renamed.get(module, module)}.{within}"
    stack, projection, scale = found.groups("") if (found := _STACKED.fullmatch(name)) else ("", "", "")
    _, shape, offset, data = piece
    if projection and naming.per_expert:
        for expert, rows in enumerate(data, offset[0]):
            for part, matrix in enumerate(rows, offset[1]) if projection == "gate_up_proj" else [(2, rows)]:
                name = f"{stack}.{expert}.{naming.per_expert[part]}.weight{scale}"
                yield Piece(name, shape[-2:], offset[-2:], matrix)
    elif projection == "gate_up_proj" and naming.joined:
        experts, _, width, columns = shape
        for part, half in enumerate(data.unbind(1), offset[1]):
            yield Piece(name, (experts, 2 * width, columns), (offset[0], part * width + offset[2], offset[3]), half)
    else:
        yield piece._replace(name=name)


def _in_fused(piece: Piece, naming: Naming, shapes: Mapping[str, tuple[int, ...]]) -> Piece:
    path = piece.name.split(".")
    block, module, tensor = ".".join(path[:-2]), "".join(path[-2:-1]), path[-1]
    for fused, members in naming.fused.items():
        if module in members:
            rows = [shapes[f"{block}.{member}.{tensor}"][0] for member in members]
            offset = (piece.offset[0] + sum(rows[: members.index(module)]), *piece.offset[1:])
            return Piece(f"{block}.{fused}.{tensor}", (sum(rows), *piece.shape[1:]), offset, piece.data)
    return piece


def named_shapes(shapes: Mapping[str, tuple[int, ...]], naming: Naming) -> Shapes:
    """The stored tensors that hold parameters of these shapes."""
    wholes = (Piece.whole(name, torch.empty(shape, device="meta")) for name, shape in shapes.items())
    return {piece.name: piece.shape for whole in wholes for piece in stored_pieces(whole, naming, shapes)}
