"""The attention block of each layer kind. They share projections and summary rows, and differ in
what a text row reads."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sksa_train.model.attention.indexer_loss import kl_loss, kl_rows
from sksa_train.model.attention.indexers import Backbone, SummaryIndexer, TokenIndexer
from sksa_train.model.attention.patterns.routed import (
    candidates_for,
    dense_visibility,
    has_choice,
    sparse_visibility,
    windowed_streams,
    windowed_visibility,
)
from sksa_train.model.attention.rope import Angles, angles_for, rotate
from sksa_train.model.attention.route_quality import count_ties, route_quality
from sksa_train.model.attention.summaries import Heads, chunk_attention, pool_groups
from sksa_train.model.config import Layer, ModelConfig
from sksa_train.model.context import Losses, Notes, Pass
from sksa_train.model.layers.factory import Linear, Operand, Parts
from sksa_train.model.layers.norms import HeadNorm
from sksa_train.model.sequence.view import ALL_ROWS, ALL_TEXT, NO_ROWS, Call, Stream, Subset, View
from sksa_train.ops.attention.function import Attended, attend_causally, has_vendor_kernel
from sksa_train.ops.select.function import first_routes, select_routes
from sksa_train.ops.visibility import Indexer, Teacher, Visibility

_MSE_CAP = 0.1


class SummaryRows(NamedTuple):
    heads: Heads
    unrotated_key: Tensor
    output: Tensor  # their attention over their chunk and themselves


class Rows(NamedTuple):
    """A layer's rows after its projections."""

    x: Tensor  # [text + summary rows, E], after the input norm
    text: Heads
    summaries: SummaryRows | None


def _capped_mse(student: Tensor, teacher: Tensor, view: View) -> Tensor:
    """The mean over a row's elements, summed over real rows."""
    per_row = (student.float() - teacher.float()).square().clamp(max=_MSE_CAP).flatten(1).mean(1)
    return per_row @ view.cached("real rows", lambda: view.tensor(view.is_real, torch.float32))


class Attention(nn.Module):
    """A dense or Full layer: a text row reads all earlier text."""

    def __init__(self, config: ModelConfig, layer: Layer, parts: Parts) -> None:
        super().__init__()
        self.config, self.layer, self.parts = config, layer, parts
        hidden, dim, bias = config.hidden_size, config.head_dim, config.attention_bias
        width, kv_width = config.num_attention_heads * dim, config.num_key_value_heads * dim
        self.scale = dim**-0.5
        self.q_proj, self.k_proj, self.v_proj = (parts.column(hidden, n, bias) for n in (width, kv_width, kv_width))
        self.o_proj = parts.row(width, hidden, bias)
        self.q_norm, self.k_norm = (HeadNorm(dim, config.rms_norm_eps, parts, config.qk_norm) for _ in range(2))
        if config.summary.mix_coeff:
            own = (parts.column(hidden, n, bias) for n in (width, kv_width, kv_width))
            self.q_proj_summary, self.k_proj_summary, self.v_proj_summary = own

    def forward(self, x: Operand, run: Pass, notes: Notes) -> tuple[Tensor, Losses]:
        rows, losses = self._project(x, run), Losses()
        out = (
            self._attend_densely(rows.text, run, notes)
            if run.as_dense_model
            else self._attend(rows, run, notes, losses)
        )
        if rows.summaries:
            out = torch.cat([out, rows.summaries.output])
        out = self.o_proj(self.parts.operand(out.flatten(1), run.backend))
        if run.as_dense_model:
            notes.dense_output = out
        elif notes.dense_output is not None:
            losses["distill_attention"] = _capped_mse(out[: run.view.n_text], notes.dense_output, run.view)
        return out, losses

    def _angles(self, view: View, unit: int) -> Angles:
        return angles_for(view, self.config.rope, self.config.head_dim, unit)

    def _call(self, run: Pass) -> Call:
        return Call(self.scale, run.backend, run.deterministic)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (x.shape[1] // self.config.head_dim, self.config.head_dim))

    def _project(self, normed: Operand, run: Pass) -> Rows:
        view, x, shared = run.view, self.parts.unrounded(normed), self.parts.enter(normed)
        q, k, v = (self._heads(projection(shared)) for projection in (self.q_proj, self.k_proj, self.v_proj))
        with_summaries = self.config.has_summaries and not run.as_dense_model
        if with_summaries and not view.is_mid_chunk:
            (q, sq), (k, sk), (v, sv) = (y.split([view.n_text, len(x) - view.n_text]) for y in (q, k, v))
        angles = self._angles(view, 1)
        text = Heads(self.q_norm(q, angles), self.k_norm(k, angles), v)
        chunks = view.chunks(text.key, text.value) if with_summaries else ()
        if not chunks:
            return Rows(x, text, None)

        sq, sk = self.q_norm(sq), self.k_norm(sk)
        if self.config.summary.mix_coeff:
            mix = self.config.summary.mix_coeff if run.mix_coeff is None else run.mix_coeff
            projections = (self.q_proj_summary, self.k_proj_summary, self.v_proj_summary)
            oq, ok, ov = (self._heads(projection(shared[view.n_text :])) for projection in projections)
            sq, sk, sv = sq.lerp(self.q_norm(oq), mix), sk.lerp(self.k_norm(ok), mix), sv.lerp(ov, mix)
        angles = self._angles(view, view.chunk_size)
        own = Heads(rotate(sq, angles), rotate(sk, angles), sv)
        output = chunk_attention(own.query, chunks[0], chunks[1], view.chunk_size, own[1:])
        return Rows(x, text, SummaryRows(own, sk, output))

    def _attend(self, rows: Rows, run: Pass, notes: Notes, losses: Losses) -> Tensor:
        return self._attend_densely(rows.text, run, notes)

    def _attend_densely(self, text: Heads, run: Pass, notes: Notes) -> Tensor:
        if run.view.is_one_document and has_vendor_kernel(text, run.backend, run.deterministic):
            return attend_causally(*text, self.scale)
        return self._attend_over_text(text, dense_visibility(run.view), run, notes).out

    def _attend_over_text(self, text: Heads, visibility: Visibility, run: Pass, notes: Notes) -> Attended:
        attended = run.view.attend_over_text(text, visibility, self._call(run), notes.attended)
        if run.recompute and attended.out.requires_grad:
            # One more tensor per layer spares recompute the layer's costliest step and its traffic.
            notes.attended = Attended(attended.out.detach(), attended.lse)
        return attended


class WindowedAttention(Attention):
    """KSA: a window of text, and summaries before it. C-KSA: old summaries are pooled in groups."""

    def __init__(self, config: ModelConfig, layer: Layer, parts: Parts) -> None:
        super().__init__(config, layer, parts)
        self.pooling = config.summary.pooling if layer.group_size > 1 else None
        self.meta_pool_scorer: nn.Module
        if self.pooling == "scalar":
            self.meta_pool_scorer = Linear(config.hidden_size, 1, bias=False)
            self.meta_pool_position_bias = nn.Parameter(torch.empty(layer.group_size))
        elif self.pooling == "dimension_wise":
            width = config.num_key_value_heads * config.head_dim
            self.meta_pool_scorer = parts.scorer(config.hidden_size, width)
            bias = nn.Parameter(torch.empty(layer.group_size, width // parts.size))
            self.meta_pool_position_bias = parts.split(bias, 1)

    def _attend(self, rows: Rows, run: Pass, notes: Notes, losses: Losses) -> Tensor:
        out = self._attend_in_groups(rows, run, self.layer.group_size)
        if run.compress_loss and self.pooling:
            with torch.no_grad():
                unpooled = self._attend_in_groups(rows, run, 1)
            losses["compress"] = self.parts.sum(_capped_mse(out, unpooled, run.view)) / self.parts.size
        return out

    def _attend_in_groups(self, rows: Rows, run: Pass, group_size: int) -> Tensor:
        view, window = run.view, self.layer.window_chunks
        assert window is not None
        entries: list[Sequence[Tensor]] = [rows.text[1:]]
        if rows.summaries:
            entries.append(rows.summaries.heads[1:])
            if group_size > 1:
                entries.append(self._meta_entries(rows.x[view.n_text :], rows.summaries, view))
        key, value = view.fetch(windowed_streams(view.chunk_size, window, group_size), *entries)
        visibility = windowed_visibility(view, window, group_size, self.config.summary.mass_correction)
        return view.attend(rows.text.query, key, value, visibility, self._call(run))

    def _meta_entries(self, x: Tensor, summaries: SummaryRows, view: View) -> tuple[Tensor, Tensor]:
        """A group is pooled by whoever holds its last chunk."""
        scores, bias = [], None
        if self.pooling == "scalar":
            scores, bias = (
                [self.parts.enter(self.meta_pool_scorer(x))],
                self.parts.enter(self.meta_pool_position_bias)[:, None],
            )
        elif self.pooling == "dimension_wise":
            scores, bias = [self.meta_pool_scorer(self.parts.enter(x))], self.meta_pool_position_bias
        size = self.layer.group_size
        open_group = Stream(view.chunk_size, 0, size)
        keys, values, *logits = view.groups(open_group, size, summaries.unrotated_key, summaries.heads.value, *scores)
        key, value = pool_groups(keys, values, None if bias is None else logits[0].float() + bias)
        return rotate(key, self._angles(view, view.chunk_size * size)), value


class IndexedAttention(Attention):
    """S-KSA and DSA: a local window, and the blocks that an indexer selects."""

    def __init__(self, config: ModelConfig, layer: Layer, parts: Parts) -> None:
        super().__init__(config, layer, parts)
        if layer.kind == "sksa":
            self.sksa_indexer = SummaryIndexer(config, parts)
        else:
            self.indexer = TokenIndexer(config)

    def _attend(self, rows: Rows, run: Pass, notes: Notes, losses: Losses) -> Tensor:
        if not (run.sparse or run.kl or run.diagnose):
            return self._attend_densely(rows.text, run, notes)
        view, own = run.view, self.layer.indexer
        assert own is not None
        module, backbone = self.sksa_indexer if self.layer.kind == "sksa" else self.indexer, _detached(rows, view)
        chooses, taught = run.sparse and has_choice(view, own), kl_rows(run)
        # The indexer runs even when no query is needed: a cache wants its keys, and ZeRO-3 the same calls on all ranks.
        needs_queries = chooses or run.kl or run.diagnose
        queried = taught if run.kl and not run.sparse else ALL_ROWS if needs_queries else NO_ROWS
        with torch.set_grad_enabled(run.kl and torch.is_grad_enabled()):
            indexer = module(backbone, view, queried)
            indexer = indexer._replace(key=view.fetch((Stream(own.block_size),), [indexer.key])[0])

        if run.sparse and notes.routes is None:
            candidates = candidates_for(view, own)
            notes.routes = (
                select_routes(indexer, candidates, own.top_k, own.sink_blocks, run.backend, run.deterministic)
                if chooses
                else view.cached(("every route", own), lambda: first_routes(candidates, own.top_k))
            )
        if chooses:
            assert notes.routes is not None
            out, lse = self._attend_over_text(rows.text, sparse_visibility(view, own, notes.routes), run, notes)
        elif run.kl and taught is ALL_ROWS:  # our operator's log-sum-exp spares the teacher a pass over all keys
            out, lse = self._attend_over_text(rows.text, dense_visibility(view), run, notes)
        else:
            out, lse = self._attend_densely(rows.text, run, notes), None

        if run.diagnose and notes.route_quality is None:
            with torch.no_grad():
                whole = indexer if queried is ALL_ROWS else module(backbone, view, ALL_ROWS)._replace(key=indexer.key)
            notes.route_quality = route_quality(self._teacher(rows.text, None, ALL_ROWS, view), whole, own, view)
            notes.ties = count_ties(whole, own, view)
        if run.kl:
            if queried is not taught:
                indexer = Indexer(indexer.query[taught.on_device], indexer.key, indexer.weight[taught.on_device])
            teacher = self._teacher(rows.text, lse, taught, view) if notes.kl is None else None
            losses["kl"] = kl_loss(teacher, indexer, own, run, notes, self.parts)
        return out

    def _teacher(self, text: Heads, lse: Tensor | None, rows: Subset, view: View) -> Teacher:
        """These rows' attention in all heads, also those of other tensor-parallel ranks."""
        assert self.layer.indexer is not None
        (key,) = view.reach(ALL_TEXT).fetch(text.key.detach())
        query, key = (self.parts.gather(x, 1) for x in (text.query.detach()[rows.on_device], key))
        lse = None if lse is None else self.parts.gather(lse[rows.on_device], 1)
        return Teacher(query, key, lse, self.scale, self.layer.indexer.teacher_pooling)


def _detached(rows: Rows, view: View) -> Backbone:
    x, summaries = rows.x.detach(), rows.summaries
    from_summaries = (summaries.heads.value.detach(), summaries.output.detach()) if summaries else (None, None)
    return Backbone(x[: view.n_text], x[view.n_text :], rows.text.value.detach(), *from_summaries)


def build_attention(config: ModelConfig, layer: Layer, parts: Parts) -> Attention:
    kind = IndexedAttention if layer.indexer else Attention if layer.window_chunks is None else WindowedAttention
    return kind(config, layer, parts)
