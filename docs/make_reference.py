"""Writes recipe-reference.md from the typed recipe and model config: `python docs/make_reference.py`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sksa_train.model.config import ModelConfig
from sksa_train.model.sections import IndexerConfig
from sksa_train.recipe.schema import Recipe

PAGE = Path(__file__).with_name("recipe-reference.md")
HEADER = """# Recipe reference

Every key, generated from the typed config by `docs/make_reference.py`. [Recipes](recipes.md) explains how they fit.
"""
# pydantic gives a dataclass's inherited fields no description.
_INHERITED = TypeAdapter(IndexerConfig).json_schema()["properties"]


def _sections(schema: dict[str, Any], definitions: dict[str, Any], path: str) -> Iterator[str]:
    rows, nested = [], []
    for key, stated in schema["properties"].items():
        entry = _INHERITED.get(key, {}) | stated if path in ("model.sksa.", "model.dsa.") else stated
        forms = (entry, entry.get("items", {}), *entry.get("anyOf", ()))
        reference = next((form["$ref"] for form in forms if "$ref" in form), "")
        if (section := definitions.get(reference.rpartition("/")[2])) and section not in (x for x, _ in nested):
            nested.append((section, f"{path}{key}{'.NAME' * ('items' in entry)}."))
        if "description" in entry:
            default = "required" if key in schema.get("required", ()) else f"`{json.dumps(entry.get('default'))}`"
            choices = f" One of {', '.join(f'`{x}`' for x in entry['enum'])}." if "enum" in entry else ""
            meaning = " ".join(entry["description"].split())
            rows.append(f"| `{key}` | {'' if reference else default} | {meaning}{choices} |\n")
    title = f"`{path[:-1]}`" if path else "Top level"
    yield f"## {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"
    for section, section_path in nested:
        yield from _sections(section, definitions, section_path)


def reference() -> str:
    schemas = {path: TypeAdapter(kind).json_schema() for path, kind in (("", Recipe), ("model.", ModelConfig))}
    return "\n".join([HEADER, *(text for path, x in schemas.items() for text in _sections(x, x["$defs"], path))])


if __name__ == "__main__":
    PAGE.write_text(reference())
