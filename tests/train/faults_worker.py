"""The jobs of test_faults.py, run by each of two ranks: `faults_worker ROOT OVERRIDE...`."""

import os
import resource
import signal
import sys
import time
import warnings
from pathlib import Path

warnings.simplefilter("ignore")

from sksa_train.errors import UserError  # noqa: E402
from sksa_train.parallel.rank_zero import on_rank_zero  # noqa: E402
from tests.train.faults import (  # noqa: E402
    LM_ONLY,
    SMALL,
    after_step,
    as_if_large,
    bad_gradient,
    copy_run,
    while_saving,
)
from tests.train.jobs import train_here  # noqa: E402

ROOT, RANK = Path(sys.argv[1]), int(os.environ["RANK"])


def train(name, *overrides):
    train_here(SMALL, f"output_dir={ROOT / name}", *sys.argv[2:], *overrides)


def train_to_failure(name, *overrides):
    try:
        train(name, *overrides)
    except UserError as error:
        (ROOT / f"{name}.error{RANK}").write_text(str(error))


def die_once():
    if RANK == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)


def limit_file_size(size):
    if RANK == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, UNLIMITED[1]))


def hold_until_released():
    (ROOT / f"saving{RANK}").touch()
    while not (ROOT / "released").exists():
        time.sleep(0.05)


UNLIMITED = resource.getrlimit(resource.RLIMIT_FSIZE)

with while_saving(4, die_once):
    train("killed", "parallel.cp=2")
train("cp2", "parallel.cp=2", "wandb.mode=offline")

with as_if_large():
    on_rank_zero(lambda: copy_run(ROOT / "one_rank", ROOT / "grown", 2))
    train("grown", "parallel.tp=2", "parallel.zero=3", "stop_after=4")
    train("grown", "parallel.zero=1", "stop_after=5")
    train("grown", "parallel.tp=2", "stop_after=7")
    train("grown", "parallel.cp=2", "parallel.zero=3")

    on_rank_zero(lambda: copy_run(ROOT / "one_rank", ROOT / "without_kl", 6))
    train("without_kl", "stages.sparse.losses={lm: 1}", "parallel.zero=3")

for zero in (1, 2, 3):
    with bad_gradient({2}, rank=1):
        train(f"skipped{zero}", f"parallel.zero={zero}", "parallel.tp=2", "stop_after=3")
    train(f"bf16_{zero}", f"parallel.zero={zero}", "parallel.tp=2", "dtype=bfloat16", "stop_after=2")

with after_step(3, lambda: limit_file_size(1000)):
    train("full_disk", "stop_after=2")
    train_to_failure("full_disk", "checkpoint.keep=1")
limit_file_size(UNLIMITED[0])

train_to_failure("unmounted", *[f"data.train={ROOT / 'absent'}"] * RANK)

with after_step(1, lambda: RANK == 1 and signal.raise_signal(signal.SIGTERM)):
    train("one_signal")

with while_saving(2, hold_until_released):
    train("slow_save", *LM_ONLY, "stages.lm.steps=100000")
