"""`sksa-train plan`."""

from typing import Annotated

import typer

from sksa_train.cli.arguments import Overrides, RecipeName


def plan(
    recipe: RecipeName,
    overrides: Overrides = None,
    world_size: Annotated[int, typer.Option(min=1, max=2**16, help="GPUs in all.")] = 1,
    card_gib: Annotated[float, typer.Option(min=0, help="The memory of one GPU.")] = 80,
    gpus_per_node: Annotated[int, typer.Option(min=1, help="Tensor parallelism stays within a node.")] = 8,
) -> None:
    """Show a recipe's stages, its memory and traffic per GPU, and the layouts that fit. Trains nothing."""
    from sksa_train.recipe.loading import load_recipe
    from sksa_train.train.planning.job import plan_job

    job = plan_job(load_recipe(recipe, overrides or []))

    from sksa_train.cli.plan_report import plan_report

    for section in plan_report(job, world_size, card_gib * 2**30, gpus_per_node):
        print(section, end="\n\n", flush=True)
