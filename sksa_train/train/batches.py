"""Each step's samples: which they are, which rank reads them, and what they count in all."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from sksa_train.data.builtin import BUILTIN
from sksa_train.data.dataset import Dataset, blend
from sksa_train.data.packing import NO_TARGET, Mixture, Phase, Sample
from sksa_train.model.attention.indexer_loss import count_kl_rows
from sksa_train.model.sequence.streams import starts_of
from sksa_train.parallel.zigzag import deal
from sksa_train.train.planning.job import Job, StagePlan
from sksa_train.train.sizing.flops import Work


class Pack(NamedTuple):
    """A micro-batch before it is sharded: documents end to end."""

    lengths: np.ndarray
    tokens: np.ndarray
    labels: np.ndarray
    sample_starts: Sequence[int] = (0,)  # the first document of each sample


class Counts(NamedTuple):
    """Rows of the whole step, on all ranks: every loss's denominator."""

    tokens: int
    targets: int
    kl_rows: dict[int, int]  # per indexed layer: rows that have a candidate


class Batch(NamedTuple):
    packs: list[Pack]  # this data-parallel rank's
    counts: Counts
    flops: float
    longest: int = 0  # of the whole step's documents


def corpus_prefix(job: Job, name: str) -> str:
    """Built-in text is tokenised into the run's folder, once per tokenizer."""
    if name not in BUILTIN:
        return name
    return str(Path(job.recipe.output_dir) / "data" / f"{name}-{xxhash.xxh32_hexdigest(str(job.tokenizer).encode())}")


class Batches:
    def __init__(self, job: Job, dp_rank: int, dp_size: int, bos_id: int | None = None) -> None:
        self.job, self.dp_rank, self.dp_size, self.bos_id = job, dp_rank, dp_size, bos_id
        self.skipped = sorted(job.recipe.data.skip)
        self.first_sample, phases, used = {}, [], 0
        for stage in job.stages:
            self.first_sample[stage.name], before = used, self._unskipped(used) if used else 0
            used += stage.spec.steps * stage.batch_size
            phases.append(Phase(self._unskipped(used) - before, stage.seq_len, stage.config.chunk_size))
        data = job.recipe.data
        self.corpora = {name: Dataset(corpus_prefix(job, name)) for name in (*data.train, *(data.held_out or ()))}
        self.samples = self._mixture(data.train, phases, job.recipe.seed)
        self.contents: dict[str, str] = {}  # each corpus's hash by its stamp, once the launch has checked them
        self._upcoming: Future[Batch] | None = None
        self._held_out: dict[str, Batch] = {}

    def _mixture(self, weights: Mapping[str, float], phases: Sequence[Phase], seed: int) -> Mixture:
        shares = blend((self.corpora[name], weight) for name, weight in weights.items())
        masked = self.job.recipe.data.mask_documents
        return Mixture(list(shares), list(shares.values()), phases, seed, masked, self.bos_id)

    def _unskipped(self, n: int) -> int:
        """The number of the nth sample that `data.skip` leaves in."""
        passed = 0
        for first, last in self.skipped:
            first = max(first, passed)
            if first <= n and first <= last:
                n, passed = n + last - first + 1, last + 1
        return n

    def from_step(self, stage: StagePlan, first_step: int) -> Iterator[tuple[int, Batch]]:
        """The rest of a stage. Each step's tokens are read while the one before it trains."""
        work = Work(stage)
        with ThreadPoolExecutor(1, "data") as reader:
            self._upcoming = reader.submit(self._batch, stage, first_step, work)
            for step in range(first_step, stage.last_step + 1):
                batch = self._upcoming.result()
                if step < stage.last_step:
                    self._upcoming = reader.submit(self._batch, stage, step + 1, work)
                yield step, batch

    @property
    def failed(self) -> bool:
        """Whether the next step's samples could not be read. The step before it can still be saved."""
        return self._upcoming is not None and self._upcoming.exception() is not None

    def raise_failure(self) -> None:
        if self._upcoming:
            self._upcoming.result()

    def sample_numbers(self, stage: StagePlan, step: int) -> list[int]:
        """As `data.skip` counts them."""
        first = self.first_sample[stage.name] + (step - stage.first_step) * stage.batch_size
        return [self._unskipped(n) for n in range(first, first + stage.batch_size)]

    def _batch(self, stage: StagePlan, step: int, work: Work) -> Batch:
        samples = [self.samples[n] for n in self.sample_numbers(stage, step)]
        costs = [work(sample.lengths) for sample in samples]
        ranks = deal(costs, [0] * self.dp_size, limit=len(samples) // self.dp_size)
        # Costliest first on every rank, so that ranks reach each gradient reduction together.
        mine = [samples[index] for index in np.argsort(costs, kind="stable")[::-1] if ranks[index] == self.dp_rank]
        size = self.job.recipe.micro_batch_size
        packs = [_pack(mine[start : start + size], stage) for start in range(0, len(mine), size)]
        return Batch(packs, _count(samples, stage), sum(costs), _longest(samples))

    def held_out(self, stage: StagePlan) -> Batch:
        """The same samples in every layout. Ranks that run out repeat one without its targets."""
        if stage.name not in self._held_out:
            self._held_out = {stage.name: self._read_held_out(stage)}
        return self._held_out[stage.name]

    def _read_held_out(self, stage: StagePlan) -> Batch:
        recipe = self.job.recipe
        assert recipe.data.held_out
        # Padded alike where they can be, so that stages of one length are measured on the same text.
        alignment = stage.config.chunk_size if stage.seq_len % self.job.alignment else self.job.alignment
        mixture = self._mixture(recipe.data.held_out, [Phase(recipe.eval.samples, stage.seq_len, alignment)], seed=0)
        samples = [mixture[n] for n in range(recipe.eval.samples)]
        packs = [_pack([sample], stage) for sample in samples[self.dp_rank :: self.dp_size]]
        if len(packs) * self.dp_size < len(samples):
            filler = _pack(samples[:1], stage)
            packs.append(filler._replace(labels=np.full_like(filler.labels, NO_TARGET)))
        return Batch(packs, _count(samples, stage), 0, _longest(samples))


def _pack(samples: Sequence[Sample], stage: StagePlan) -> Pack:
    parts = ((sample.lengths, *sample.read(stage.config.vocab_size)) for sample in samples)
    lengths, tokens, labels = map(np.concatenate, zip(*parts, strict=True))
    return Pack(lengths, tokens, labels, starts_of(np.array([len(x.lengths) for x in samples])).tolist())


def _longest(samples: Sequence[Sample]) -> int:
    return max(int(sample.lengths.max()) for sample in samples)


def _count(samples: Sequence[Sample], stage: StagePlan) -> Counts:
    lengths = np.concatenate([sample.lengths for sample in samples])
    kl_rows = {layer: count_kl_rows(lengths, indexer) for layer, indexer in stage.config.routed_layers.items()}
    return Counts(int(lengths.sum()), sum(sample.n_targets for sample in samples), kl_rows)
