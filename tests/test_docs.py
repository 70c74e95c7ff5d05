"""The manual, as far as reading it shows. tests/cli/test_manual.py runs its offline commands."""

import re
import runpy
from dataclasses import is_dataclass
from typing import ClassVar, get_args, get_origin, get_type_hints

import pytest
from typer.main import get_command

from sksa_train.cli.app import app
from sksa_train.data import mixture_list, records
from sksa_train.model import per_layer, sections
from sksa_train.model.config import ModelConfig
from sksa_train.recipe import loading
from sksa_train.recipe.loading import load_recipe
from sksa_train.recipe.schema import MAX_STAGES, Recipe
from tests.manual import DOCS, PAGES, blocks, commands


def test_the_recipe_reference_is_current():
    generator = runpy.run_path(str(DOCS / "make_reference.py"))
    assert generator["PAGE"].read_text() == generator["reference"](), "run `python docs/make_reference.py`"


def keys_of(section, path):
    """With inherited ones, from the classes themselves and not from their JSON schema."""
    for key in getattr(section, "model_fields", None) or section.__dataclass_fields__:
        hint = get_type_hints(section)[key]
        inner = [x for x in (hint, *get_args(hint)) if is_dataclass(x) or hasattr(x, "model_fields")]
        if inner:
            yield from keys_of(inner[0], f"{path}{key}.{'NAME.' * (key == 'stages')}")
        elif ClassVar not in (hint, get_origin(hint)):
            yield path.replace("sliding_rope", "rope") + key


def test_the_recipe_reference_explains_every_key():
    listed = set()
    for section in (DOCS / "recipe-reference.md").read_text().split("\n## ")[1:]:
        path = "" if section.startswith("Top") else f"{section.split('`')[1]}."
        listed |= {path + key for key in re.findall(r"^\| `(\w+)` \|.*\| \S.* \|$", section, re.MULTILINE)}
    assert {*keys_of(Recipe, ""), *keys_of(ModelConfig, "model.")} - listed == set()


def test_the_operators_example_runs():
    names = {}
    exec(blocks(DOCS / "operators.md", "python")[0], names)
    assert names["out"].shape == names["query"].grad.shape


def test_the_architectures_worked_example_holds():
    (example,) = blocks(DOCS / "architecture.md", "python")
    assert "assert" in example
    exec(example, {})


def test_the_example_recipes_load(tmp_path):
    examples = blocks(DOCS / "recipes.md", "yaml")
    assert examples
    for text in examples:
        (tmp_path / "mine.yaml").write_text(text)
        assert load_recipe(str(tmp_path / "mine.yaml")).stages[-1].attention == "sparse"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_real_options_recipes_and_keys(page):
    program = get_command(app)
    for name, *arguments in commands(page):
        given = program.commands[name].make_context(name, arguments).params
        if name == "launch":
            name, *arguments = given["command"]
            given = program.commands[name].make_context(name, arguments).params
        if recipe := given.get("recipe"):
            is_placeholder = recipe in ("RECIPE", "recipe.yaml")
            assert load_recipe("smoke" if is_placeholder else recipe, given["overrides"] or ()).stages


@pytest.mark.parametrize(
    ("row", "figures"),
    [
        ("A recipe file", [loading.MAX_BYTES >> 10, loading.MAX_DEPTH, loading.MAX_NODES]),
        ("`extends`", [loading.MAX_FILES]),
        ("Stages", [MAX_STAGES]),
        ("A layer pattern", [per_layer.MAX_PATTERN_CHARACTERS, per_layer.MAX_NESTING, per_layer.MAX_LAYERS]),
        ("A vocabulary", [sections.MAX_WIDTH]),
        ("Experts", [sections.MAX_EXPERTS]),
        ("`seq_len`", [sections.MAX_POSITIONS]),
        ("A head", [sections.WIDEST_HEAD]),
        ("MLA's latent", [sections.WIDEST_LATENT, sections.WIDEST_TAIL]),
        ("A recurrent head", [sections.WIDEST_HEAD]),
        ("A line of JSON Lines", [records.MAX_RECORD_BYTES >> 20]),
        ("A mixture list", [mixture_list.MAX_LIST_BYTES >> 20, mixture_list.MAX_CORPORA]),
    ],
)
def test_the_stated_limits_are_the_real_ones(row, figures):
    (line,) = (line for line in (DOCS / "limits.md").read_text().splitlines() if line.startswith(f"| {row}"))
    assert [int(x) for x in re.findall(r"\b\d+", line.replace(",", ""))][: len(figures)] == figures
