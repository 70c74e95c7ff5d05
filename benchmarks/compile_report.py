"""Compile every Triton kernel ahead of time, with no GPU, and report what the compiler made.

The operators run on meta tensors, so the kernels get the very arguments that a real run gives them.

    python -m benchmarks.compile_report --arch 90 --shape published
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from sksa_train.ops.attention.function import attend, log_sum_exp
from sksa_train.ops.int8.function import int8_kernels_for
from sksa_train.ops.kl.function import indexer_kl
from sksa_train.ops.runtime.launch import Launch, recording
from sksa_train.ops.runtime.settings import Settings, trying
from sksa_train.ops.select.function import select_routes
from sksa_train.ops.step.function import step_attention, step_routes
from sksa_train.ops.step.pages import Pages
from sksa_train.ops.visibility import Candidates, Indexer, Selection, Teacher, Visibility

# The most that one block may use, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
HOT = "_tile_|teacher|index_|int8_|latent_"  # the kernels that multiply matrices


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    index_dim: int
    block_size: int
    top_k: int
    dtype: torch.dtype


SHAPES = {
    "published": Shape(16, 16, 128, 128, 4, 1024, torch.bfloat16),
    "published_gqa": Shape(32, 8, 128, 128, 4, 1024, torch.bfloat16),
    "dsa": Shape(32, 8, 128, 128, 1, 2048, torch.bfloat16),
    "widest": Shape(6, 2, 256, 256, 1, 100, torch.float16),
    "smollm2": Shape(9, 3, 64, 104, 1, 192, torch.bfloat16),
    "fp32": Shape(9, 3, 128, 128, 1, 8, torch.float32),
    "narrow": Shape(9, 3, 24, 6, 16, 8, torch.float32),
    "widest_fp32": Shape(2, 2, 256, 256, 1, 8, torch.float32),
}
# Heads and index heads: DeepSeek-V3.2, GLM-5, and GLM-4.7-Flash with the indexers that `convert` gives it.
LATENT_SHAPES = {
    "mla": (128, 64, torch.bfloat16),
    "mla_glm": (64, 32, torch.bfloat16),
    "mla_few": (20, 32, torch.bfloat16),
    "mla_fp32": (20, 32, torch.float32),
}
# Hidden and intermediate sizes, experts, and experts per row: Qwen3-30B-A3B, Mixtral-8x7B, and sizes that fit no tile.
INT8_SHAPES = {
    "int8": (2048, 768, 128, 8, torch.bfloat16),
    "int8_wide": (4096, 14336, 8, 2, torch.bfloat16),
    "int8_odd": (576, 100, 5, 3, torch.float32),
}


def run_operators(shape: Shape, n_tokens: int = 131072) -> None:
    """Every operator, forward and backward, as an S-KSA layer and a C-KSA layer call them."""

    def empty(*size: int, dtype: torch.dtype = shape.dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device="meta", requires_grad=dtype == shape.dtype)

    query, key = empty(n_tokens, shape.heads, shape.dim), empty(n_tokens, shape.kv_heads, shape.dim)
    index_key = empty(n_tokens // shape.block_size, shape.index_dim)
    indexer = Indexer(empty(n_tokens, 8, shape.index_dim), index_key, empty(n_tokens, 8))
    per_row, spans = empty(n_tokens, dtype=torch.int32), empty(n_tokens, 3, 2, dtype=torch.int32)
    candidates = Candidates(per_row, per_row, shape.block_size)
    routes = select_routes(indexer, candidates, shape.top_k, 2, "triton")
    window = spans[:, :1]
    by_spans = Visibility(spans, empty(3, dtype=torch.float32).detach())
    for visibility in (by_spans, Visibility(window, None, Selection(routes, candidates))):
        for deterministic in (False, True):
            out, lse = attend(query, key, key, visibility, 0.1, "triton", deterministic)
            out.backward(torch.empty_like(out))
    log_sum_exp(query, key, Visibility(window), 0.1, "triton")
    for covered in (None, routes):
        indexer_kl(Teacher(query, key, lse, 0.1), indexer, candidates, covered, "triton")

    # A decoding step of three sequences, on one array of keys and on pages of 16.
    for table in (None, empty(3, n_tokens // 48, dtype=torch.int32)):
        keys, index_keys = (x if table is None else x.unflatten(0, (-1, 16)) for x in (key, index_key))
        last = candidates.take(slice(3))
        routes = step_routes(
            Indexer(indexer.query[:3], index_keys, indexer.weight[:3]), last, shape.top_k, 2, "triton", table
        )
        visibility = Visibility(window[:3], None, Selection(routes, last))
        stored = keys if table is None else [Pages(keys, table)]
        step_attention(visibility, stored, "triton")(query[:3], stored, stored, visibility, 0.1)


def run_latent_operators(heads: int, index_heads: int, dtype: torch.dtype, n_tokens: int = 16384) -> None:
    """The same as an MLA layer with DSA calls them, on keys of 576 whose first 512 entries are the values."""
    with torch.device("meta"):
        query, key = (torch.empty(n_tokens, n, 576, dtype=dtype, requires_grad=True) for n in (heads, 1))
        index_query = torch.empty(n_tokens, index_heads, 128, dtype=dtype)
        indexer = Indexer(index_query, index_query[:, 0], torch.empty(n_tokens, index_heads))
        per_row, spans = torch.empty(n_tokens, dtype=torch.int32), torch.empty(n_tokens, 1, 2, dtype=torch.int32)
    candidates = Candidates(per_row, per_row)
    routes = select_routes(indexer, candidates, 2048, 0, "triton")
    visibility = Visibility(spans, None, Selection(routes, candidates), 2049)
    for deterministic in (False, True):
        out, lse = attend(query, key, 512, visibility, 0.1, "triton", deterministic)
        out.backward(torch.empty_like(out))
    log_sum_exp(query, key, Visibility(spans), 0.1, "triton")
    for covered in (None, routes):
        indexer_kl(Teacher(query, key, lse, 0.1), indexer, candidates, covered, "triton")
    last = visibility.take(slice(3))
    step_attention(last, key, "triton")(query[:3], key, 512, last, 0.1)


def run_int8_operators(hidden: int, intermediate: int, count: int, top_k: int, dtype: torch.dtype) -> None:
    """A prompt and a decoding step, through a projection and through experts; and a short prompt's projection."""

    def rounded(*size: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.empty(size, dtype=torch.int8), torch.empty(*size[:-1], 1)

    with torch.device("meta"):
        for n_rows in (16384, 1):
            x, gate = (torch.empty(n_rows, width, dtype=dtype) for width in (hidden, intermediate))
            kernels = int8_kernels_for("triton", x)
            kernels.norm_and_quantize(x, x, x[0], 1e-6)
            kernels.product(kernels.swiglu_and_quantize(gate, gate), rounded(hidden, intermediate), x[0], dtype)
            experts = kernels.top_experts(torch.empty(n_rows, count), top_k)
            stacked = rounded(count, 2 * intermediate, hidden), rounded(count, hidden, intermediate)
            kernels.mix_experts(kernels.quantize_rows(x), experts, experts.float(), *stacked, dtype)
        kernels.product(rounded(200, hidden), rounded(hidden, hidden), None, dtype)


def specialisations(launches: list[Launch], arch: int) -> dict[str, tuple[ASTSource, Any]]:
    """The distinct compilations that Triton's own launcher would ask for."""
    backend = make_backend(GPUTarget("cuda", arch, 32))
    binders, found = {}, {}
    for kernel, _, args, kwargs in launches:
        if kernel not in binders:
            binders[kernel] = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, special, options = binders[kernel](*args, **kwargs)
        if (key := f"{kernel.__name__} {special} {options}") not in found:
            options, signature, constants, attributes = kernel._pack_args(backend, kwargs, bound, special, options)
            found[key] = ASTSource(kernel, signature, constants, attributes), options
    return found


def _loops_are_pipelined(ttgir: str) -> bool:
    """Whether there are loops around a matrix product, and all fetch operands asynchronously."""
    loops = re.findall(r"^( +)[^\n]*scf\.for ([\s\S]*?)^\1\}", ttgir, re.MULTILINE)
    hot = [body for _, body in loops if re.search(r"tt\.dot|warp_group_dot|tc_gen5_mma", body)]
    return bool(hot) and all("async_copy_global_to_local" in body for body in hot)


def compile_and_inspect(source: ASTSource, options: Any, arch: int) -> dict[str, Any]:
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options.__dict__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        tool, wgmma = Path(triton.knobs.nvidia.cuobjdump.path), "wgmma" in compiled.asm["ptx"]
        command = [tool, "-res-usage", *["-sass"] * wgmma, cubin.name]
        usage = subprocess.check_output(command, text=True, env={"PATH": str(tool.parent)})
    products = re.findall(r"[HI]GMMA.*", usage)
    resources = {name: int(value) for name, value in re.findall(r"(REG|STACK):(\d+)", usage)}
    absent = [name for name, kind in source.signature.items() if kind == "constexpr"]
    return {
        "kernel": source.name,
        "without": [name for name in absent if name in ("V", "DK", "Grad", "Unions", "Readers", "Slots", "Unit")],
        "rows": source.constants.get((list(source.signature).index("ROWS"),)) if "ROWS" in source.signature else None,
        "registers": resources["REG"],
        "spilled": resources["STACK"],
        "shared": compiled.metadata.shared,
        "tensor_memory": getattr(compiled.metadata, "tmem_size", 0) or 0,
        "wgmma": wgmma and "mma.sync" not in compiled.asm["ptx"],  # for every product
        "int8_mma": bool(re.search(r"mma\S*(\.s32\.s8\.s8|kind::i8)", compiled.asm["ptx"])),
        # The assembler may wait for each instruction of a product, not only for the last.
        "serialised": wgmma and all("gsb0" in product for product in products),
        "atomics": sorted(set(re.findall(r"(?:atom|red)\S*\.add\S*?((?:\.v\d)?\.f32)", compiled.asm["ptx"]))),
        "pipelined": _loops_are_pipelined(compiled.asm["ttgir"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, nargs="+", choices=SHARED_MEMORY, default=[90])
    parser.add_argument(
        "--shape", nargs="+", choices=SHAPES | LATENT_SHAPES | INT8_SHAPES, default=["published", "int8"]
    )
    parser.add_argument("--kernel", default="", help="only kernels whose name matches this regular expression")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=ROWS,COLUMNS,WARPS,STAGES", help="try settings")
    arguments = parser.parse_args()
    trial = {name: Settings(*map(int, values.split(","))) for name, values in (x.split("=") for x in arguments.set)}
    for arch in arguments.arch:
        for name in arguments.shape:
            with recording(arch) as launches, trying(trial):
                if name in SHAPES:
                    run_operators(SHAPES[name])
                elif name in LATENT_SHAPES:
                    run_latent_operators(*LATENT_SHAPES[name])
                else:
                    run_int8_operators(*INT8_SHAPES[name])
            launches = [x for x in launches if re.search(arguments.kernel, x.kernel.__name__)]
            for source, options in specialisations(launches, arch).values():
                print(
                    json.dumps({"arch": arch, "shape": name} | compile_and_inspect(source, options, arch)), flush=True
                )


if __name__ == "__main__":
    main()
