"""A picture of a run's curves."""

from contextlib import suppress
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from sksa_train.errors import UserError
from sksa_train.train.logging.metrics import read_metrics
from sksa_train.train.run_folder import CURVES

_PANELS = {
    "LM loss": ("lm_loss", "held_out_loss_dense", "held_out_loss_sparse"),
    "Indexer KL": ("kl_loss",),
    "Routes against the dense teacher": ("captured_mass", "oracle_mass", "recall"),
    "Distillation": ("distill_logits_loss", "distill_attention_loss", "compress_loss"),
    "Expert load, 1 if even": ("balance_loss", "busiest_expert"),
}


def draw_curves(run: Path) -> Path:
    lines = read_metrics(run)
    stages = [list(group) for _, group in groupby(lines, lambda line: line["stage"])]
    logged = {key for line in lines for key in line}
    panels = {title: [key for key in keys if key in logged] for title, keys in _PANELS.items() if logged & set(keys)}
    figure = Figure((4.4 * len(panels), 3.6), layout="constrained")
    for axes, (title, keys) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for colour, key in enumerate(keys):
            style = {"held_out_loss_dense": "o", "held_out_loss_sparse": "x"}.get(key, "-")
            drawn = [[line for line in stage if line.get(key) is not None] for stage in stages]
            for index, points in enumerate(filter(None, drawn)):
                steps, values = [line["step"] for line in points], [line[key] for line in points]
                axes.plot(steps, values, f"C{colour}{style}", label=None if index else key.replace("_", " "))
        for stage in stages:
            axes.axvline(stage[0]["step"], color="0.85", zorder=0)
            where = axes.get_xaxis_transform()
            axes.text(stage[0]["step"], 0.02, f" {stage[0]['stage']}", transform=where, color="0.4", size=8)
        axes.set(title=title, xlabel="step")
        axes.legend(fontsize=8)
    try:
        figure.savefig(run / CURVES, dpi=110)
    except OSError as error:
        with suppress(OSError):
            (run / CURVES).unlink()
        raise UserError(
            f"the run is complete, but {run / CURVES} cannot be written ({error.strerror}); the same command draws it"
        ) from None
    return run / CURVES
