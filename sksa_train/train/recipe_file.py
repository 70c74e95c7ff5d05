"""Reading a recipe: YAML, the recipes that it extends, and dotted overrides."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError

from sksa_train.errors import UserError
from sksa_train.model.config import ConfigError
from sksa_train.train.recipe import Recipe

MAX_BYTES = 2**18
MAX_NODES = 50_000
MAX_DEPTH = 16

_PACKAGE = Path(__file__).parents[1]
# A wheel has the recipes inside the package, a checkout beside it.
BUNDLED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
_Schema = TypeVar("_Schema")


def bundled_recipes() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.yaml"))


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    tree = _read_with_bases(name, Path(), ())
    for override in overrides:
        apply_override(tree, override)
    return validated(Recipe, tree)


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, and documents that nest or expand without bound."""

    depth = nodes = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """Leaves to the schema what YAML 1.1 would guess at: 010 is not 8, and 1.10 can name a folder."""
        tag = super().resolve(kind, value, implicit)
        is_plain_integer = tag.endswith(":int") and re.fullmatch(r"-?(0|[1-9]\d{0,17})", value)
        guessed = tag.endswith((":int", ":float", ":timestamp")) and not is_plain_integer
        return self.DEFAULT_SCALAR_TAG if guessed else tag

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it nests deeper than {MAX_DEPTH} levels")
        is_alias, before = self.check_event(yaml.AliasEvent), self.nodes
        node: Any = super().compose_node(parent, index)
        if is_alias:
            self.nodes += getattr(node, "size", MAX_NODES)  # no size yet: it contains itself
        else:
            self.nodes += 1
            node.size = self.nodes - before
        if self.nodes > MAX_NODES:
            raise yaml.YAMLError(f"it holds more than {MAX_NODES} values")
        self.depth -= 1
        return node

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
        raise UserError(f"{where}{line}: not valid YAML ({error.problem})") from None
    except yaml.reader.ReaderError:
        raise UserError(f"{where} is not Unicode text; save it as UTF-8") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{where}: {error}") from None


def _read_with_bases(name: str, folder: Path, chain: tuple[Path, ...]) -> dict[str, Any]:
    places = (folder / Path(name).expanduser(), BUNDLED / f"{name}.yaml")
    path = next((place.resolve() for place in places if place.is_file()), None)
    if path is None:
        raise UserError(f"no recipe at {name!r}; name a YAML file or one of: {', '.join(bundled_recipes())}")
    if path in chain or len(chain) > MAX_DEPTH:
        raise UserError(f"{path}: `extends` goes round in a circle, or deeper than {MAX_DEPTH} files")
    with path.open("rb") as file:
        tree = _parse(file.read(MAX_BYTES + 1), str(path))
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold `key: value` lines")
    bases, inherited = tree.pop("extends", []), dict[str, Any]()
    for base in bases if isinstance(bases, list) else [bases]:
        inherited = merged(inherited, _read_with_bases(str(base), path.parent, (*chain, path)))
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
    is_pattern = re.search(r"\]\s*[*+]", text) and text.startswith("[")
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


def validated(schema: type[_Schema], tree: Mapping[str, Any], prefix: str = "") -> _Schema:
    """Raises one message, naming the key and the fix."""
    try:
        return TypeAdapter(schema).validate_python(tree)
    except ValidationError as error:
        # A misspelt key also makes the right one missing, and is the more useful to hear about.
        unknown = ("extra_forbidden", "unexpected_keyword_argument", "invalid_key")
        problem = min(error.errors(), key=lambda found: (found["type"] not in unknown, -len(found["loc"])))
    path, known = _locate(schema, tree, problem["loc"])
    key, cause = prefix + ".".join(path), problem.get("ctx", {}).get("error")
    if problem["type"] in unknown:
        close = difflib.get_close_matches(path[-1], known, 1)
        fix = f"did you mean `{close[0]}`?" if close else f"the keys here are {', '.join(known)}"
        raise UserError(f"{key} is not a recipe key; {fix}")
    if isinstance(cause, ConfigError):
        raise UserError(f"{key.rstrip('.')}.{cause.key} {cause.problem}")
    if problem["type"] == "missing":
        raise UserError(f"{key} is missing; add it to the recipe")
    raise UserError(
        f"{key} is {str(problem['input'])[:80]!r}; {cause or problem['msg'][0].lower() + problem['msg'][1:]}"
    )


def _keys_of(annotation: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield from ((name, info.annotation) for name, info in annotation.model_fields.items())
    elif is_dataclass(annotation):
        yield from ((item.name, item.type) for item in fields(annotation))
    else:
        for argument in get_args(annotation):
            yield from _keys_of(argument)


def _locate(schema: Any, tree: Any, location: Sequence[int | str]) -> tuple[list[str], list[str]]:
    """pydantic's location as the key that an override would use, and the keys known beside it."""
    path, known = [], dict[str, Any]()
    for part in location:
        if isinstance(tree, list) and isinstance(part, int) and part < len(tree):
            tree = tree[part]
            path.append(str(tree.get("name", part) if isinstance(tree, dict) else part))
        elif isinstance(tree, dict):
            known = dict(_keys_of(schema))
            tree, schema = tree.get(part), known.get(str(part))
            path.append(str(part))
    return path, list(known)
