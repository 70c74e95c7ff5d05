"""The layouts in which a job can run, and the best of those that fit a card."""

from collections.abc import Iterator
from dataclasses import replace

from sksa_train.errors import UserError
from sksa_train.train.job import Job
from sksa_train.train.sizing.needs import Layout, Needs

# The rest of a card goes to CUDA, NCCL and the allocator's gaps.
USABLE_SHARE = 0.9


def recipe_layout(job: Job, world_size: int) -> Layout:
    parallel = job.recipe.parallel
    return Layout(job.data_parallel_size(world_size), parallel.cp, parallel.tp, parallel.zero)


def _splits(job: Job, world_size: int, max_tp: int) -> Iterator[Layout]:
    """Those that the trainer accepts, by rising tp and then cp."""
    divisors = [n for n in range(1, world_size + 1) if world_size % n == 0]
    for tp in (n for n in divisors if max_tp % n == 0):
        for cp in divisors:
            parallel = job.recipe.parallel.model_copy(update={"tp": tp, "cp": cp})
            try:
                yield recipe_layout(
                    replace(job, recipe=job.recipe.model_copy(update={"parallel": parallel})), world_size
                )
            except UserError:
                continue


def best_layouts(needs: Needs, world_size: int, ranks_per_node: int, card_bytes: float, count: int) -> list[Layout]:
    """Least traffic first: all do the same arithmetic. Each split comes with its best ZeRO stage that fits."""
    traffic: dict[Layout, float] = {}
    for split in _splits(needs.job, world_size, ranks_per_node):
        # A finer split sends at least the activations that a coarser one does, which spares most dry runs.
        coarser = (layout for layout in traffic if layout.tp <= split.tp and layout.cp <= split.cp)
        floor = max((sum(needs.mean_traffic(layout)[:2]) for layout in coarser), default=0)
        if sum(sent <= floor for sent in traffic.values()) >= count:
            continue
        fitting = [
            layout
            for layout in (split._replace(zero=zero) for zero in (2, 1, 3))  # the default wins a tie
            if all(sum(needs.memory(stage, layout)) <= USABLE_SHARE * card_bytes for stage in needs.job.stages[::-1])
        ]
        if fitting:
            best = min(fitting, key=lambda layout: sum(needs.mean_traffic(layout)))
            traffic[best] = sum(needs.mean_traffic(best))
    return sorted(traffic, key=traffic.__getitem__)[:count]
