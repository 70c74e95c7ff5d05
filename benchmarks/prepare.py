"""`prepare` beside the tokenizer's own batch speed, and its peak memory at two corpus sizes.

    python -m benchmarks.prepare [--tokenizer NAME] [--megabytes 10]

The text is Python's standard library, as whole files (long documents) and as paragraphs (short ones).
"""

import argparse
import json
import sysconfig
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.timing import best_times, command_cost
from sksa_train.data.inputs import find_inputs
from sksa_train.data.prepare import prepare_corpus
from sksa_train.data.tokenizer import Encoder, load_tokenizer

BATCH = 1000


def source_files(megabytes):
    texts, size = [], 0
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        wanted = size < megabytes * 1e6 and "site-packages" not in path.parts
        if wanted and (text := path.read_text("utf-8", "ignore").strip()):
            texts.append(text)
            size += len(text)
    return texts


def paragraphs(texts):
    return [paragraph for text in texts for paragraph in text.split("\n\n") if paragraph]


def megabytes_of(texts):
    return sum(len(text.encode()) for text in texts) / 1e6


def save(path, texts, copies=1):
    table = pa.table({"text": texts})
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".csv":
        pyarrow.csv.write_csv(table, path)
    elif path.suffix == ".arrow":
        with pa.ipc.new_stream(path, table.schema) as out:
            out.write_table(table, BATCH)
    elif path.suffix == ".json":
        path.write_text(json.dumps(table.to_pylist()))
    elif path.suffix:
        with pa.output_stream(path) as out:
            for _ in range(copies):
                out.write("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    else:
        path.mkdir()
        for number, text in enumerate(texts):
            (path / f"{number}.txt").write_text(text, "utf-8")
    return path


def report_memory(name, texts, scratch):
    print("| Text, MB | Documents | Whole command, s | Peak memory, MiB |\n|---|---|---|---|")
    for copies in (1, 10):
        path = save(scratch / "copies.jsonl", texts, copies)
        cost = command_cost("prepare", path, "--tokenizer", name, "--output", scratch / "out", "--overwrite")
        size = f"{megabytes_of(texts) * copies:.0f} | {len(texts) * copies:,}"
        print(f"| {size} | {cost.seconds:.1f} | {cost.peak_bytes / 2**20:.0f} |", flush=True)


def report_speed(name, cases, scratch):
    tokenizer = load_tokenizer(name)
    # The library's fastest call, on text that is already in memory. Its results are not even read.
    bare = partial(Encoder(tokenizer).backend.encode_batch_fast, add_special_tokens=False)
    usual = partial(tokenizer, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def in_batches(encode, texts):
        for first in range(0, len(texts), BATCH):
            encode(texts[first : first + BATCH])

    print("\n| Input | MB/s | Over `encode_batch_fast` | Over `tokenizer(texts)` |\n|---|---|---|---|")
    for texts, names in cases:
        work = {"bare": partial(in_batches, bare, texts), "usual": partial(in_batches, usual, texts)}
        for file in names:
            files = find_inputs([save(scratch / file, texts)])
            work[file] = partial(prepare_corpus, files, "text", tokenizer, scratch / "out")
        seconds = best_times(work, repeats=2)
        for file in names:
            rates = [value / seconds[file] for value in (megabytes_of(texts), seconds["bare"], seconds["usual"])]
            print(f"| {file} | " + " | ".join(f"{rate:.2f}" for rate in rates) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=float, default=10)
    options = parser.parse_args()
    long = source_files(options.megabytes)
    short = paragraphs(long)
    with TemporaryDirectory() as scratch:
        report_memory(options.tokenizer, short, Path(scratch))
        cases = [
            (
                long,
                [
                    "long.jsonl",
                    "long.jsonl.gz",
                    "long.parquet",
                    "long_text_files",
                    "long.arrow",
                    "long.json",
                    "long.csv",
                ],
            ),
            (short, ["short.jsonl", "short.parquet", "short.arrow", "short.json", "short.csv"]),
        ]
        report_speed(options.tokenizer, cases, Path(scratch))


if __name__ == "__main__":
    main()
