"""`sksa-train check`."""

from typing import TYPE_CHECKING, Annotated

import typer

from sksa_train.cli.arguments import Overrides, RecipeName
from sksa_train.cli.tables import duration, size, table

if TYPE_CHECKING:
    from sksa_train.train.trial import TrialResult


def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=2, help="Updates per stage. The first is not timed.")] = 4,
) -> None:
    """Try a recipe for a few steps, launched like `train`, and report its memory and duration."""
    from sksa_train.recipe.loading import load_recipe
    from sksa_train.train.planning.job import plan_job

    job = plan_job(load_recipe(recipe, overrides or []))

    import torch.distributed as dist

    from sksa_train.train.trial import run_trial

    result = run_trial(job, steps)
    dist.destroy_process_group()
    if result:
        _report(result)


def _report(result: "TrialResult") -> None:
    if groups := result.collectives:
        rates = ([group, *(f"{size(rate)}/s" for rate in found.values())] for group, found in groups.items())
        print("\nCollectives: values right; sent by the slowest rank")
        print(table(["group", *next(iter(groups.values()))], rates))
    rows, expected, longest = [], 0.0, 0.0
    for stage, memory, longest_step, usual_step in result.stages:
        steps = stage.spec.steps
        expected, longest = expected + steps * usual_step, longest + steps * longest_step
        rows.append([stage.name, size(memory), *map(duration, (longest_step, usual_step, steps * usual_step))])
    print("\nStages\n" + table(["stage", "peak memory", "longest step", "usual step", "expected"], rows))
    print(f"\nlargest checkpoint: {size(result.checkpoint_bytes)}, saved in about {duration(result.save_seconds)}")
    print("resume: gives the unbroken run's losses")
    print(f"expected duration: {duration(expected)}, or {duration(longest)} if every document had the full length")
    print("check passed")
