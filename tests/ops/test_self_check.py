from dataclasses import replace

import pytest
import torch

from sksa_train.errors import UserError
from sksa_train.model.config import ModelConfig, MoeConfig, SksaConfig, SummaryConfig
from sksa_train.model.context import ForwardContext, RowSample
from sksa_train.model.decoder import CausalLM
from sksa_train.model.sequence.view import View
from sksa_train.ops.attention import launcher as attention_triton
from sksa_train.ops.experts import grouped
from sksa_train.ops.kl import launcher as kl_triton
from sksa_train.ops.runtime.launch import launch, recording
from sksa_train.ops.runtime.self_check import HeadShape, IndexShape, KernelMismatch, SelfCheck
from sksa_train.ops.runtime.settings import architecture
from sksa_train.ops.select import launcher as select_triton
from sksa_train.train.startup.kernel_check import check_kernels, kernel_variants

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.bfloat16
CONFIG = ModelConfig(
    vocab_size=16,
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=3,
    num_attention_heads=1,
    num_key_value_heads=1,
    head_dim=16,
    max_position_embeddings=1024,
    layers=("full", "cksa", "sksa"),
    summary=SummaryConfig(window_chunks=2, group_size=4),
    sksa=SksaConfig(budget=32, local_window=16, heads=2, head_dim=16, query_rank=8, rope_dim=8),
)
HEADS, INDEX = HeadShape(1, 1, 16), IndexShape(1, 16, 2, 4, 1, "max")


def variants(launches):
    return {(x.kernel, str(x.options), tuple(a is None for a in x.args)) for x in launches}


@pytest.mark.parametrize("deterministic", [False, True])
def test_right_kernels_pass_and_all_that_the_model_launches_are_covered(deterministic):
    state = torch.get_rng_state()
    with recording() as checked:
        check_kernels(kernel_variants([CONFIG]), DEVICE, DTYPE, deterministic)
    assert torch.equal(state, torch.get_rng_state())

    with torch.device("meta"):
        decoder = CausalLM(CONFIG, dtype=DTYPE).model
    view = View([80, 48], 8, torch.device("meta"))
    with recording(architecture(DEVICE)) as used:
        for sparse, stride in ((False, 1), (False, 4), (True, 1)):
            run = ForwardContext(view, sparse=sparse, deterministic=deterministic, kl=True, kl_sample=RowSample(stride))
            decoder(torch.zeros(128, dtype=torch.long, device="meta"), run, decoder.new_states())[0].sum().backward()
    assert variants(used) == variants(checked)
    adds_atomically = [x for x in used if x.kernel.__name__ == "query_tile_kernel" and x.args[3] is not None]
    assert bool(adds_atomically) != deterministic


def spoil(monkeypatch, module, kernel_name, output, change):
    def spoiled(kernel, grid, *args, **options):
        launch(kernel, grid, *args, **options)
        if kernel.__name__ == kernel_name:
            change(args[kernel.arg_names.index(output)])

    monkeypatch.setattr(module, "launch", spoiled)


def test_a_wrong_gradient_stops_the_run(monkeypatch):
    spoil(monkeypatch, attention_triton, "query_tile_kernel", "DK", lambda x: x is None or x.mul_(1.05))
    with pytest.raises(UserError, match=r"attention .* disagree .* the error in the dK is 0.05.*make gpu-check"):
        check_kernels(kernel_variants([CONFIG]), DEVICE, DTYPE)


def test_a_gradient_for_an_idle_expert_stops_the_run(monkeypatch):
    config, real = replace(CONFIG, layers="dense", moe=MoeConfig(experts=2, intermediate_size=8)), grouped._products
    check_kernels(kernel_variants([config]), DEVICE, DTYPE)
    monkeypatch.setattr(grouped, "_products", lambda a, b, ends: real(a, b, ends) + (a.dtype == DTYPE and b.dim() == 2))
    with pytest.raises(UserError, match=r"experts' products .* the error in the dW"):
        check_kernels(kernel_variants([config]), DEVICE, DTYPE)


def test_routes_that_lie_under_a_tiles_windows_are_checked(monkeypatch):
    real = attention_triton.route_bits

    def without_the_near_keys(slab, per_word):
        bits = real(slab, per_word)
        bits[:, : attention_triton.NEAR_KEYS // INDEX.block_size // per_word] = 0
        return bits

    monkeypatch.setattr(attention_triton, "route_bits", without_the_near_keys)
    with pytest.raises(KernelMismatch):
        SelfCheck(DEVICE, DTYPE).attention(HEADS, 1, False, INDEX)


def test_one_wrong_route_is_found(monkeypatch):
    spoil(monkeypatch, select_triton, "top_k_kernel", "Routes", lambda x: x[-1, -1].add_(1))
    with pytest.raises(KernelMismatch, match="routes"):
        SelfCheck(DEVICE, DTYPE).selection(INDEX)


def test_nan_is_a_mismatch(monkeypatch):
    spoil(monkeypatch, kl_triton, "index_dq_kernel", "DW", lambda x: x[0, 0].fill_(torch.nan))
    with pytest.raises(KernelMismatch, match="dW is nan"):
        SelfCheck(DEVICE, DTYPE).kl(HEADS, INDEX, sparse=True)
