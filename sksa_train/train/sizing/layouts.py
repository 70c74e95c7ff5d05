"""The layouts in which a job can run, and the best of those that fit a card."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from operator import ge

from sksa_train.errors import UserError
from sksa_train.train.planning.job import Job
from sksa_train.train.sizing.needs import Layout, Needs

# The rest of a card goes to CUDA, NCCL and the allocator's gaps.
USABLE_SHARE = 0.9


def recipe_layout(job: Job, world_size: int) -> Layout:
    parallel = job.recipe.parallel
    return Layout(job.data_parallel_size(world_size), parallel.cp, parallel.tp, parallel.zero, parallel.ep)


def _accepted(job: Job, world_size: int, max_tp: int) -> Iterator[Layout]:
    """By the trainer. Of a split's ZeRO stages the default comes first, and so wins a tie."""
    divisors = [n for n in range(1, world_size + 1) if world_size % n == 0]
    tps, eps = ([n for n in divisors if limit % n == 0] for limit in (max_tp, job.final_config.moe.experts or 1))
    for tp, cp, ep, zero in product(tps, divisors, eps, (2, 1, 3)):
        parallel = job.recipe.parallel.model_copy(update={"tp": tp, "cp": cp, "ep": ep, "zero": zero})
        with suppress(UserError):
            yield recipe_layout(replace(job, recipe=job.recipe.model_copy(update={"parallel": parallel})), world_size)


def _split(layout: Layout) -> tuple[int, int, int]:
    return layout.tp, layout.cp, layout.ep


def best_layouts(needs: Needs, world_size: int, ranks_per_node: int, card_bytes: float, count: int) -> list[Layout]:
    """Least traffic first: all do the same arithmetic. Each split comes with its best ZeRO stage that fits.
    Those that move rows to experts, or experts to rows, between nodes come last.

    Dry runs are slow, so the layout with the lowest bound on its traffic is always tried next.
    """
    stages, room = needs.job.stages, USABLE_SHARE * card_bytes
    for_zero = {
        layout: needs.per_update(partial(needs.zero_traffic, layout=layout))
        for layout in _accepted(needs.job, world_size, ranks_per_node)
        if all(sum(needs.state_memory(stage, layout)) <= room for stage in stages)
    }

    def is_far(layout: Layout) -> bool:
        gathers_experts = layout.zero == 3 and bool(needs.job.final_config.expert_layers)
        return (world_size if gathers_experts else layout.tp * layout.ep) > ranks_per_node

    bounds, exact, best = dict(for_zero), set(), dict[tuple[int, int, int], Layout]()
    while bounds and len(best) < count:
        layout = min(bounds, key=lambda x: (is_far(x), bounds[x]))
        if _split(layout) in best:
            del bounds[layout]
        elif layout in exact:
            best[_split(layout)] = layout
        elif all(sum(needs.memory(stage, layout)) <= room for stage in stages[::-1]):
            exact.add(layout)
            bounds[layout] = needs.mean_traffic(layout)
            # A finer split sends at least the activations that a coarser one does.
            for other in bounds.keys() - exact:
                if all(map(ge, _split(other), _split(layout))):
                    bounds[other] = max(bounds[other], for_zero[other] + bounds[layout] - for_zero[layout])
        else:
            del bounds[layout]
    return list(best.values())
