"""Sparse attention in MLA's absorbed form, at the published models' heads, as TFLOP/s of the pairs that are chosen."""

from functools import partial

import torch

from benchmarks.gpu.checks import worst_error
from benchmarks.gpu.table import Result, Rows, warm_times
from benchmarks.gpu.workload import Scale, Workload
from benchmarks.timing import kernel_times
from sksa_train.ops.attention.function import attend
from tests.ops import reference

_LATENT, _ROTARY = 512, 64
_MODELS = {"DeepSeek-V3.2": 128, "GLM-5": 64, "GLM-4.7-Flash": 20}
_CP = 16  # The rows are the last ones of a document that so many ranks share.
_SAMPLE = 8
_TARGETS = {"forward": 400, "backward": 250}  # TFLOP/s


def _attention(scale: Scale, heads: int, direction: str) -> Result:
    work, n, width = Workload(scale, scale.heads[-1], "DSA"), scale.tokens // _CP, _LATENT + _ROTARY
    visibility, normal = (
        work.visibility.take(slice(-n, None)),
        partial(torch.randn, device=scale.device, dtype=scale.dtype),
    )
    inputs = normal(n, heads, width, requires_grad=True), normal(scale.tokens, 1, width, requires_grad=True)
    forward = partial(attend, *inputs, _LATENT, visibility, width**-0.5, "triton")

    # Only the sampled rows get a gradient here, so the reference needs no others for the keys'.
    assert visibility.selection
    rows, routes = torch.linspace(0, n - 1, min(n, _SAMPLE)).long(), visibility.selection.routes
    query, key = (x.detach().double().requires_grad_() for x in (inputs[0][rows], inputs[1]))
    mask = torch.zeros(len(rows), len(key), dtype=torch.bool, device=scale.device).scatter_(
        1, routes[rows].long(), True
    )
    expected = reference.attention(
        query.flatten(0, 1)[:, None], key, key[..., :_LATENT], mask.repeat_interleave(heads, 0)
    )
    out, grad = forward().out, normal(n, heads, _LATENT)
    found = torch.autograd.grad(out[rows], inputs, grad[rows], retain_graph=True)
    wanted = torch.autograd.grad(expected, (query, key), grad[rows].double().view_as(expected))
    pairs = {"out": (out[rows], expected.view(len(rows), heads, -1)), "dQ": (found[0][rows], wanted[0])}
    error = worst_error(scale, pairs | {"dK": (found[1], wanted[1])})

    run = forward if direction == "forward" else partial(torch.autograd.grad, out, inputs, grad, retain_graph=True)
    # Going forward a pair takes one product of the key's width and one of the value's, and going back three and two.
    per_pair = 2 * (width + _LATENT if direction == "forward" else 3 * width + 2 * _LATENT)
    seconds = warm_times({"ours": run}, scale.repeats)["ours"]
    figures = {"ms": seconds * 1e3, "tflops": routes.numel() * heads * per_pair / seconds / 1e12}
    kernels = {name: x * 1e3 for name, x in kernel_times(run).items()}
    return figures | {"target": _TARGETS[direction] if heads >= 64 else None, "error": error, "kernel_ms": kernels}


def mla_rows(scale: Scale) -> Rows:
    for model, heads in _MODELS.items() if scale.device.type == "cuda" else [("a miniature", 2)]:
        for direction in _TARGETS:
            yield f"MLA {direction}: {model}, {heads} heads", partial(_attention, scale, heads, direction)
