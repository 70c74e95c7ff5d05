"""Gated DeltaNet, which a recurrent layer has in place of attention.

Queries, keys and values pass through a short causal convolution. Each head then keeps a matrix S, which every token
decays and corrects:  S <- exp(g) S,  S <- S + beta k (v - S^T k)^T,  and the output is S^T q. The factory brings that
recurrence from outside. Both it and the convolution start afresh with each document.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sksa_train.model.config import ModelConfig
from sksa_train.model.context import ForwardContext, LayerState, Losses
from sksa_train.model.layers.arithmetic import Operand
from sksa_train.model.layers.factory import Factory
from sksa_train.model.layers.norms import HeadNorm
from sksa_train.model.roles import BIAS, KeepsDtypes, Role, amend, declare
from sksa_train.model.sequence.view import View
from sksa_train.ops.rows import swiglu


class GatedDeltaNet(KeepsDtypes):
    """Ranks split the key heads. Each comes with its group of value heads, and all tensors here are laid out so."""

    A_log: Tensor

    def __init__(self, config: ModelConfig, index: int, factory: Factory) -> None:
        super().__init__()
        assert config.deltanet
        self.index, self.sizes, hidden = index, (sizes := config.deltanet), config.hidden_size
        self.tp, self.arithmetic, self.delta_rule = factory.tp, factory.arithmetic, factory.delta_rule
        self.heads, self.group = sizes.key_heads // factory.tp.size, sizes.value_heads // sizes.key_heads
        keys, values = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim

        def projection(width: int, quantized: bool = True) -> nn.Module:
            return amend(factory.column(hidden, width, quantized=quantized), reads_input=True)

        self.in_proj_q, self.in_proj_k, self.in_proj_v, self.in_proj_z = map(projection, (keys, keys, values, values))
        self.in_proj_b, self.in_proj_a = (projection(sizes.value_heads, quantized=False) for _ in range(2))
        self.conv_q, self.conv_k, self.conv_v = (factory.matrix(n, 1, sizes.conv_size) for n in (keys, keys, values))
        # bf16 would move a head's rate of decay by over 1%. So it stays in fp32, and `dt_bias` learns in its place.
        self.register_buffer("A_log", torch.empty(self.heads * self.group, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(self.heads * self.group))
        declare(self, A_log=Role("state", "log_rates", split_dim=0), dt_bias=replace(BIAS, split_dim=0))
        self.norm = HeadNorm(sizes.value_dim, config.rms_norm_eps, factory.tp)
        self.out_proj = factory.row(values, hidden)

    def forward(self, x: Operand, context: ForwardContext, state: LayerState) -> tuple[Tensor, Losses]:
        """[rows, E] -> the same shape. It has the arguments of `Attention`, and takes no loss."""
        view, x = context.view, self.tp.enter(x)
        parts = [projection(x) for projection in (self.in_proj_q, self.in_proj_k, self.in_proj_v)]
        parts += [projection(self.arithmetic.unrounded(x)) for projection in (self.in_proj_b, self.in_proj_a)]
        by_head = torch.cat([part.unflatten(1, (self.heads, part.shape[1] // self.heads)) for part in parts], 2)
        out = view.to_own_rows(self._recur(view.to_whole_documents(by_head), context), self.heads)
        out = self.norm(out.reshape(len(out), self.heads * self.group, self.sizes.value_dim)).flatten(1)
        return self.out_proj(self.arithmetic.operand(swiglu(self.in_proj_z(x), out), context.backend)), Losses()

    def _recur(self, inputs: Tensor, context: ForwardContext) -> Tensor:
        """[rows of whole documents, some key heads, q k v b a] -> [the same rows and heads, the group's values]"""
        view, sizes, group = context.view, self.sizes, self.group
        mine, widths = view.own_heads(self.heads), [sizes.key_dim, sizes.key_dim, group * sizes.value_dim]
        convolutions = (self.conv_q, self.conv_k, self.conv_v)
        taps = torch.cat([x.weight.view(self.heads, -1, sizes.conv_size) for x in convolutions], 1)[mine]
        rate, shift = (x.view(self.heads, group)[mine].float() for x in (self.A_log, self.dt_bias))
        raw, b, a = inputs.split([sum(widths), group, group], 2)
        decay = -rate.exp() * F.softplus(a.float() + shift)
        history, earlier = view.kept_state(self.index)
        if not raw.numel():
            # A rank with no head or no row computes nothing, but all that others use must have a gradient here too.
            if history is None or earlier is None:
                history = raw.new_zeros(len(view.run_lengths), *taps.shape[:2], sizes.conv_size - 1)
                earlier = decay.new_zeros(len(history), len(taps) * group, sizes.key_dim, sizes.value_dim)
            view.keep_state(self.index, (history, earlier), (self.heads, self.heads * group))
            return raw[..., : widths[2]] + (taps.sum() + decay.sum()).to(raw.dtype)
        mixed, history = _convolve(raw, taps, history, view)
        query, key, value = F.silu(mixed).split(widths, 2)
        value, decay, beta = value.reshape(len(raw), -1, sizes.value_dim), decay.flatten(1), b.sigmoid().flatten(1)
        if self.delta_rule is None:
            raise ValueError("a recurrent layer needs a model whose factory was given a `delta_rule`")
        backend = "torch" if context.deterministic else context.backend  # The library's kernels tune themselves.
        out, latest = self.delta_rule(query, key, value, decay, beta, view.run_lengths, earlier, backend)
        view.keep_state(self.index, (history, latest), (self.heads, self.heads * group))
        return out.reshape(*raw.shape[:2], widths[2])


def _convolve(x: Tensor, taps: Tensor, history: Tensor | None, view: View) -> tuple[Tensor, Tensor]:
    """Each channel of x [rows, heads, width] with its own taps [heads, width, size], within each run of rows.

    `history` [runs, heads, width, size - 1] is what came before each run, or else zeros did. The new one is returned.
    """
    lengths, reach = view.run_lengths, taps.shape[2] - 1

    def make() -> list[Tensor]:
        """In an array that has each run behind its history: the rows, the old history and the new."""
        ends = np.cumsum(lengths + reach)
        rows = np.arange(lengths.sum()) + np.repeat(np.arange(1, len(lengths) + 1) * reach, lengths)
        before = ((first[:, None] + np.arange(-reach, 0)).ravel() for first in (ends - lengths, ends))
        return [view.tensor(index, torch.int64) for index in (rows, *before)]

    rows, old, new = view.cached(("convolution", reach), make)
    flat = x.new_zeros(len(rows) + len(old), *x.shape[1:]).index_copy_(0, rows, x)
    if history is not None:
        flat.index_copy_(0, old, history.movedim(3, 1).flatten(0, 1))
    # As an image one pixel wide with its channels last, the rows need no transposing.
    image, n_channels = flat.flatten(1)[None, :, None].permute(0, 3, 1, 2), taps.shape[:2].numel()
    out = F.conv2d(image, taps.reshape(n_channels, 1, -1, 1), groups=n_channels)[0, :, :, 0].T
    out = out if len(lengths) == 1 else out.index_select(0, rows - reach)
    return out.reshape(x.shape), flat.index_select(0, new).unflatten(0, (len(lengths), reach)).movedim(1, 3)
