"""Reading a corpus whole, to hash it and to find what is wrong in it. Blocks are independent, so ranks share them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sksa_train.data.corpus import Corpus
from sksa_train.data.files import BLOCK_BYTES, File, block_hash, joined_hash
from sksa_train.errors import UserError

_HOLE_BITS = (12, 20)  # 4 KiB to 1 MiB


class Findings(NamedTuple):
    """In one block."""

    hash: bytes
    extremes: tuple[int, ...] = ()  # of its ids, or its mask's values
    hole: int | None = None  # the byte at which a long run of zeros starts


def blocks_of(corpus: Corpus) -> list[tuple[File, int]]:
    return [(file, number) for file in corpus.files for number in range(file.n_blocks)]


def survey(corpus: Corpus, file: File, number: int) -> Findings:
    block = file.block(number)
    if file is not corpus.token_file and file is not corpus.mask_file:
        return Findings(block_hash(block))
    values = block.view(corpus.dtype)
    # A copy that was cut short leaves zeros. Text has no run of them that is a MiB, or an eighth of its file.
    size = 2 ** int(np.clip(file.size.bit_length() - 3, *_HOLE_BITS))
    empty = np.flatnonzero(~block[: len(block) // size * size].view("u8").reshape(-1, size // 8).any(1))
    hole = number * BLOCK_BYTES + int(empty[0]) * size if len(empty) else None
    return Findings(block_hash(block), (int(values.min()), int(values.max())), hole)


def content_hash(corpus: Corpus, findings: Sequence[Findings], vocab_size: int) -> str:
    """From the findings of `blocks_of`, in order. Refuses a corpus that is damaged, or not for this model."""
    rest, manifest = iter(findings), corpus.manifest
    by_file = {file: [next(rest) for _ in range(file.n_blocks)] for file in corpus.files}
    hashes = {file: joined_hash(found.hash for found in blocks) for file, blocks in by_file.items()}
    recorded = (manifest.tokens_hash, manifest.index_hash, manifest.mask_hash) if manifest else (None, None)
    for file, expected in zip(corpus.files, recorded, strict=False):
        if expected and hashes[file] != expected:
            raise UserError(
                f"{file.name} is not as it was prepared: its hash is {hashes[file]}, and was {expected}; "
                "copy it again, or prepare the corpus again"
            )
    tokens = by_file[corpus.token_file]
    corpus.check_ids(np.array([found.extremes for found in tokens], object), vocab_size)
    holes = [found.hole for found in tokens if found.hole is not None]
    if holes and not recorded[0] and not corpus.mask_file:
        raise UserError(
            f"{corpus.token_file.name} has a long run of zeros at byte {holes[0]:,}, as an unfinished copy leaves; "
            "copy it again or, if they are padding, add a loss mask"
        )
    if corpus.mask_file:
        corpus.check_mask(np.array([found.extremes for found in by_file[corpus.mask_file]], object))
    return joined_hash(part.encode() for part in (corpus.dtype.name, *hashes.values()))


def verify(corpus: Corpus, vocab_size: int) -> str:
    """`content_hash`, in one process."""
    return content_hash(corpus, [survey(corpus, *block) for block in blocks_of(corpus)], vocab_size)
