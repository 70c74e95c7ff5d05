"""A page allocator that is as unkind as a server may be, to drive the views without one."""

import itertools
import random

import numpy as np
import torch

from sksa_train.model.context import ForwardContext
from sksa_train.ops.step.pages import Pages
from sksa_train.serve.pages.layout import block_tokens, paged_streams
from sksa_train.serve.pages.mixed import MixedView
from sksa_train.serve.pages.step import StepView


class Paging:
    """Pages are shuffled and lie apart. Those that are free, or were never written, hold NaN, and so does page 0."""

    def __init__(self, model, n_sequences, most_tokens, least_block=8, backend="torch"):
        self.model, self.most_tokens, self.backend, self.constants = model, most_tokens, backend, {}
        self.streams, weight = list(paged_streams(model.config)), model.lm_head.weight
        self.device, self.block = weight.device, block_tokens(self.streams, least_block)
        n_pages = n_sequences * -(-most_tokens // self.block)
        self.pools, self.tables = {}, {}
        for index, stream in enumerate(self.streams):
            shape = (1 + n_pages, self.block // stream.stream.unit, stream.width)
            self.pools[stream] = weight.new_full((shape[0], shape[1] * shape[2] + 16), torch.nan)[:, 16:].view(shape)
            order = random.Random(index).sample(range(1, 1 + n_pages), n_pages)
            self.tables[stream] = torch.tensor(order, dtype=torch.int32).view(n_sequences, -1).to(self.device)
        self.lengths = np.zeros(n_sequences, dtype=np.int64)

    def pages_of(self, tables):
        by_array = {
            key: [[Pages(x, tables[stream]) for x in stream.tensors(self.pools[stream])] for stream in streams]
            for key, streams in itertools.groupby(self.streams, lambda x: (x.layer, x.array))
        }
        return lambda *key: by_array[key]

    def step_view(self, lengths, tables):
        most, chunk = self.most_tokens, self.model.config.chunk_size
        return StepView(lengths, most, most, chunk, self.pages_of(tables), self.constants)

    @torch.no_grad()
    def run(self, tokens, view):
        decoder = self.model.model
        context = ForwardContext(view, self.backend, decoder.config.sparse)
        return self.model.lm_head(decoder(tokens, context, decoder.new_states())[0])

    def advance(self, pieces, padding=0, most_keys=None):
        """From the next tokens of some sequences, by their numbers, to their logits. A step gets `padding` rows."""
        rows, counts = list(pieces), np.array([len(x) for x in pieces.values()])
        start, tokens = self.lengths[rows], torch.cat(list(pieces.values())).to(self.device)
        self._free_windows()
        self.lengths[rows] += counts
        tables = {stream: table[rows] for stream, table in self.tables.items()}
        if counts.max() == 1:
            tokens, lengths = (torch.nn.functional.pad(x, (0, padding)) for x in (tokens, torch.tensor(start + 1)))
            tables = {stream: torch.nn.functional.pad(x, (0, 0, 0, padding)) for stream, x in tables.items()}
            view = self.step_view(lengths.int().to(self.device), tables)
        else:
            sizes = (self.most_tokens, self.model.config, self.device)
            view = MixedView(start, start + counts, *sizes, self.pages_of(tables), most_keys or self.most_tokens)
        return dict(zip(rows, self.run(tokens, view)[: counts.sum()].split(counts.tolist()), strict=True))

    def _free_windows(self):
        """As vLLM does: a page before the next token's window becomes page 0."""
        for stream, table in self.tables.items():
            self.pools[stream][0] = torch.nan
            for row, length in enumerate(self.lengths if stream.window else ()):
                table[row, : max(0, length - stream.window + 1) // self.block] = 0
