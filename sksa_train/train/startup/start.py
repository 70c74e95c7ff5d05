"""Where a launch starts: the run's newest intact checkpoint, another run's, the `init` model, or the seed."""

from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from sksa_train.checkpoint.pieces import Piece
from sksa_train.checkpoint.store import CHECKPOINTS, MANIFEST, Checkpoint, newest_intact
from sksa_train.errors import UserError
from sksa_train.hf.sources import CheckpointSource, HuggingFaceSource, Source
from sksa_train.model.sections import MAX_POSITIONS
from sksa_train.model.tensors import tensor_specs
from sksa_train.parallel.mesh import from_all_ranks, host_group
from sksa_train.parallel.rank_zero import on_rank_zero, say
from sksa_train.train import run_folder
from sksa_train.train.batches import Batches
from sksa_train.train.engine import Engine
from sksa_train.train.planning.job import Job
from sksa_train.train.startup.identity import differences, require_same_run, tuning, weights_hash
from sksa_train.train.startup.new_weights import starting_value


class Start(NamedTuple):
    source: Source | None  # of the weights
    step: int = 0  # updates that they have had
    skipped: int = 0  # how many of the last were skipped
    learned_from: int = 0  # the longest document in an update of that step's stage that moved the weights
    branched_at: str | None = None  # the `weights_hash` of the checkpoint that the run branched from


def find_start(job: Job, batches: Batches) -> Start:
    """Called by every rank. They share the reading of checksums, and all get the same answer."""
    own = newest_intact(Path(job.recipe.output_dir) / CHECKPOINTS, _set_aside, host_group())
    checkpoint = own or _branching_point(job.recipe.branch_from)
    if checkpoint is None:
        if isinstance(job.init, CheckpointSource):
            _verify(job.init.checkpoint, "init")
        return Start(job.init)
    on_rank_zero(lambda: require_same_run(job, batches, checkpoint, is_own=own is not None))
    state, step = checkpoint.state, checkpoint.state["step"]
    say(f"continuing from step {step} of {checkpoint.folder}")
    for change in differences(state["tuning"], tuning(job, step)):
        say(f"  {change}")
    for key, value in job.kept.unusual.items():
        say(f"  {key} is left out, and stays {value}")
    if checkpoint.version == 1 and step < job.last_step:
        say("  its data goes on in this release's new order, so some text may come again, and some not in this epoch")
    # Version 1 knows only whether any update was applied.
    learned_from = state.get("learned_from", MAX_POSITIONS if state["adam_updates"] else 0)
    branched_at = state.get("branched_at") if own else weights_hash(checkpoint)
    return Start(CheckpointSource(checkpoint), step, state["skipped"], learned_from, branched_at)


def _set_aside(checkpoint: Checkpoint, damage: str) -> None:
    moved = on_rank_zero(lambda: run_folder.set_aside(checkpoint.folder, "damaged"))
    say(f"{damage}; moved the checkpoint to {moved}, and going back to the one before")


def _branching_point(name: str | None) -> Checkpoint | None:
    if name is None:
        return None
    path = Path(name).expanduser()
    if (path / MANIFEST).exists():
        return _verify(Checkpoint(path), "branch_from")
    newest = newest_intact(path / CHECKPOINTS, lambda _, damage: say(damage), host_group())
    if newest is None:
        raise UserError(f"branch_from: {path} is not a checkpoint or a run that has one; use `init` for other models")
    return newest


def _verify(checkpoint: Checkpoint, key: str) -> Checkpoint:
    if len(set(from_all_ranks(checkpoint.folder.name))) > 1:
        raise UserError(f"{key}: that run is still saving, and the ranks found different checkpoints; name one")
    if damage := checkpoint.damage(host_group()):
        raise UserError(f"{key}: {damage}; name an intact checkpoint")
    return checkpoint


def load_stage(engine: Engine, source: Source | None, step: int) -> None:
    """Within the stage, weights and optimiser state; before it, weights alone, and new ones from the seed."""
    stage, resuming = engine.stage, step >= engine.stage.first_step
    stored = tensor_specs(stage.config if resuming else source.config) if source else {}
    specs = tensor_specs(stage.config)
    if isinstance(source, HuggingFaceSource):
        source.decode_to(engine.dtype)

    def fill(pieces: list[Piece]) -> None:
        if source:
            source.fill([piece for piece in pieces if piece.name in stored])
        for name, new in groupby((p for p in pieces if p.name not in stored), lambda piece: piece.name):
            value = starting_value(name, specs[name], stage.config, engine.recipe.seed, source)
            for piece in new:
                piece.data.copy_(value[piece.slices])
        from_all_ranks(None)  # a slow download must not run the others into a collective's time-out

    engine.state.load_weights(fill)
    if resuming:
        assert isinstance(source, CheckpointSource)
        engine.state.load_adam(source.fill, source.checkpoint.state["adam_updates"])
