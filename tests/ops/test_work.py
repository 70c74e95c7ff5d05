"""How much work the kernels do, counted in the interpreter and on the meta device."""

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from benchmarks.products import DIM, executed_pairs, key_union_factor
from benchmarks.timing import peak_tensor_bytes
from sksa_train.model.attention.patterns.pattern import dense_visibility
from sksa_train.model.attention.patterns.routed import candidates_for, sparse_visibility
from sksa_train.model.config import DsaConfig, SksaConfig
from sksa_train.model.sequence.view import View
from sksa_train.ops import dsa_indexer, dsa_kl_loss, sparse_attention
from sksa_train.ops.attention.function import attend
from sksa_train.ops.plan.twin import union_factor
from sksa_train.ops.runtime.interpreter import teach_bf16
from sksa_train.ops.runtime.launch import recording
from sksa_train.ops.runtime.probes import drifting_indexer
from sksa_train.ops.select.function import select_routes
from sksa_train.ops.visibility import Selection

CPU = torch.device("cpu")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter can count")


@pytest.fixture
def multiply_adds(monkeypatch):
    """Of the kernels' products, in one forward and backward."""
    teach_bf16()
    real, counts = InterpreterBuilder.create_dot, []

    def counted(builder, a, b, *rest):
        counts.append(a.data.size * b.data.shape[1])
        return real(builder, a, b, *rest)

    def count(n, heads, dim, attention):
        counts.clear()
        inputs = [torch.randn(n, x, dim, dtype=torch.bfloat16, requires_grad=True) for x in (heads, 1, 1)]
        attention(*inputs).sum().backward()
        return sum(counts)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", counted)
    return count


@interpreted
@pytest.mark.parametrize(("heads", "own"), [(1, SksaConfig(budget=32, local_window=24)), (3, DsaConfig(budget=16))])
def test_the_benchmark_counts_what_the_kernels_execute(heads, own, multiply_adds):
    view = View([400], 1, CPU)
    indexer = drifting_indexer(400, 400 // own.block_size, 2, 16, block_size=own.block_size)
    visibility = sparse_visibility(view, own, select_routes(indexer, candidates_for(view, own), own.top_k))
    executed = multiply_adds(400, heads, DIM, lambda *x: attend(*x, visibility, 0.1, "triton").out)
    assert executed == executed_pairs(visibility, 400, heads, 1) * DIM


@interpreted
def test_documents_that_keep_every_key_cost_the_products_of_dense_attention(multiply_adds):
    lengths, ends = [130, 20, 150], [130, 150, 300]
    query, key, weight = drifting_indexer(300, 300, 2, 16)
    with recording() as launches:
        indices = dsa_indexer(query[None], key[None, :, None], weight[None], ends, ends, 150, "triton")[0]
    assert not launches
    dense = dense_visibility(View(lengths, 1, CPU))
    ours = multiply_adds(300, 1, 16, lambda *x: sparse_attention(*x, indices, ends, ends, backend="triton"))
    assert ours == multiply_adds(300, 1, 16, lambda *x: attend(*x, dense, 0.1, "triton").out)


def test_buffers_follow_the_longest_document_and_not_the_pack():
    def widest_and_peak(n_documents):
        n, ends = 4096 * n_documents, [4096 * (x + 1) for x in range(n_documents)]
        query, key = (torch.empty(n, heads, 16, dtype=torch.bfloat16, device="meta") for heads in (2, 1))

        def run():
            indices, *flat = dsa_indexer(query[None], key[None], query[None, ..., 0], ends, ends, 64)
            sparse_attention(query, key, key, indices, ends, ends)
            dsa_kl_loss(query, key, *flat, None, ends, ends)

        with recording() as launches:
            peak = peak_tensor_bytes(run)[0]
        named = (dict(zip(x.kernel.arg_names, x.args, strict=False)) for x in launches)
        return max(x.get(size, 0) for x in named for size in ("capacity", "width")), peak

    (one, small), (many, large) = widest_and_peak(1), widest_and_peak(32)
    assert one == many <= 4096 + 128
    assert large <= 32 * small


def test_drifting_routes_overlap_as_smollm2s_do():
    """Its teacher has union factors of 5.2 by 128 queries and 4.6 to 5.1 by 64 keys; random routes have 16 and 9."""
    n, own = 131072, SksaConfig()
    rows = torch.arange(n).view(-1, 32, 128)[:, 16].flatten()
    indexer = drifting_indexer(len(rows), n // 4, own.heads, own.head_dim, block_size=4)
    candidates = candidates_for(View([n], 1, CPU), own).take(rows)
    selection = Selection(select_routes(indexer, candidates, own.top_k), candidates)
    assert 4.5 < key_union_factor(selection) < 5.2
    assert 4 < union_factor(selection, 128, n // 4) < 5.5
