"""The memory that the order of samples takes on all ranks of a node together.

    python -m benchmarks.data_memory [--ranks 8] [--documents 1000000 10000000]

Each rank is a process that opens the corpus and places 1,000 samples in each of two stages. The figure is the growth
of their proportional set sizes, which counts a page that they share once. It needs Linux, and 24 bytes of disk per
document. Tokens are not read: their pages are the system's file cache, whatever the order.
"""

import argparse
import multiprocessing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from sksa_train.data.corpus import Corpus, write_batches
from sksa_train.data.packing import Mixture, Phase

SAMPLES, BLOCK = 1000, 50_000


def write(prefix, n_documents):
    rng = np.random.default_rng(0)
    lengths = (rng.integers(1, 4, min(BLOCK, n_documents - first)) for first in range(0, n_documents, BLOCK))
    write_batches(prefix, ((np.ones(block.sum(), int), block) for block in lengths), 2)


def rank(prefix, pipe):
    pipe.send("started")
    pipe.recv()
    corpus = Corpus(prefix)
    mixture = Mixture([corpus], [1], [Phase(SAMPLES, 256), Phase(SAMPLES, 1024, 8)], 0)
    pipe.send((corpus.fingerprint, sum(len(mixture[n].sizes) for n in range(2 * SAMPLES))))
    pipe.recv()


def measure(prefix, n_ranks):
    """Bytes in all, and those that are not the mapped index."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(n_ranks)]
    ranks = [context.Process(target=rank, args=(str(prefix), theirs), daemon=True) for _, theirs in pipes]

    def in_use():
        maps = [found for process in ranks for found in psutil.Process(process.pid).memory_maps()]
        return np.array([sum(x.pss for x in maps), sum(x.pss for x in maps if not x.path.endswith(".idx"))])

    for process, (ours, _) in zip(ranks, pipes, strict=True):
        process.start()
        ours.recv()
    before = in_use()
    for ours, _ in pipes:
        ours.send("work")
        ours.recv()
    growth = in_use() - before
    for process, (ours, _) in zip(ranks, pipes, strict=True):
        ours.send("leave")
        process.join()
    return growth


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--documents", type=int, nargs="+", default=[10**6, 10**7])
    options = parser.parse_args()
    for n_documents in options.documents:
        with TemporaryDirectory() as folder:
            write(prefix := Path(folder, "corpus"), n_documents)
            total, own = measure(prefix, options.ranks) / 2**20
        print(f"{n_documents:,} documents on {options.ranks} ranks: {total:,.0f} MiB, of which {own:,.0f} are private")


if __name__ == "__main__":
    main()
