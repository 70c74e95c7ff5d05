"""Plain fp64 dense-mask versions of the operators. They share no code with the package."""

import itertools

import torch


def cumulative(lengths):
    return torch.tensor(list(itertools.accumulate(lengths)), dtype=torch.int32)


def row_places(query_lengths, key_lengths):
    """(first key of the sequence, position in it) for every query row."""
    start = 0
    for n_queries, n_keys in zip(query_lengths, key_lengths, strict=True):
        yield from ((start, position) for position in range(n_keys - n_queries, n_keys))
        start += n_keys


def visible(query_lengths, key_lengths, indices=None, block_size=1, local_window=0):
    mask = torch.zeros(sum(query_lengths), sum(key_lengths), dtype=torch.bool)
    for row, (start, t) in enumerate(row_places(query_lengths, key_lengths)):
        own = mask[row, start : start + t + 1]
        if indices is None:
            own[:] = True
            continue
        for block in indices[row, 0].tolist():
            if block >= 0:
                own[block * block_size : (block + 1) * block_size] = True
        if local_window:
            own[max(0, t - local_window + 1) // block_size * block_size :] = True
    return mask


def masked_softmax(logits, mask):
    """All zero where a row sees nothing."""
    return logits.masked_fill(~mask, -1e300).softmax(-1) * mask


def probabilities(query, key, mask, scale=None, bias=0, sinks=None):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    logits = torch.einsum("thd,shd->hts", query, key) * scale + bias
    if sinks is None:
        return masked_softmax(logits, mask)
    # Each row has one more logit, [heads, rows], whose share goes to no key.
    with_sink = torch.cat([logits, sinks[..., None]], 2), torch.cat([mask, mask.new_ones(len(mask), 1)], 1)
    return masked_softmax(*with_sink)[..., :-1]


def attention(query, key, value, mask, scale=None, bias=0, sinks=None):
    value = value.repeat_interleave(query.shape[1] // key.shape[1], 1)
    return torch.einsum("hts,shd->thd", probabilities(query, key, mask, scale, bias, sinks), value)


def index_scores(query, key, weight):
    return torch.einsum("tjs,tj->ts", torch.einsum("tje,se->tjs", query, key).relu(), weight)


def top_ids(scores, top_k, sinks=0):
    order = sorted(range(len(scores)), key=lambda i: (i >= sinks, -scores[i] if i >= sinks else 0, i))
    chosen = sorted(order[:top_k])
    return chosen + [-1] * (top_k - len(chosen))


def row_kl(target, scores, mask):
    target = target * mask
    target = target / target.sum(-1, keepdim=True).clamp(min=1e-300)
    log_student = scores.masked_fill(~mask, -1e300).log_softmax(-1).masked_fill(~mask, 0)
    return (target * (target.clamp(min=1e-12).log() - log_student)).sum(-1)


def rounded_to_int8(x):
    """Each row on its grid of 256 values. Dividing by the peak first leaves the peak's own tie exact."""
    peak = x.double().abs().amax(-1, keepdim=True)
    return (x / peak * 127.5).nan_to_num().round().clamp(-128, 127) * peak / 127.5


def int8_product(x, weight, dtype):
    """Of (values, scales) pairs, as a model in that dtype keeps it."""
    x, weight = (values.cpu().double() * scales.cpu() for values, scales in (x, weight))
    return (x @ weight.T).to(dtype).double()


def int8_experts(x, experts, weights, gate_up, down, dtype):
    """One row and one expert at a time."""
    out = torch.zeros(x[0].shape, dtype=torch.float64)
    for row, chosen in enumerate(experts.tolist()):
        for expert, weight in zip(chosen, weights[row].tolist(), strict=True):
            gate, up = int8_product([y[row] for y in x], [y[expert] for y in gate_up], dtype).chunk(2)
            hidden = rounded_to_int8(gate * gate.sigmoid() * up), torch.ones(1)
            out[row] += weight * int8_product(hidden, [y[expert] for y in down], dtype)
    return out
