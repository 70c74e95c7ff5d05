import math

import pytest
import torch

from sksa_train.ops.attention.step import StepAttention
from sksa_train.ops.visibility import Candidates, Selection, Visibility


@pytest.mark.parametrize("with_routes", [False, True])
@pytest.mark.parametrize("group_size", [32, 128])
def test_a_bias_is_not_rounded_to_bf16(group_size, with_routes):
    """One meta entry weighs as much as the G tokens beside it, so values of 1 and -1 cancel."""
    spans = torch.tensor([[[int(with_routes), group_size], [group_size, group_size + 1]]])
    first_key = Selection(torch.tensor([[0, -1]]), Candidates(torch.tensor([0]), torch.tensor([2])))
    visibility = Visibility(spans, torch.tensor([0, math.log(group_size)]), first_key if with_routes else None)
    value = torch.ones(group_size + 1, 1, 8, dtype=torch.bfloat16)
    value[-1] = -1
    attend = StepAttention(visibility, len(value), value.dtype)
    out = attend(value[:1], torch.zeros_like(value), value, visibility, 1.0)
    assert out.abs().max() < 1e-4
