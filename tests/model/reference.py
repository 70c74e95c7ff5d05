"""The whole model in fp64, one document at a time, written row by row from the published method.

Summary rows are interleaved with the text, nothing is padded, and every mask is dense.
"""

import math

import torch
import torch.nn.functional as F

from tests.ops import reference as ops


def turn(x, positions, theta, interleaved=False, divisors=1):
    half = x.shape[-1] // 2
    angle = torch.tensor(positions).double()[:, None, None] * theta ** (-torch.arange(half).double() / max(1, half))
    angle = angle / torch.tensor(divisors).double()
    pairs = (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    z = torch.complex(*pairs) * torch.polar(torch.ones_like(angle), angle)
    return torch.view_as_real(z).flatten(-2) if interleaved else torch.cat([z.real, z.imag], -1)


class Reference:
    def __init__(self, config, weights):
        self.config, self.weights, self.prefix = config, weights, ""

    def turn(self, x, positions, interleaved=False):
        """All of x's dimensions, as the present layer's RoPE does. LongRoPE has as many factors as x has pairs."""
        if not (rope := self.rope) or not x.shape[-1]:
            return x
        is_long = len(self.text) > (rope.original_max_position_embeddings or 0)
        return turn(x, positions, rope.theta, interleaved, (rope.long_factor if is_long else rope.short_factor) or 1)

    def turn_heads(self, x, positions):
        width = int(x.shape[-1] * self.rope.partial_rotary_factor) if self.rope else 0
        turned = self.turn(x[..., :width], positions) * (getattr(self.rope, "attention_factor", None) or 1)
        return torch.cat([turned, x[..., width:]], -1)

    def linear(self, name, x):
        return F.linear(x, self.weights[f"{self.prefix}{name}.weight"], self.weights.get(f"{self.prefix}{name}.bias"))

    def norm(self, name, x, eps=None):
        weight = self.weights.get(f"{self.prefix}{name}.weight")
        if weight is None:
            return x
        weight = weight + (self.config.zero_centered_norms and "indexer" not in name and "linear_attn" not in name)
        return x * (x.square().mean(-1, keepdim=True) + (eps or self.config.rms_norm_eps)).rsqrt() * weight

    def heads(self, name, x, norm=None):
        return self.norm(norm, self.linear(name, x).unflatten(-1, (-1, self.config.head_dim)))

    def __call__(self, tokens, sparse):
        """Logits, and per indexed layer its routes and the sum of its rows' KL."""
        config, chunk = self.config, self.config.chunk_size
        self.text, self.summaries, self.positions, self.routing = [], [], [], {}
        for t in range(len(tokens)):
            self.text.append(len(self.positions))
            self.positions.append(t)
            if config.has_summaries and t % chunk == chunk - 1:
                self.summaries.append(len(self.positions))
                self.positions.append(t)
        table = self.weights["model.embed_tokens.weight"]
        rows = [table[tokens[t]] for t in self.positions]
        for row in self.summaries:
            rows[row] = self.weights["model.summary_embedding"]
        hidden, routes, kl = torch.stack(rows) * config.hidden_size ** (config.scale_embeddings / 2), {}, {}
        self.last_scores = {}
        for index, layer in enumerate(config.layer_specs):
            self.prefix, self.window = f"model.layers.{index}.", config.per_layer["sliding_window"][index]
            self.has_indexer = config.per_layer["indexer_layers"][index]
            rope = (self.window and config.sliding_rope) or config.rope
            self.rope = rope if config.per_layer["rope_layers"][index] else None
            x = self.norm("input_layernorm", hidden)
            if layer.kind == "recurrent":
                update = self.delta_net(x)
            else:
                out, *indexed = self.attention(x, layer, sparse)
                if indexed:
                    routes[index], kl[index] = indexed
                if config.attention_gate:
                    out = out * self.heads("self_attn.q_proj", x).unflatten(1, (-1, 2))[:, :, 1].sigmoid()
                update = self.linear("self_attn.o_proj", out.flatten(1))
            hidden = hidden + self.norm("attention_output_norm", update)
            x = self.norm("post_attention_layernorm", hidden)
            hidden = hidden + self.norm("mlp_output_norm", self.mixture(x, index) if layer.has_experts else self.mlp(x))
        self.prefix = ""
        return self.norm("model.norm", hidden[self.text]) @ self.weights.get("lm_head.weight", table).T, routes, kl

    def delta_net(self, x):
        """One token at a time."""
        sizes, own, parts = self.config.deltanet, f"{self.prefix}linear_attn.", []
        for name, width in (("q", sizes.key_dim), ("k", sizes.key_dim), ("v", sizes.value_dim)):
            y, taps = self.linear(f"linear_attn.in_proj_{name}", x), self.weights[f"{own}conv_{name}.weight"][:, 0]
            windows = F.pad(y, (0, 0, sizes.conv_size - 1, 0)).unfold(0, sizes.conv_size, 1)
            parts.append(F.silu((windows * taps).sum(2)).unflatten(1, (-1, width)))
        group = sizes.value_heads // sizes.key_heads
        q, k = (y.repeat_interleave(group, 1) for y in parts[:2])
        q, k = (y / (y.square().sum(2, keepdim=True) + 1e-6).sqrt() for y in (q, k))
        rate = self.weights[f"{own}A_log"].exp() * F.softplus(
            self.linear("linear_attn.in_proj_a", x) + self.weights[f"{own}dt_bias"]
        )
        beta, outs = self.linear("linear_attn.in_proj_b", x).sigmoid(), []
        state = x.new_zeros(sizes.value_heads, sizes.key_dim, sizes.value_dim)
        for t, v in enumerate(parts[2]):
            state = state * (-rate[t]).exp()[:, None, None]
            state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], v - torch.einsum("hkv,hk->hv", state, k[t]))
            outs.append(torch.einsum("hkv,hk->hv", state, q[t]) / math.sqrt(sizes.key_dim))
        normed = self.norm("linear_attn.norm", torch.stack(outs)).flatten(1)
        return self.linear("linear_attn.out_proj", normed * F.silu(self.linear("linear_attn.in_proj_z", x)))

    def mlp(self, x, name="mlp"):
        gate = self.linear(f"{name}.gate_proj", x)
        gate = F.silu(gate) if self.config.hidden_act == "silu" else F.gelu(gate, approximate="tanh")
        return self.linear(f"{name}.down_proj", gate * self.linear(f"{name}.up_proj", x))

    def mixture(self, x, index):
        """Every expert on every row. Leaves the text rows' probabilities and choices in `routing`."""
        moe, logits = self.config.moe, self.linear("mlp.gate", x)
        scores = logits.sigmoid() if moe.scoring == "sigmoid" else logits.softmax(-1)
        chosen, size = torch.zeros_like(scores), moe.experts // moe.groups
        for row, values in enumerate(
            (scores + self.weights.get(f"{self.prefix}mlp.gate.e_score_correction_bias", 0)).tolist()
        ):
            sums = [sum(sorted(values[g * size : (g + 1) * size])[-2:]) for g in range(moe.groups)]
            groups = ops.top_ids(sums, moe.top_groups)
            values = [value if e // size in groups else -math.inf for e, value in enumerate(values)]
            chosen[row, ops.top_ids(values, moe.top_k, 0)] = 1
        self.routing[index] = (scores / scores.sum(-1, keepdim=True))[self.text], chosen[self.text]
        weights = scores * chosen
        weights = weights / weights.sum(-1, keepdim=True) if moe.renormalize else weights
        stacked = (self.weights[f"{self.prefix}mlp.experts.{name}_proj"] for name in ("gate_up", "down"))
        shared = self.mlp(x, "mlp.shared_experts") if moe.shared_intermediate_size else 0
        shared = shared * self.linear("mlp.shared_expert_gate", x).sigmoid() if moe.shared_gate else shared
        return self.experts(x, weights * moe.routed_scale, *stacked) + shared

    def into_experts(self, x):
        return x

    def experts(self, x, weights, gate_up, down):
        moe, name = self.config.moe, f"{self.prefix}mlp.experts"
        both = torch.einsum("th,egih->tegi", self.into_experts(x), gate_up)
        gate, up = (both + self.weights.get(f"{name}.gate_up_proj_bias", 0)).unbind(2)
        hidden = F.silu(gate) * up
        if limit := moe.swiglu_limit:
            gate = gate.clamp(max=limit)
            hidden = gate * torch.sigmoid(moe.swiglu_alpha * gate) * (1 + up.clamp(-limit, limit))
        out = torch.einsum("tei,ehi->teh", self.into_experts(hidden), down) + self.weights.get(
            f"{name}.down_proj_bias", 0
        )
        return torch.einsum("te,teh->th", weights, out)

    def from_latents(self, x):
        """MLA's expanded form."""
        mla, heads = self.config.mla, self.config.num_attention_heads
        if mla.query_rank:
            self.query_latent = self.norm("self_attn.q_a_layernorm", self.linear("self_attn.q_a_proj", x), 1e-6)
        q = self.heads("self_attn.q_b_proj", self.query_latent) if mla.query_rank else self.heads("self_attn.q_proj", x)
        latent, shared = self.linear("self_attn.kv_a_proj_with_mqa", x).split([mla.kv_rank, mla.rope_dim], 1)
        expanded = self.linear("self_attn.kv_b_proj", self.norm("self_attn.kv_a_layernorm", latent, 1e-6))
        k, v = expanded.unflatten(1, (heads, -1)).split([q.shape[2] - mla.rope_dim, mla.value_dim], 2)
        k = torch.cat([k, shared[:, None].expand(-1, heads, -1)], 2)
        q, k = (
            torch.cat(
                [y[..., : -mla.rope_dim], self.turn(y[..., -mla.rope_dim :], self.positions, mla.rope_interleaved)], 2
            )
            for y in (q, k)
        )
        return q, k, v, None

    def grouped(self, x):
        summaries, projected = self.summaries, []
        for name in "qkv":
            y = self.heads(f"self_attn.{name}_proj", x, f"self_attn.{name}_norm")
            y = y.unflatten(1, (-1, 2))[:, :, 0] if name == "q" and self.config.attention_gate else y
            if mix := self.config.summary.mix_coeff:
                own = self.heads(f"self_attn.{name}_proj_summary", x, f"self_attn.{name}_norm")
                share = torch.tensor([mix * (row in summaries) for row in range(len(x))], dtype=x.dtype)[:, None, None]
                y = share * own + (1 - share) * y
            projected.append(y)
        q, plain_k, v = projected
        return self.turn_heads(q, self.positions), self.turn_heads(plain_k, self.positions), v, plain_k

    def attention(self, x, layer, sparse):
        text, summaries, chunk = self.text, self.summaries, self.config.chunk_size
        window, size = getattr(layer.pattern, "window_chunks", None), getattr(layer.pattern, "group_size", 1)
        q, k, v, plain_k = self.from_latents(x) if self.config.mla else self.grouped(x)
        q = q * (self.config.softmax_scale or q.shape[-1] ** -0.5) * q.shape[-1] ** 0.5
        for g in range(len(summaries) // size if size > 1 else 0):
            meta_k, meta_v = self.pool(*(y[summaries[g * size : (g + 1) * size]] for y in (x, plain_k, v)))
            k, v = torch.cat([k, self.turn_heads(meta_k, [(g + 1) * size * chunk - 1])]), torch.cat([v, meta_v])
        bias = (torch.arange(len(k)) >= len(x)).double() * math.log(size) * self.config.summary.mass_correction

        mask = torch.zeros(len(x), len(k), dtype=torch.bool)
        for c, row in enumerate(summaries):
            mask[row, row - chunk : row + 1] = True
            assert text[c * chunk] == row - chunk
        for t, row in enumerate(text):
            w = 0 if window is None else max(0, t // chunk - window)
            m = w // size if size > 1 else 0
            mask[row, text[w * chunk : t + 1] + summaries[m * size : w] + list(range(len(x), len(x) + m))] = True
            if self.window:
                mask[row, [text[s] for s in range(t) if t - s >= self.window]] = False
        sinks = self.weights.get(f"{self.prefix}self_attn.sinks")
        if sinks is not None:  # Summary rows have none.
            sinks = sinks[:, None] + torch.tensor([-1e30 * (row in summaries) for row in range(len(x))])
        out = ops.attention(q, k, v, mask, bias=bias, sinks=sinks)
        if not (own := layer.routed):
            return (out,)

        if not self.has_indexer:
            scores = self.last_scores[layer.kind]
        elif layer.kind == "dsa":
            scores = self.token_scores(x.detach()[text], own)
        else:
            scores = self.block_scores(x.detach(), v.detach(), out.detach(), own)
        self.last_scores[layer.kind] = scores
        block, covered, routes = own.block_size, torch.zeros(scores.shape, dtype=torch.bool), []
        for t, row in enumerate(text):
            n = max(0, t - own.local_window + 1) // block
            routes.append(ops.top_ids(scores[t, :n].tolist(), own.top_k, own.sink_blocks))
            kept = [b for b in range(n) if b in routes[-1] or not sparse]
            covered[t, kept] = True
            mask[row, [text[i] for i in range(n * block) if i // block not in kept]] = False
        attention = ops.probabilities(q, k, mask, sinks=sinks).detach().mean(0)[text][:, text]
        by_block = attention[:, : scores.shape[1] * block].unflatten(1, (-1, block))
        target = by_block.amax(-1) if own.teacher_pooling == "max" else by_block.sum(-1)
        return ops.attention(q, k, v, mask, sinks=sinks), routes, ops.row_kl(target, scores, covered)

    def pool(self, x, k, v):
        logits = torch.zeros(len(x), 1, dtype=x.dtype)
        if self.config.summary.pooling != "mean":
            bias = self.weights[f"{self.prefix}self_attn.meta_pool_position_bias"]
            logits = self.linear("self_attn.meta_pool_scorer", x) + bias.view(len(x), -1)
        return ((logits.softmax(0) * y.flatten(1)).sum(0).view_as(y[:1]) for y in (k, v))

    def token_scores(self, x, own):
        name, width, at = "self_attn.indexer", own.rope_dim, range(len(x))
        if self.config.has_query_latent:
            query = self.linear(f"{name}.wq_b", self.query_latent.detach())
        else:
            query = self.linear(f"{name}.wq_b", self.norm(f"{name}.q_norm", self.linear(f"{name}.wq_a", x)))
        scale, shift = (self.weights[f"{self.prefix}{name}.k_norm.{part}"] for part in ("weight", "bias"))
        key = F.layer_norm(self.linear(f"{name}.wk", x), scale.shape, scale, shift, 1e-6)
        query, key = (y.unflatten(1, (-1, own.head_dim)) for y in (query, key))
        query, key = (
            torch.cat([self.turn(y[..., :width], at, own.rope_interleaved), y[..., width:]], -1) for y in (query, key)
        )
        weight = self.linear(f"{name}.weights_proj", x) / math.sqrt(own.heads)
        return ops.index_scores(query / math.sqrt(own.head_dim), key[:, 0], weight)

    def block_scores(self, x, v, out, own):
        name, size, chunk = "self_attn.sksa_indexer", own.block_size, self.config.chunk_size
        vectors = []
        for b in range(len(self.summaries) * chunk // size):
            s = self.summaries[b * size // chunk]
            if own.qk_source == "backbone":
                vectors.append(x[s] if own.key_source == "input_summary" else out[s].flatten())
                continue
            members = self.text[b * size : (b + 1) * size] + [s] * (size == chunk and own.include_summary)
            q, k = (
                self.turn_heads(
                    self.heads(f"{name}.chunk_{y}_proj", x[rows], f"{name}.chunk_{y}_norm"),
                    [self.positions[r] for r in rows],
                )
                for y, rows in (("q", [s]), ("k", members))
            )
            values = v[members] if own.v_source == "backbone" else self.heads(f"{name}.chunk_v_proj", x[members])
            vectors.append(ops.attention(q, k, values, torch.ones(1, len(members), dtype=torch.bool)).flatten())
        if not vectors:
            return x.new_zeros(len(self.text), 0)

        def rotated(y, positions):
            y, cut = y.unflatten(1, (-1, own.head_dim)), own.head_dim - own.rope_dim
            return torch.cat([y[..., :cut], self.turn(y[..., cut:], positions)], -1)

        x = x[self.text]
        query = rotated(self.linear(f"{name}.query_up_proj", self.linear(f"{name}.query_down_proj", x)), range(len(x)))
        key = rotated(self.linear(f"{name}.key_proj", torch.stack(vectors)), range(size - 1, len(vectors) * size, size))
        weight = self.linear(f"{name}.head_weight_proj", x) / math.sqrt(own.heads)
        return ops.index_scores(query / math.sqrt(own.head_dim), key[:, 0], weight)
