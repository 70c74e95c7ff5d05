"""Time each kernel under a few settings, and keep the fastest that give right results."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from triton.runtime.errors import OutOfResources

from benchmarks.gpu.checks import check_attention, check_kl
from benchmarks.gpu.int8 import Pair
from benchmarks.gpu.table import Result, Rows, teacher_of, warm_times
from benchmarks.gpu.workload import TINY, Scale, Workload
from sksa_train.ops.attention.launcher import TritonAttention
from sksa_train.ops.kl.function import indexer_kl
from sksa_train.ops.runtime.launch import TUNED_VERSION, Settings, architecture, default_settings, trying, tuned_file

# Besides the defaults. In order of the kernels' share of a step, in case time runs out.
CANDIDATES = {
    "sparse_dkv": [(32, 64, 4, 4), (64, 64, 4, 2), (64, 128, 8, 2)],
    "sparse_dq": [(128, 64, 8, 2), (64, 64, 4, 2)],
    "sparse_forward": [(128, 128, 8, 2), (64, 64, 4, 3)],
    "span_dkv": [(64, 128, 8, 3), (32, 64, 4, 3)],
    "span_dq": [(128, 64, 8, 4), (64, 64, 4, 2)],
    "span_forward": [(128, 128, 8, 2), (64, 64, 4, 3)],
    "teacher": [(128, 128, 8, 3), (128, 64, 8, 3)],
    "index_scores": [(128, 64, 8, 2)],
    "index_dq": [(128, 128, 8, 2)],
    "index_dk": [(128, 64, 4, 3)],
    "int8_product": [(128, 256, 8, 4), (128, 128, 8, 3), (128, 128, 4, 3)],
    "int8_experts": [(128, 256, 8, 3), (64, 256, 8, 3)],
}
_WORTHWHILE = 0.99  # a smaller gain may be noise


def _trial(name: str, scale: Scale) -> tuple[Callable[[], object], Callable[[], float]]:
    """What to time for this kernel, plans included, and the check of its results."""
    if name.startswith("int8"):
        pair = Pair(scale, experts=name == "int8_experts", layers=1)
        block = partial(pair.feed_forward, pair.int8)
        return block, partial(pair.check, block)
    work = Workload(scale, scale.heads[0], "C-KSA" if name.startswith("span") else "S-KSA")
    if not name.startswith(("span", "sparse")):
        teacher = teacher_of(work, sparse=False)
        run = partial(indexer_kl, teacher, work.indexer, work.candidates, None, "triton")
        return run, partial(check_kl, work, teacher, None)
    inputs = [x.detach() for x in work.inputs]
    planned = partial(TritonAttention, work.visibility, *inputs[:2])
    results = planned().forward(*inputs, work.softmax_scale)

    def attention() -> object:
        if name.endswith("forward"):
            return planned().forward(*inputs, work.softmax_scale)
        return planned().backward(*inputs, *results, work.grad, work.softmax_scale)

    return attention, partial(check_attention, work, work.attend)


def _times(name: str, scale: Scale, run: Callable[[], object]) -> dict[Settings, float]:
    """The default's comes first. Settings that do not fit this GPU are left out."""
    default, times = default_settings(architecture(scale.device))[name], {}
    others = [Settings(*x) for x in CANDIDATES[name] if x != default]
    for settings in [default, *(others[:1] if scale is TINY else others)]:
        with suppress(OutOfResources), trying({name: settings}):
            times[settings] = warm_times({name: run}, scale.repeats)[name]
    return times


def compile_candidates(scale: Scale, name: str) -> Result:
    """On a short input, since no kernel is compiled for a length."""
    short = scale._replace(tokens=min(scale.tokens, 8192), repeats=1)
    _times(name, short, _trial(name, short)[0])
    return {}


def _tune(name: str, scale: Scale, folder: Path) -> Result:
    run, check = _trial(name, scale)
    arch, times = architecture(scale.device), _times(name, scale, run)
    default = default_settings(arch)[name]
    best = min(times, key=lambda x: times[x] * (_WORTHWHILE if x == default else 1))
    with trying({name: best}):
        error = check()

    path = tuned_file(folder, arch)
    settings = json.loads(path.read_bytes())["settings"] if path.exists() else {}
    device = torch.cuda.get_device_name(scale.device) if scale.device.type == "cuda" else "interpreter"
    content = {"version": TUNED_VERSION, "device": device, "settings": settings | {name: best._asdict()}}
    folder.mkdir(parents=True, exist_ok=True)
    # Renamed into place, because this process may be ended at any time.
    path.with_suffix(".new").write_text(json.dumps(content, indent=1) + "\n")
    path.with_suffix(".new").replace(path)
    tried = {",".join(map(str, x)): seconds * 1e3 for x, seconds in times.items()}
    return {"ms": times[best] * 1e3, "best": best, "tried": tried, "error": error}


def sweep_rows(scale: Scale, folder: Path) -> Rows:
    return ((f"Tuning {name}", partial(_tune, name, scale, folder)) for name in CANDIDATES)
