import pytest
import torch
import torch.nn.functional as F

from sksa_train.ops import lm_loss
from sksa_train.ops.matmul import linear
from tests.ops.cases import assert_close, assert_same_with_gradients, in_fp64


@pytest.mark.parametrize(("ce_weight", "kl_weight"), [(1, 0), (0.5, 3), (0, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_slabs_with_a_padded_vocabulary_match_whole_logits(ce_weight, kl_weight, dtype, monkeypatch):
    monkeypatch.setitem(lm_loss._SLAB_LOGITS, "cpu", 1)
    torch.manual_seed(0)
    hidden, teacher, weight = (torch.randn(rows, 16).mul(0.5).to(dtype).requires_grad_() for rows in (300, 300, 64))
    labels = torch.randint(0, 53, (300,)).masked_fill(torch.rand(300) < 0.3, lm_loss.IGNORE)
    shard = lm_loss.VocabularyShard(0, 53, lambda x: x[None])
    result = lm_loss.vocabulary_losses(
        hidden, weight, labels, shard, ce_weight, teacher if kl_weight else None, kl_weight
    )

    exact = in_fp64(hidden, weight)
    student, target = ((x @ exact[1][:53].T).log_softmax(1) for x in (exact[0], teacher.double()))
    cross_entropy = F.nll_loss(student, labels, reduction="none")
    kl = F.kl_div(student, target.detach(), reduction="none", log_target=True)[labels >= 0].sum()
    assert_close(result.cross_entropy, cross_entropy, dtype)
    assert_close(result.kl, kl * bool(kl_weight), dtype)
    expected = ce_weight * cross_entropy.sum() + kl_weight * kl
    assert_same_with_gradients(result.weighted, (hidden, weight), expected, exact, dtype)


@pytest.mark.parametrize(("n_in", "n_out"), [(96, 700), (700, 96)])
def test_large_linear_layers_match_fp64(n_in, n_out):
    """Large enough for oneDNN, where the processor has it."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((301, n_in), (n_out, n_in), (n_out,))]
    exact = in_fp64(*inputs)
    assert_same_with_gradients(linear(*inputs), inputs, F.linear(*exact), exact)
