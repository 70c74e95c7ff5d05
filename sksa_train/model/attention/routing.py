"""An indexer at work in one pass of its layer: choosing routes, being measured, and learning from the attention."""

from functools import partial

import torch
from torch import Tensor

from sksa_train.model.attention.indexer_loss import kl_loss, kl_rows
from sksa_train.model.attention.indexers import INDEXER_OPEN_CHUNK, IndexerInputs, IndexerModule, index_keys
from sksa_train.model.attention.patterns.pattern import AttentionInputs
from sksa_train.model.attention.patterns.routed import candidates_for, has_choice
from sksa_train.model.attention.route_quality import count_ties, route_quality
from sksa_train.model.sequence.streams import ALL_TEXT
from sksa_train.model.sequence.view import ALL_ROWS, NO_ROWS, Subset
from sksa_train.ops.select.function import first_routes, select_routes
from sksa_train.ops.visibility import Indexer, Teacher


class Routing:
    """Making one runs the indexer, on the queries that this pass needs."""

    def __init__(self, module: IndexerModule, inputs: AttentionInputs) -> None:
        context, view = inputs.context, inputs.context.view
        self.module, self.settings, self.inputs, self.detached = module, module.settings, inputs, _detached(inputs)
        self.chooses = context.sparse and has_choice(view, self.settings)
        if context.kl and not context.sparse:
            self.queried = kl_rows(context)
        else:
            self.queried = ALL_ROWS if self.chooses or context.kl or context.diagnose else NO_ROWS
        # It runs even when no query is needed: a cache wants its keys, and ZeRO-3 the same calls on all ranks.
        with torch.set_grad_enabled(context.kl and torch.is_grad_enabled()):
            indexer: Indexer = module(self.detached, inputs.rotary, self.queried)
            (key,) = view.fetch(inputs.block.index, index_keys(self.settings), [indexer.key])
        self.indexer = indexer._replace(key=key)

    def choose(self) -> None:
        """In a sparse pass, put the routes into the layer's state."""
        context, state, settings = self.inputs.context, self.inputs.state, self.settings
        if not context.sparse or state.routes is not None:
            return
        candidates = candidates_for(context.view, settings)
        if self.chooses:
            options = (settings.top_k, settings.sink_blocks, context.backend, context.deterministic)
            state.routes = select_routes(self.indexer, candidates, *options)
        else:
            every_route = partial(first_routes, candidates, settings.top_k)
            state.routes = context.view.cached(("every route", settings), every_route)

    def diagnose(self) -> None:
        """Put the routes' quality and ties into the layer's state."""
        view, state, indexer = self.inputs.context.view, self.inputs.state, self.indexer
        if state.route_quality is not None:
            return
        if self.queried is not ALL_ROWS:
            with torch.no_grad():
                indexer = self.module(self.detached, self.inputs.rotary, ALL_ROWS)._replace(key=indexer.key)
        state.route_quality = route_quality(self._teacher(None, ALL_ROWS), indexer, self.settings, view)
        state.ties = count_ties(indexer, self.settings, view)

    def kl(self, lse: Tensor | None) -> Tensor:
        """`lse` [text rows, H] is that of the layer's attention, if it is known."""
        context, state, indexer = self.inputs.context, self.inputs.state, self.indexer
        if self.queried is not (taught := kl_rows(context)):
            indexer = Indexer(indexer.query[taught.on_device], indexer.key, indexer.weight[taught.on_device])
        teacher = self._teacher(lse, taught) if state.kl is None else None
        return kl_loss(teacher, indexer, self.settings, context, state, self.inputs.block.tp)

    def _teacher(self, lse: Tensor | None, rows: Subset) -> Teacher:
        """These rows' attention in all heads, also those of other tensor-parallel ranks."""
        text, tp = self.inputs.text, self.inputs.block.tp
        (key,) = self.inputs.context.view.reach(ALL_TEXT).fetch(text.key.detach())
        query, key = (tp.gather(x, 1) for x in (text.query.detach()[rows.on_device], key))
        lse = None if lse is None else tp.gather(lse[rows.on_device], 1)
        return Teacher(query, key, lse, self.inputs.options.scale, self.settings.teacher_pooling)


def _detached(inputs: AttentionInputs) -> IndexerInputs:
    view, x, summaries = inputs.context.view, inputs.x.detach(), inputs.summaries
    values, output = (summaries.heads.value.detach(), summaries.output.detach()) if summaries else (None, None)
    in_chunks = partial(view.chunks, inputs.block.index, INDEXER_OPEN_CHUNK)
    return IndexerInputs(x[: view.n_text], x[view.n_text :], inputs.text.value.detach(), values, output, in_chunks)
