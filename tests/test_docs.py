import re
import runpy
from pathlib import Path

import pytest

from sksa_train.train.recipe_file import load_recipe

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert found
    return found


def test_the_recipe_reference_is_current():
    generator = runpy.run_path(str(DOCS / "make_reference.py"))
    assert generator["PAGE"].read_text() == generator["reference"](), "run `python docs/make_reference.py`"


def test_the_operators_example_runs():
    names = {}
    exec(blocks("operators.md", "python")[0], names)
    assert names["out"].shape == names["query"].grad.shape


def test_the_example_recipes_load(tmp_path):
    for text in blocks("recipes.md", "yaml"):
        (tmp_path / "mine.yaml").write_text(text)
        assert load_recipe(str(tmp_path / "mine.yaml")).stages[-1].attention == "sparse"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
