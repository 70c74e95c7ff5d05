"""The compiled operators of vLLM's Gated DeltaNet on a CPU, token by token. vLLM's own code finds their states."""

import torch
import torch.nn.functional as F

from vllm_test_platform.operators import operator, requests


def _recur(q, k, v, g, beta, states, slots, starts, offsets=None, copies=None):
    """On [1, tokens, heads, ...]. After `offsets` of its tokens, a request's state is also kept in its `copies`."""
    q, k = (x[0].float().repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    out = torch.zeros_like(v)
    for request, (slot, tokens) in enumerate(requests(slots, starts)):
        state = states[slot].float()
        for t in range(tokens.start, tokens.stop):
            state = state * g[0, t, :, None, None].exp()
            error = v[0, t] - torch.einsum("hk,hkv->hv", k[t], state)
            state = state + torch.einsum("h,hk,hv->hkv", beta[0, t].float(), k[t], error)
            out[0, t] = torch.einsum("hk,hkv->hv", q[t], state) * k.shape[2] ** -0.5
            if offsets is not None and offsets[request] == t + 1 - tokens.start:
                states[copies[request]] = state
        states[slot] = state
    return out


@operator("log_rate, a, b, shift", "(Tensor, Tensor)")
def fused_gdn_gating_cpu(log_rate, a, b, shift):
    return (-log_rate.float().exp() * F.softplus(a.float() + shift))[None], b.sigmoid()[None]


@operator("log_rate, shift, q, k, v, a, b, states, slots, starts, bool norms, float beta, float limit", "Tensor")
def fused_sigmoid_gating_delta_rule_update_cpu(log_rate, shift, q, k, v, a, b, states, slots, starts, *_):
    return _recur(q, k, v, *fused_gdn_gating_cpu(log_rate, a, b, shift), states, slots, starts).transpose(0, 1)


@operator(
    "q, k, v, g, beta, states, bool final, starts, bool head_first, bool norms, slots, float eps, Tensor? offsets, "
    "Tensor? copies",
    "(Tensor, Tensor)",
)
def chunk_gated_delta_rule_cpu(q, k, v, g, beta, states, final, starts, head_first, norms, slots, eps, offsets, copies):
    return _recur(q, k, v, g, beta, states, slots, starts, offsets, copies), states.new_empty(0)


@operator("x, states, taps, Tensor? bias, str? activation, Tensor? slots, Tensor? starts, int unused", "Tensor")
def causal_conv1d_update_cpu_vec(x, states, taps, bias, activation, slots, starts, unused):
    assert (bias, activation, starts) == (None, "silu", None)
    window = torch.cat([states[slots], x[..., None]], 2)
    states[slots] = window[..., 1:]
    return F.silu((window * taps).sum(2))


def take_fp32_too():
    """vLLM's entry insists on bf16 for its compiled operators, and on newer CPUs asks for two more of them."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

    def core(
        qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor, name: LayerNameType
    ) -> None:
        context = get_forward_context()
        layer = context.no_compile_layers[_resolve_layer_name(name)]
        if context.attn_metadata:
            gdn_attention._cpu_gdn_attention_nonspec(
                layer, context.attn_metadata[layer.prefix], qkv, b, a, core_attn_out
            )

    torch.cpu._is_avx512_bf16_supported = lambda: False
    gdn_attention.cpu_gdn_attention_core = core
