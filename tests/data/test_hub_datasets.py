import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlparse

import datasets
import pytest

from sksa_train.errors import UserError
from tests.data.corpora import documents_of
from tests.data.test_prepare import TEXTS, as_bytes, parquet, prepare, save

COMMIT = "1" * 40
REPOSITORY = {
    "README.md": b"---\nlicense: mit\n---\n# Ferry times\n",
    "notes.py": b"print('no document')",
    "data/train-00000-of-00002.parquet": parquet(text=TEXTS[:2]),
    "data/train-00001-of-00002.parquet": parquet(text=TEXTS[2:]),
    "data/test-00000-of-00001.parquet": parquet(text=["held out"]),
}


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def texts_of(*arguments):
    prepare(*arguments, "--overwrite")
    return documents_of("out/c")


def test_a_saved_dataset_is_its_shards_in_order():
    splits = {"train": TEXTS * 4, "test": ["held out"]}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": x}) for name, x in splits.items()})
    saved.save_to_disk("all/saved", num_shards={"train": 3, "test": 1})
    datasets.load_from_disk("all/saved").map(lambda row: {"text": "a cached result"})
    assert texts_of("all/saved") == texts_of("all/saved/train") == texts_of("all") == as_bytes(TEXTS * 4)
    assert texts_of("all/saved", "--split", "test") == as_bytes(["held out"])
    with pytest.raises(UserError, match="has no split 'dev'; choose one with --split: train, test"):
        texts_of("all/saved", "--split", "dev")


def test_a_repository_is_its_split_without_its_card():
    save({f"repo/{name}": content for name, content in REPOSITORY.items()})
    assert texts_of("repo") == as_bytes(TEXTS)
    assert texts_of("repo", "--split", "test") == as_bytes(["held out"])
    assert texts_of("repo", "--include", "*-00000-*") == as_bytes(TEXTS[:2])


def test_a_repository_with_several_subsets_asks_for_one():
    card = "---\nconfigs:\n" + "".join(f"- config_name: {x}\n  data_files: {x}.jsonl\n" for x in ("en", "fr")) + "---\n"
    save({"repo/README.md": card.encode(), "repo/en.jsonl": b'{"text": "yes"}', "repo/fr.jsonl": b'{"text": "oui"}'})
    assert texts_of("repo", "--subset", "fr") == as_bytes(["oui"])
    with pytest.raises(UserError, match=r"\['en', 'fr'\]\); choose one with --subset"):
        texts_of("repo")


def test_no_table_is_passed_over_and_no_held_out_one_slips_in():
    tables = {f"plain/{name}.jsonl": f'{{"text": "{name}"}}'.encode() for name in ("books", "dev-docs")}
    save(tables | {"plain/README.md": b"# Ours", "plain/LICENSE": b"MIT"})
    assert texts_of("plain") == as_bytes(["books", "dev-docs"])
    save({"plain/README.md": REPOSITORY["README.md"]})
    with pytest.raises(UserError, match=r"plain/books\.jsonl is in none of the splits"):
        texts_of("plain")
    save({f"repo/{name}": content for name, content in REPOSITORY.items()})
    with pytest.raises(UserError, match=r"repo/data has training data beside test-0"):
        texts_of("repo/data")
    assert texts_of("repo/data", "--split", "train") == as_bytes(TEXTS)
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk("saved")
    with pytest.raises(UserError, match="single saved split, which --split test cannot choose from"):
        texts_of("saved", "--split", "test")


def test_a_projects_readme_is_a_document():
    save({"code/README.md": b"# Ferries", "code/a.py": b"pass", "code/b.jsonl": b'{"text": "one"}'})
    assert texts_of("code") == as_bytes(["# Ferries", "pass", "one"])


class Hub(BaseHTTPRequestHandler):
    """The part of the hub's interface that finds and downloads the files of the dataset `ferry/times`."""

    def answer(self):
        url, entries = urlparse(self.path), [{"type": "directory", "path": "data", "oid": COMMIT}]
        entries += [{"type": "file", "path": name, "size": len(x), "oid": COMMIT} for name, x in REPOSITORY.items()]
        _, found, route = unquote(url.path).partition("datasets/ferry/times")
        kind, _, within = [*route.strip("/").split("/", 2), "", ""][:3]
        if not found or (kind in ("resolve", "tree") and within and within not in [x["path"] for x in entries]):
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound" if found else "RepoNotFound"})
        if kind == "resolve":
            self.server.fetched.add(within)
            return self.send(200, REPOSITORY[within], {"ETag": hashlib.sha1(REPOSITORY[within]).hexdigest()})
        if kind == "tree":
            is_deep = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
            inside = [x for x in entries if x["path"].startswith(within and f"{within}/")]
            content = [x for x in inside if is_deep or x["path"].rpartition("/")[0] == within]
        elif kind == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            content = [x for x in entries if x["path"] in asked]
        else:
            content = {"id": "ferry/times", "sha": COMMIT}
        self.send(200, json.dumps(content).encode(), {})

    def send(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


def test_a_dataset_on_the_hub_is_fetched_by_its_split(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.fetched = set()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        environment = {name: x for name, x in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
        environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-m", "sksa_train", "prepare", "--tokenizer", "bytes", "--output", "out/c"]
        found, missing = (
            subprocess.run([*command, name, "--overwrite"], env=environment, capture_output=True, text=True)
            for name in ("ferry/times", "ferry/typo")
        )
        hub.shutdown()
    assert found.returncode == 0, found.stderr
    assert documents_of("out/c") == as_bytes(TEXTS)
    assert hub.fetched == {name for name in REPOSITORY if "train" in name or name == "README.md"}
    assert "cannot read ferry/typo, which is no file, as a dataset on the hub" in missing.stderr
    assert "Traceback" not in missing.stderr
