import pytest
import torch

from sksa_train.ops.experts.grouped import Dispatch, grouped_linear
from tests.ops.cases import assert_close


@pytest.mark.parametrize(
    ("sizes", "n_in", "n_out"),
    [([3, 0, 1, 9, 0], 16, 8), ([0, 5, 2], 7, 13), ([0, 401, 0, 1, 230], 256, 384)],
    ids=["small", "unaligned", "large enough for oneDNN"],
)
def test_grouped_products_and_their_gradients_match_fp64(sizes, n_in, n_out, device):
    torch.manual_seed(0)
    exact = [torch.randn(shape).double().requires_grad_() for shape in ((sum(sizes), n_in), (len(sizes), n_out, n_in))]
    x, weight = (y.detach().to(device, torch.float32).requires_grad_() for y in exact)
    expected = torch.cat([rows @ matrix.T for rows, matrix in zip(exact[0].split(sizes), exact[1], strict=True)])
    actual = grouped_linear(x, weight, torch.tensor(sizes, device=device).cumsum(0).int())
    assert_close(actual, expected)
    for loss in (torch.sum, lambda y: y.sin().sum()):  # a sum's gradient has strides of 0
        found = torch.autograd.grad(loss(actual), (x, weight), retain_graph=True)
        for pair in zip(found, torch.autograd.grad(loss(expected), exact, retain_graph=True), strict=True):
            assert_close(*pair)


def test_a_dispatch_keeps_rows_in_order_and_leaves_out_empty_slots(device):
    dispatch = Dispatch(torch.tensor([[2, 0], [3, 3], [3, 2], [0, 3]], device=device), 3, n_slots=4)
    x = torch.tensor([[1.0], [2], [4], [8]], device=device, requires_grad=True)
    slots = dispatch.expand(x)
    assert (dispatch.ends.tolist(), slots.flatten().tolist()) == ([2, 2, 4], [1, 8, 1, 4])
    total = dispatch.add_up(slots * torch.arange(1, 5, device=device)[:, None])
    assert total.flatten().tolist() == [4, 0, 16, 16]
    assert torch.autograd.grad(total.sum(), x)[0].flatten().tolist() == [4, 0, 4, 2]


def test_a_rows_slots_add_up_in_fp32(device):
    dispatch = Dispatch(torch.arange(5, device=device)[None], 5)
    slots = torch.tensor([256, 1, 1, 1, 1], dtype=torch.bfloat16, device=device)[:, None].repeat(1, 8)
    assert dispatch.add_up(slots).tolist() == [[260] * 8]
