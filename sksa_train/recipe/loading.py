"""Reading a recipe: YAML, the recipes that it extends, and dotted overrides."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from sksa_train.errors import UserError
from sksa_train.recipe.schema import Recipe
from sksa_train.recipe.validation import validated

MAX_BYTES = 2**18
MAX_NODES = 50_000
MAX_DEPTH = 16
MAX_FILES = 64  # a file counts each time that it is extended

_PACKAGE = Path(__file__).parents[1]
# A wheel has the recipes inside the package, a checkout beside it.
BUNDLED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
# In the indentation or after a key, where it looks like a space but YAML takes it for a letter.
_NO_BREAK_SPACE = re.compile(rb"^[ -]*(\w+:)?\xc2\xa0", re.MULTILINE)
_YAML_FIXES = {
    "'`'": "remove the Markdown fence",
    "'\\t'": "indent with spaces, not tabs",
    "alias": "put quotes round a layer pattern, or a key or value that starts with *",
    "double-quoted scalar": "close the quotes, and write a path with forward slashes",
    "mapping values are not allowed": "check its indentation, and that each colon before it is followed by a space",
    "could not find expected ':'": "write the line before it as `key: value`, with a space after the colon",
    "<document start>": "a recipe is one section of `key: value` lines; text to train on goes to `sksa-train prepare`",
}


def bundled_recipes() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.yaml"))


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    tree = _read_with_bases(name, Path(), (), [])
    for override in overrides:
        apply_override(tree, override)
    return validated(Recipe, tree)


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, and documents that nest or expand without bound."""

    depth = deepest = nodes = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """Leaves to the schema what YAML 1.1 would guess at: 010 is not 8, and 1.10 can name a folder."""
        tag = super().resolve(kind, value, implicit)
        is_plain_integer = tag.endswith(":int") and re.fullmatch(r"-?(0|[1-9]\d{0,17})", value)
        guessed = tag.endswith((":int", ":float", ":timestamp")) and not is_plain_integer
        return self.DEFAULT_SCALAR_TAG if guessed else tag

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, before, deepest_outside = self.check_event(yaml.AliasEvent), self.nodes, self.deepest
        self.depth += 1
        self._reach(self.depth)
        node: Any = super().compose_node(parent, index)
        if is_alias:
            self.nodes += getattr(node, "size", MAX_NODES)  # no size yet: it contains itself
            self._reach(self.depth + getattr(node, "height", 0))
        else:
            self.nodes += 1
            node.size, node.height = self.nodes - before, self.deepest - self.depth
        if self.nodes > MAX_NODES:
            raise yaml.YAMLError(f"it holds more than {MAX_NODES} values")
        self.depth, self.deepest = self.depth - 1, max(self.deepest, deepest_outside)
        return node

    def _reach(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it nests deeper than {MAX_DEPTH} levels")
        self.deepest = depth

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key `{key.value}`; remove one")
            seen.add(str(key.value))
        return node


def _parse(text: str | bytes, where: str) -> Any:
    if len(text) > MAX_BYTES:
        raise UserError(f"{where[:80]} is larger than {MAX_BYTES // 1024} KiB, too large for a recipe")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = next((f"; {fix}" for sign, fix in _YAML_FIXES.items() if sign in f"{error.context} {error.problem}"), "")
        raise UserError(f"{where}{line}: not valid YAML ({error.problem}){fix}") from None
    except yaml.reader.ReaderError:
        raise UserError(f"{where} is not Unicode text; save it as UTF-8") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{where}: {error}") from None
    except (LookupError, AttributeError):  # PyYAML's answer to `!!bool x`
        raise UserError(f"{where}: a value does not fit its `!!` tag; remove the tag") from None


def _find(name: str, folder: Path, is_base: bool) -> Path:
    places = [folder / os.path.expanduser(name), BUNDLED / f"{name}.yaml"]  # noqa: PTH111 (Path raises on ~typo)
    if is_base:  # a copy of a bundled recipe still finds the files that were beside it
        places.append(BUNDLED / name)
    for place in filter(os.path.isfile, places):
        return place.resolve()
    raise UserError(f"no recipe at {name!r}; name a YAML file or one of: {', '.join(bundled_recipes())}")


def _read_with_bases(name: str, folder: Path, chain: tuple[Path, ...], read: list[Path]) -> dict[str, Any]:
    read.append(path := _find(name, folder, bool(chain)))
    if path in chain:
        raise UserError(f"{chain[-1]}: `extends` goes round in a circle, back to {path}; remove that one")
    if len(read) > MAX_FILES:
        raise UserError(f"{read[0]}: `extends` reads more than {MAX_FILES} files; merge some")
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror})") from None
    if found := _NO_BREAK_SPACE.search(content):
        line = content.count(b"\n", 0, found.end()) + 1
        raise UserError(f"{path}, line {line} has a no-break space, as copying from a web page leaves; type it again")
    if not isinstance(tree := _parse(content, str(path)), dict):
        raise UserError(f"{path} must hold `key: value` lines")
    bases, inherited = tree.pop("extends", None) or [], dict[str, Any]()
    for base in bases if isinstance(bases, list) else [bases]:
        inherited = merged(inherited, _read_with_bases(str(base), path.parent, (*chain, path), read))
    return merged(inherited, tree)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A copy with sections merged key by key. Lists and mixtures of corpora are replaced whole.

    Inherited stages can also be changed one by one, by giving `stages` as a section of their names.
    """
    result = {key: _copied(value) for key, value in base.items()}
    for key, value in changes.items():
        old, path = result.get(key), f"{prefix}{key}"
        if isinstance(old, dict) and isinstance(value, dict) and path not in ("data.train", "data.held_out"):
            result[key] = merged(old, value, f"{path}.")
        elif path == "stages" and isinstance(old, list) and isinstance(value, dict):
            for name, stage_changes in value.items():
                for stage in _children(old, str(name), f"stages.{name}"):
                    if not isinstance(stage, dict) or not isinstance(stage_changes, dict):
                        raise UserError(f"stages.{name} must hold `key: value` lines")
                    stage.update(merged(stage, stage_changes))
        else:
            result[key] = _copied(value)
    return result


def _copied(value: Any) -> Any:
    """Unlike `deepcopy`, it separates the uses of a YAML anchor, so an override changes only one."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value


def apply_override(tree: dict[str, Any], override: str) -> None:
    """`a.b=value`, with a YAML value. A stage goes by its name, its index, or `*` for all."""
    key, equals, text = override.partition("=")
    *parents, last = path = key.split(".")
    if not equals or not all(path) or len(path) > MAX_DEPTH:
        raise UserError(f"{override[:80]!r} is not an override; write key=value, such as parallel.cp=2")
    # Anything but a list, a section, a quoted string or one word is text: a name, or a layer pattern.
    is_pattern = re.match(r"\[[^{'\"]*\]\s*[*+]", text)
    is_yaml = re.fullmatch(r"[\w~-]*|[\[{'\"].*", text, re.DOTALL) and not is_pattern
    value = _parse(text, key) if is_yaml else text
    nodes: list[Any] = [tree]
    for part in parents:
        nodes = [child for node in nodes for child in _children(node, part, key)]
    for node in nodes:
        if not isinstance(node, dict):
            raise UserError(f"{key}: {'.'.join(parents)} is not a section; set it as a whole")
        node[last] = _copied(value)


def _children(node: Any, part: str, key: str) -> list[Any]:
    if isinstance(node, dict):
        if node.get(part) is None:
            node[part] = {}
        return [node[part]]
    if not isinstance(node, list):
        raise UserError(f"{key}: what comes before `{part}` is not a section")
    names = [str(item.get("name")) if isinstance(item, dict) else str(index) for index, item in enumerate(node)]
    chosen = [item for index, item in enumerate(node) if part in ("*", str(index), names[index])]
    if not chosen:
        raise UserError(f"{key}: there is no `{part}`; use one of {', '.join(names)}, or * for all")
    return chosen
