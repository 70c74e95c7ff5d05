"""`sksa-train train`."""

from pathlib import Path

from sksa_train.cli.arguments import Overrides, RecipeName


def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train a recipe's stages and export the result. The same command again resumes."""
    from sksa_train.recipe.loading import load_recipe
    from sksa_train.train.planning.job import plan_job

    job = plan_job(load_recipe(recipe, overrides or []))

    import torch.distributed as dist

    from sksa_train.train import trainer

    finished = trainer.train(job)
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    if finished and is_first:
        _summarise(Path(job.recipe.output_dir))


def _summarise(run: Path) -> None:
    from sksa_train.evaluate.curves import draw_curves
    from sksa_train.train.logging.metrics import read_metrics
    from sksa_train.train.run_folder import EXPORT

    print()
    if lines := read_metrics(run):
        for kind in ("sparse", "dense"):
            if (loss := lines[-1].get(f"held_out_loss_{kind}")) is not None:
                print(f"held-out loss, {kind} attention: {loss:.4f}")
        print(f"curves: {draw_curves(run)}")
    if (run / EXPORT).exists():
        print(f"export: {run / EXPORT}")
