"""An indexer at work in one pass of its layer: choosing routes, being measured, and learning from the attention.

A layer that reuses routes has no indexer. It measures and teaches the one that serves it, through its outputs.
"""

from functools import partial
from typing import cast

import torch
from torch import Tensor

from sksa_train.model.attention.indexer_loss import kl_rows, kl_with_gradients
from sksa_train.model.attention.indexers import INDEXER_OPEN_CHUNK, IndexerInputs, IndexerModule, index_keys
from sksa_train.model.attention.patterns.pattern import AttentionInputs
from sksa_train.model.attention.patterns.routed import candidates_for, has_choice
from sksa_train.model.attention.route_quality import count_ties, route_quality
from sksa_train.model.context import SharedRoutes
from sksa_train.model.sequence.view import ALL_ROWS, NO_ROWS, Subset
from sksa_train.ops.plan.gathering import exact
from sksa_train.ops.precomputed import LossWithGradients
from sksa_train.ops.select.function import first_routes
from sksa_train.ops.visibility import Indexer, Teacher


class Routing:
    """Making one runs the indexer, on the queries that this pass needs."""

    def __init__(self, module: IndexerModule | None, inputs: AttentionInputs) -> None:
        context, view, shared = inputs.context, inputs.context.view, inputs.state.shared
        self.module, self.settings, self.inputs = module, inputs.block.spec.routed, inputs
        # A layer that shares nothing, or that is being recomputed, keeps its results to itself.
        self.shared = shared if shared and shared.is_open else SharedRoutes()
        self.chooses = context.sparse and has_choice(view, self.settings)
        if context.kl and not context.sparse:
            self.queried = kl_rows(context)
        else:
            self.queried = ALL_ROWS if self.chooses or context.kl or context.diagnose else NO_ROWS
        if module is not None:
            # It runs even when no query is needed: a cache wants its keys, and ZeRO-3 the same calls on all ranks.
            with torch.set_grad_enabled(context.kl and torch.is_grad_enabled()):
                indexer: Indexer = module(_detached(inputs), inputs.rotary, self.queried)
                (key,) = view.fetch(inputs.block.index, index_keys(self.settings), [indexer.key])
            self.shared.indexer = indexer._replace(key=key)

    @property
    def indexer(self) -> Indexer:
        assert self.shared.indexer is not None
        return self.shared.indexer

    def choose(self) -> None:
        """In a sparse pass, put the routes into the layer's state."""
        if self.inputs.context.sparse and self.inputs.state.routes is None:
            if self.module is not None:
                self.shared.routes = self._select()
            self.inputs.state.routes = self.shared.routes

    def _select(self) -> Tensor:
        view, settings = self.inputs.context.view, self.settings
        candidates = candidates_for(view, settings)
        if not self.chooses:
            return view.cached(("every route", settings), partial(first_routes, candidates, settings.top_k))
        return view.select(self.indexer, candidates, settings.top_k, settings.sink_blocks, self.inputs.options)

    @torch.no_grad()
    def diagnose(self) -> None:
        """Put the routes' quality into the layer's state, and an indexer's ties."""
        view, state, shared = self.inputs.context.view, self.inputs.state, self.shared
        if state.route_quality is not None:
            return
        if self.module is not None:
            shared.on_all_rows = self.indexer
            if self.queried is not ALL_ROWS:
                whole = self.module(_detached(self.inputs), self.inputs.rotary, ALL_ROWS)
                shared.on_all_rows = whole._replace(key=self.indexer.key)
            state.ties = count_ties(shared.on_all_rows, self.settings, view)
        assert shared.on_all_rows is not None
        state.route_quality = route_quality(self._teacher(None, ALL_ROWS), shared.on_all_rows, self.settings, view)

    def kl(self, lse: Tensor | None) -> Tensor:
        """`lse` [text rows, H] is that of the layer's attention, if it is known."""
        context, state, tp, indexer = self.inputs.context, self.inputs.state, self.inputs.block.tp, self.shared.indexer
        if self.queried is not (taught := kl_rows(context)) and indexer:
            # Recompute must save the same tensors, and a layer that reuses routes then has no indexer to take rows of.
            with torch.set_grad_enabled(self.module is not None and torch.is_grad_enabled()):
                indexer = Indexer(indexer.query[taught.on_device], indexer.key, indexer.weight[taught.on_device])
        if state.kl is None:
            assert indexer is not None
            state.kl = kl_with_gradients(self._teacher(lse, taught), indexer, self.settings, context, state.routes, tp)
            if state.shared:
                state.kl = self._with_shared_gradients(state.kl)
        # Nothing here saves a tensor, so in warm-up recompute stops before the layer's attention.
        outputs = map(tp.enter, indexer) if indexer and self.module is not None else ()
        return tp.sum(state.kl.attach(*outputs)) * context.kl_sample.stride

    def _with_shared_gradients(self, kl: LossWithGradients) -> LossWithGradients:
        """The indexer's own layer carries the gradients of all that it serves, whose losses must weigh the same.

        Their sum is in proportion to the gradient of the KL from the mean of those layers' teachers.
        """
        gradients = cast(tuple[Tensor, ...], kl.gradients)
        if self.module is not None:
            self.shared.kl_gradients = tuple(map(exact, gradients))
            return kl._replace(gradients=self.shared.kl_gradients)
        for total, gradient in zip(self.shared.kl_gradients, gradients, strict=True):
            total.add_(gradient)
        return kl._replace(gradients=())

    @torch.no_grad()
    def _teacher(self, lse: Tensor | None, rows: Subset) -> Teacher:
        """These rows' attention in all heads, also those of other tensor-parallel ranks."""
        (query, key), tp = self.inputs.block.projection.teacher(self.inputs, rows), self.inputs.block.tp
        lse = None if lse is None else tp.gather(lse[rows.on_device], 1)
        options = self.inputs.options
        sinks = None if options.sink_logits is None else tp.gather(options.sink_logits[None], 1)[0]
        return Teacher(query, key, lse, options.scale, self.settings.teacher_pooling, sinks)


def _detached(inputs: AttentionInputs) -> IndexerInputs:
    view, x, summaries = inputs.context.view, inputs.x.detach(), inputs.summaries
    values, output = (summaries.heads.value.detach(), summaries.output.detach()) if summaries else (None, None)
    in_chunks = partial(view.chunks, inputs.block.index, INDEXER_OPEN_CHUNK)
    latent = inputs.latents.for_queries.detach() if inputs.block.config.has_query_latent else None
    text_values = inputs.text.value.detach()
    return IndexerInputs(x[: view.n_text], x[view.n_text :], text_values, values, output, in_chunks, latent)
