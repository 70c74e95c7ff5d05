from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sksa_train
from sksa_train.hf.export.writer import export_model
from sksa_train.hf.sources import open_source

CASES = sorted(path.parent for path in Path(__file__).parent.glob("conformance/*/config.json"))
every_case = pytest.mark.parametrize("case", CASES, ids=lambda path: path.name)


def assert_conforms(model, case, device="cpu", **options):
    expected = load_file(case / "expected.safetensors")
    with torch.no_grad():
        out = model(expected.pop("input_ids").to(device), return_routes=True, **options)
    torch.testing.assert_close(out.logits.cpu(), expected.pop("logits"), rtol=0, atol=2e-4)
    torch.testing.assert_close({f"routes.{n}": x.cpu() for n, x in out.routes.items()}, expected, rtol=0, atol=0)


def test_all_cases_are_here():
    assert len(CASES) == 8


@every_case
def test_logits_and_routes(case, backend, device):
    assert_conforms(sksa_train.load_model(case, device=device), case, device, backend=backend)


@every_case
def test_an_export_holds_the_published_tensors(case, tmp_path):
    export_model(open_source(case), tmp_path / "out")
    (shard,) = (tmp_path / "out").glob("model-*.safetensors")
    torch.testing.assert_close(load_file(shard), load_file(case / "model.safetensors"), rtol=0, atol=0)
    assert_conforms(sksa_train.load_model(tmp_path / "out"), case)
