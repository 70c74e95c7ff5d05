"""Ways to make a real job go wrong at a chosen moment. Each is a context manager around `train_here`."""

import json
import shutil
import struct
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist

from sksa_train.checkpoint import writer
from sksa_train.checkpoint.store import list_checkpoints
from sksa_train.train.deepspeed import setup
from sksa_train.train.engine import Engine
from sksa_train.train.logging.metrics import read_metrics
from tests.train.jobs import curve, stored_tensors

SMALL = str(Path(__file__).with_name("small.yaml"))
LM_ONLY = ["stages.warmup.steps=0", "stages.sparse.steps=0"]


def around_updates(wrapper):
    """`wrapper(engine, step)` is a generator that yields while the update runs."""
    update = Engine.update

    def wrapped(engine, step, *arguments, **options):
        with contextmanager(wrapper)(engine, step):
            return update(engine, step, *arguments, **options)

    return patch.object(Engine, "update", wrapped)


def after_step(chosen, action):
    def wrapper(engine, step):
        yield
        if step == chosen:
            action()

    return around_updates(wrapper)


def bad_gradient(steps, rank=0, value=torch.nan, part="q_proj"):
    """In one element of one weight's gradient, on one rank, in the first micro-batch alone."""

    def wrapper(engine, step):
        def spoil(gradient):
            hook.remove()
            if step in steps and dist.get_rank() == rank:
                gradient = gradient.clone(memory_format=torch.contiguous_format)
                gradient.view(-1)[0] = value
            return gradient

        named = engine.lm.named_parameters()
        weight = next(x for name, x in named if x.requires_grad and (part in name or "indexer.wk" in name))
        hook = weight.register_hook(spoil)
        yield

    return around_updates(wrapper)


def as_if_large():
    """DeepSpeed's paths for a real model on GPUs: overlapped buckets, weights released after use, sub-groups."""
    config = setup.engine_config
    sizes = {"reduce_bucket_size": 500, "sub_group_size": 700, "stage3_prefetch_bucket_size": 500}
    sizes |= {"stage3_param_persistence_threshold": 10, "stage3_max_reuse_distance": 0, "overlap_comm": True}

    def changed(*arguments):
        settings = config(*arguments)
        return settings | {"zero_optimization": settings["zero_optimization"] | sizes}

    return patch.object(setup, "engine_config", changed)


def while_saving(step, action):
    """On the saving thread, once the tensors' files are written and before the checkpoint is complete."""
    write_pieces = writer.write_pieces

    def wrapped(folder, *arguments):
        write_pieces(folder, *arguments)
        if folder.stem == f"step_{step:08d}":
            action()

    return patch.object(writer, "write_pieces", wrapped)


def copy_run(run, copy, step):
    """As if it had been killed some time after its checkpoint of this step."""
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("export"))
    for later, checkpoint in list_checkpoints(copy / "checkpoints").items():
        if later > step:
            shutil.rmtree(checkpoint.folder)
    return copy


def saved_steps(run):
    return list(list_checkpoints(run / "checkpoints"))


def logged_steps(run):
    return [line["step"] for line in read_metrics(run)]


def assert_same_run(actual, expected):
    """Bit for bit: every logged number, and the last weights and moments."""
    last = saved_steps(expected)[-1]
    assert curve(actual) == curve(expected)
    torch.testing.assert_close(stored_tensors(actual, last), stored_tensors(expected, last), rtol=0, atol=0)


def wandb_launches(run):
    """What each offline folder holds, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    launches = []
    for path in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        records = [Record.FromString(data) for data in _leveldb_records(path.read_bytes())]
        histories = [record.history for record in records if record.HasField("history")]
        launches.append(
            SimpleNamespace(
                id=next(record.run.run_id for record in records if record.HasField("run")),
                axes={x.metric.glob_name: x.metric.step_metric for x in records if x.metric.glob_name},
                rows=[{x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in h.item} for h in histories],
            )
        )
    return launches


def _leveldb_records(log):
    """After a 7-byte file header: checksum, length, kind and data, in blocks of 32 KiB."""
    at, record = 7, b""
    while at + 7 <= len(log):
        _, length, kind = struct.unpack_from("<IHB", log, at)
        record, at = record + log[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the last part of one
            yield record
            record = b""
        at += -at % 2**15 if -at % 2**15 < 7 else 0
