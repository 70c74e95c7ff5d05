"""What a recipe may do but seldom means to, and what masked data teaches. `plan` and `train` each say it once."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice

import torch.distributed as dist

from sksa_train.data.dataset import Dataset, blend
from sksa_train.data.examples import Cutting
from sksa_train.train.planning.job import Job
from sksa_train.train.planning.learning import loss_onsets

HARMLESS_PASSES = 4
_MOST_LISTED = 8


def remarks(job: Job, datasets: Mapping[str, Dataset], passes: Mapping[str, float] | None = None) -> Iterator[str]:
    """`datasets` are the recipe's that can be read, by name. `passes` stands in for training data that cannot."""
    yield from _on_length(job)
    yield from _on_idle_losses(job)
    passes = passes or passes_over(job, datasets)
    if passes and passes[most := max(passes, key=passes.__getitem__)] > HARMLESS_PASSES:
        yield (
            f"the stages read {most} {passes[most]:,.1f} times over, so the model may learn it by heart; "
            "add data, lower its weight, or train fewer steps"
        )
    yield from _on_targets(job, datasets)
    yield from _on_held_out(job, datasets)
    yield from _on_profile(job)


def passes_over(job: Job, datasets: Mapping[str, Dataset]) -> dict[str, float]:
    """By corpus."""
    weights, tokens = job.recipe.data.train, sum(x.spec.steps * x.batch_size * x.seq_len for x in job.stages)
    if not weights.keys() <= datasets.keys():
        return {}
    shares = blend((datasets[name], weight) for name, weight in weights.items())
    return {corpus.prefix: float(share * tokens / corpus.n_tokens) for corpus, share in shares.items()}


def _on_targets(job: Job, datasets: Mapping[str, Dataset]) -> Iterator[str]:
    """For each corpus that has a loss mask, as far as a list is worth reading."""
    corpora = (corpus for name in job.recipe.data.train if name in datasets for corpus in datasets[name].shares)
    for corpus in islice((x for x in corpora if x.mask_file), _MOST_LISTED):
        if not corpus.has_examples:
            yield f"about {corpus.target_share:.0%} of the tokens of {corpus.prefix} are targets"
        for length in sorted({stage.seq_len for stage in job.stages if corpus.has_examples}):
            n_cut, n_without_targets, share = Cutting.of(corpus, length)
            yield f"{share:.1%} of the tokens of {corpus.prefix} are targets at seq_len {length:,}"
            if n_cut:
                yield (
                    f"{n_cut:,} of its {corpus.n_documents:,} examples are longer and lose their ends, which leaves "
                    f"{n_without_targets:,} without a target; the longest has {corpus.longest:,} tokens"
                )


def _on_length(job: Job) -> Iterator[str]:
    origin = job.init.config if job.init else job.stages[0].config
    stage = max(job.stages, key=lambda stage: stage.seq_len * (stage.config.rope == origin.rope))
    if stage.config.rope == origin.rope and stage.seq_len > origin.max_position_embeddings:
        yield (
            f"stage {stage.name} raises the model's length from {origin.max_position_embeddings:,} to seq_len "
            f"{stage.seq_len:,} and leaves RoPE unscaled, so the new positions are unknown to it; set model.rope to "
            "scale it, and train the backbone at that length"
        )


def _on_idle_losses(job: Job) -> Iterator[str]:
    for stage in job.stages:
        for loss, onset in loss_onsets(stage.spec, stage.config, stage.trained).items():
            if stage.seq_len <= onset.position:
                where = "" if math.isinf(onset.position) else f"at seq_len {stage.seq_len} "
                yield f"stages.{stage.name}.losses.{loss} trains nothing: {where}{onset.cause}"


def _on_profile(job: Job) -> Iterator[str]:
    profile, first = job.recipe.profile, job.kept.step + 1
    last = min(job.last_step, job.recipe.stop_after or job.last_step)
    if steps := [step for step in profile.steps if not first <= step <= last]:
        yield f"profile.steps {steps} will leave no trace, since this launch runs steps {first} to {last}"
    n_ranks = dist.get_world_size() if dist.is_initialized() else math.inf
    if profile.steps and (ranks := [rank for rank in profile.ranks if rank >= n_ranks]):
        yield f"profile.ranks {ranks} will leave no trace, since this launch has ranks 0 to {n_ranks - 1}"


def _on_held_out(job: Job, datasets: Mapping[str, Dataset]) -> Iterator[str]:
    data = job.recipe.data
    train, held_out = (
        [corpus for name in names if name in datasets for corpus in datasets[name].shares]
        for names in (data.train, data.held_out or ())
    )
    sizes = {corpus.n_tokens for corpus in held_out}
    trained_on = {corpus.fingerprint for corpus in train if corpus.n_tokens in sizes}
    both = [name for name in data.held_out or () if name in data.train]
    if both := both or [corpus.prefix for corpus in held_out if trained_on and corpus.fingerprint in trained_on]:
        yield f"data.held_out has {both[0]}, which is also training data, so the held-out loss will be too low"
