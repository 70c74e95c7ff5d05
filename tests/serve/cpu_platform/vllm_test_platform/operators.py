"""The compiled operators that vLLM's CPU runner and expert layer call. Drafts of speculative decoding are left out."""

import torch
import torch.nn.functional as F

_LIBRARY = torch.library.Library("_C", "FRAGMENT")


def operator(arguments, result="()"):
    """Arguments are tensors unless they name a type."""

    def define(function):
        typed = (x if " " in x else f"Tensor {x}" for x in arguments.split(", "))
        _LIBRARY.define(f"{function.__name__}({', '.join(typed)}) -> {result}")
        _LIBRARY.impl(function.__name__, function, "CompositeExplicitAutograd")
        return function

    return define


def requests(states, starts):
    """For each request of the batch, its row in the runner's tables and its stretch of the batch's tokens."""
    starts = starts.tolist()
    return zip(states.tolist(), map(slice, starts, starts[1:]), strict=False)


@operator("int[] nodes")
def init_cpu_memory_env(nodes):
    pass


@operator("table, out, states, n_blocks, int n_rows")
def gather_block_table_cpu(table, out, states, n_blocks, n_rows):
    for row, state in enumerate(states.tolist()):
        out[row, : n_blocks[state]] = table[state, : n_blocks[state]]


@operator("table, slots, states, starts, positions, int block_size, bool enabled, int unused")
def compute_slot_mapping_cpu(table, slots, states, starts, positions, block_size, enabled, unused):
    slots.fill_(unused)
    for state, tokens in requests(states, starts) if enabled else ():
        slots[tokens] = table[state, positions[tokens] // block_size] * block_size + positions[tokens] % block_size


@operator("ids, next_ids, states, starts, history, prompt_lengths, done")
def prepare_prefill_inputs_cpu(ids, next_ids, states, starts, history, prompt_lengths, done):
    for state, tokens in requests(states, starts):
        if done[state] < prompt_lengths[state]:
            ids[tokens] = history[state, done[state] :][: tokens.stop - tokens.start]


@operator("states, starts, done, positions, lengths")
def prepare_pos_seq_lens_cpu(states, starts, done, positions, lengths):
    lengths.zero_()
    for row, (state, tokens) in enumerate(requests(states, starts)):
        lengths[row] = done[state] + tokens.stop - tokens.start
        positions[tokens] = torch.arange(done[state], lengths[row])


@operator("ids, states, latest, starts, lengths, prompt_lengths, drafts, logit_starts, int n, int n_new", "Tensor")
def combine_sampled_and_draft_tokens_cpu(ids, states, latest, starts, lengths, prompt_lengths, *_):
    last = starts[1 : len(states) + 1].long() - 1
    is_decoding = lengths[: len(states)] > prompt_lengths[states]
    ids[last[is_decoding]] = latest.flatten()[states[is_decoding]].to(ids.dtype)
    return last


@operator("states, done, latest, Tensor? tallies, sampled, n_sampled, n_rejected, Tensor? starts, history, lengths")
def post_update_cpu(states, done, latest, tallies, sampled, n_sampled, n_rejected, starts, history, lengths):
    for row, (state, tokens) in enumerate(requests(states, starts)):
        done[state] += tokens.stop - tokens.start
        if n_sampled[row]:
            latest[state] = history[state, lengths[state]] = token = int(sampled[row, 0])
            lengths[state] += 1
            if tallies is not None:
                tallies[state, token] += 1


@operator("logits, states, temperatures, seeds, positions, bool divides, bool drafting, bool fp64", "Tensor")
def gumbel_sample_cpu(logits, states, temperatures, seeds, positions, divides, *_):
    chosen = logits.argmax(1)
    for row, state in enumerate(states.tolist()):
        if temperature := float(temperatures[state]):
            generator = torch.Generator().manual_seed(hash((int(seeds[state]), int(positions[row]))))
            probabilities = (logits[row].float() / (temperature if divides else 1)).softmax(0)
            chosen[row] = torch.multinomial(probabilities, 1, generator=generator)
    return chosen


@operator("int n_tokens, starts, states, done, history", "Tensor")
def get_prompt_logprobs_token_ids_cpu(n_tokens, starts, states, done, history):
    targets = torch.zeros(n_tokens, dtype=torch.int64)
    for state, tokens in requests(states, starts):
        following = history[state, done[state] + 1 :][: tokens.stop - tokens.start]
        targets[tokens][: len(following)] = following
    return targets


@operator(
    "logits, states, positions, n_allowed, allowed, n_biased, biased, biases, least_lengths, n_stops, restores, stops, "
    "bool checks"
)
def apply_logit_bias_cpu(
    logits, states, positions, n_allowed, allowed, n_biased, biased, biases, least_lengths, n_stops, restores, stops, _
):
    for row, state in enumerate(states.tolist()):
        if n_allowed[state]:
            is_allowed = torch.isin(torch.arange(logits.shape[1]), allowed[state, : n_allowed[state]])
            logits[row, ~is_allowed] = -torch.inf
        logits[row, biased[state, : n_biased[state]]] += biases[state, : n_biased[state]]
        if positions[row] + 1 < least_lengths[state]:
            logits[row, stops[state, : n_stops[state]]] = -torch.inf


def mix_experts(x, weights, chosen, gate_and_up, down):
    """`gate_and_up` and `down` take an expert's number and some rows."""
    out = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        rows, place = (chosen == expert).nonzero(as_tuple=True)
        gate, up = gate_and_up(expert, x[rows]).chunk(2, 1)
        out.index_add_(0, rows, (down(expert, F.silu(gate) * up) * weights[rows, place, None]).to(x.dtype))
    return out


@operator("weight, out, str instructions")
def prepack_moe_weight(weight, out, instructions):
    out.copy_(weight)


@operator("out, x, w13, w2, Tensor? b13, Tensor? b2, weights, chosen, bool weighed, str activation, str instructions")
def cpu_fused_moe(out, x, w13, w2, b13, b2, weights, chosen, weighed, activation, instructions):
    assert (b13, b2, weighed, activation) == (None, None, False, "silu")
    out.copy_(mix_experts(x, weights, chosen, lambda e, rows: rows @ w13[e].T, lambda e, rows: rows @ w2[e].T))
