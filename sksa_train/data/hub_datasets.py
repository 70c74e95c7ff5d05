"""The files of a Hugging Face dataset: one that `save_to_disk` wrote, a repository's folder, or one on the hub."""

import json
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sksa_train.errors import UserError

_CARD = "README.md"
_SAVED, _SAVED_SPLITS = "state.json", "dataset_dict.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Part(NamedTuple):
    """Which part of a dataset to read. None is its default: the default subset, and `train` or the only split."""

    split: str | None = None
    subset: str | None = None

    def of(self, splits: Collection[str], name: object) -> str:
        split = self.split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise UserError(f"{name} has no split {split!r}; choose one with --split: {', '.join(splits)}")
        return split


def saved_files(folder: Path, part: Part) -> list[Path] | None:
    """None if `save_to_disk` did not write the folder."""
    try:
        if (folder / _SAVED_SPLITS).is_file():
            return saved_files(
                folder / part.of(json.loads((folder / _SAVED_SPLITS).read_bytes())["splits"], folder), Part()
            )
        if (folder / _SAVED).is_file() and (folder / "dataset_info.json").is_file():
            state = json.loads((folder / _SAVED).read_bytes())
            if part.split not in (None, folder.name, state.get("_split")):
                raise UserError(f"{folder} is a single saved split, which --split {part.split} cannot choose from")
            return [folder / file["filename"] for file in state["_data_files"]]
    except (KeyError, TypeError, json.JSONDecodeError):
        raise UserError(f"{folder} is a saved dataset whose list of files is damaged; save it again") from None
    return None


def _card(folder: Path) -> str:
    return (folder / _CARD).read_text("utf-8-sig", "replace") if (folder / _CARD).is_file() else ""


def has_card_header(folder: Path) -> bool:
    return _card(folder).startswith("---")


def could_be_on_hub(path: Path) -> bool:
    """A mistyped path into a folder that exists is no business of the hub's."""
    return bool(_HUB_NAME.fullmatch(str(path))) and not path.parent.exists()


def repository_files(name: Path, part: Part, tables: Collection[Path] = ()) -> list[Path]:
    """As `load_dataset` chooses them, among a folder's `tables`. Those on the hub are downloaded into its cache."""
    import datasets
    import huggingface_hub as hub
    from datasets.data_files import FILES_TO_IGNORE

    # It would also ask another service about the dataset, and report the use.
    datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        source = str(name.resolve() if name.exists() else name)
        by_split = datasets.load_dataset_builder(source, part.subset).config.data_files
        files = by_split[part.of(list(map(str, by_split)), name)]
        if name.exists():
            # Unless the card lists them, the splits are guessed from the files' names, and others are passed over.
            known = {Path(file).resolve() for split in by_split.values() for file in split}
            passed_over = [x for x in tables if x.resolve() not in known and x.name not in FILES_TO_IGNORE]
            if passed_over and "data_files" not in _card(name):
                raise UserError(
                    f"{passed_over[0]} is in none of the splits that its folder has; name the files to read"
                )
            return list(map(Path, files))
        places: Any = map(hub.HfFileSystem().resolve_path, files)
        download = partial(hub.hf_hub_download, repo_type="dataset")
        return [Path(download(x.repo_id, x.path_in_repo, revision=x.revision)) for x in places]
    except UserError:
        raise
    except Exception as error:  # The two libraries' errors share no narrower class.
        reason = " ".join(str(error).partition("Example of usage")[0].split())
        hint = "; choose one with --subset" if re.search("Config name is missing|BuilderConfig", reason) else ""
        what = f"the dataset in {name}" if name.exists() else f"{name}, which is no file, as a dataset on the hub"
        raise UserError(f"cannot read {what} ({reason}){hint}") from None
