"""Draws images/layer_kinds.png from the model's own visibility: `python docs/make_layer_kinds.py`."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sksa_train.model.attention.patterns.routed import candidates_for
from sksa_train.model.attention.patterns.summarised import Summarised
from sksa_train.model.config import DsaConfig, IndexerConfig, SksaConfig
from sksa_train.model.sequence.view import View
from sksa_train.ops.select.function import select_routes
from sksa_train.ops.visibility import Indexer

LENGTH, CHUNK = 96, 4
COLOURS = {"text": "#3b6ea5", "through a summary": "#8fc1a9", "through a meta entry": "#e5d49a", "selected": "#d1603d"}


def windowed(window: int, group: int) -> np.ndarray:
    token, picture = np.arange(LENGTH), np.zeros((LENGTH, LENGTH))
    for part, (lo, hi) in enumerate(Summarised(CHUNK, window, group).bounds(token[:, None])):
        item = token // (1, CHUNK, CHUNK * group)[part]
        picture[(lo <= item) & (item < hi)] = part + 1
    return picture


def indexed(own: IndexerConfig) -> np.ndarray:
    token, candidates = np.arange(LENGTH), candidates_for(View([LENGTH], CHUNK, torch.device("cpu")), own)
    query = torch.randn(LENGTH, 4, 8).cumsum(0)
    indexer = Indexer(query, torch.randn(LENGTH // own.block_size, 8), torch.ones(LENGTH, 4))
    routes = select_routes(indexer, candidates, own.top_k, own.sink_blocks).numpy()
    local = np.tril(token >= candidates.counts.numpy()[:, None] * own.block_size)
    return local + 4 * (routes[..., None] == token // own.block_size).any(1)


if __name__ == "__main__":
    torch.manual_seed(0)
    pictures = {
        "dense, Full": windowed(LENGTH, 1),
        "KSA": windowed(3, 1),
        "C-KSA": windowed(3, 4),
        "S-KSA": indexed(SksaConfig(budget=16, local_window=8, sink_tokens=4)),
        "DSA": indexed(DsaConfig(budget=16)),
    }
    figure = Figure((10, 2.7), layout="constrained")
    for axes, (title, picture) in zip(figure.subplots(1, len(pictures)), pictures.items(), strict=True):
        axes.imshow(picture, ListedColormap(["white", *COLOURS.values()]), vmin=0, vmax=4, interpolation="nearest")
        axes.set(title=title, xticks=[], yticks=[], xlabel="earlier token")
    figure.axes[0].set_ylabel("query")
    handles = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(Path(__file__).with_name("images") / "layer_kinds.png", dpi=100)
