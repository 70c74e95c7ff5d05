"""What would fail only on GPUs and NCCL, found on the meta device.

There a tensor has no values, so whatever would wait for a GPU to read one raises.
"""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sksa_train.ops.runtime.launch import recording
from sksa_train.recipe.loading import load_recipe
from sksa_train.train.planning.job import plan_job
from sksa_train.train.sizing.dry_run import MicroBatch
from sksa_train.train.sizing.silent_mesh import silent_mesh
from tests.parallel.traces import assert_traces_agree
from tests.train.jobs import EVERY_KIND

aten = torch.ops.aten
JOB = plan_job(load_recipe(EVERY_KIND, ["output_dir=unused", "data.train=absent"]))
STAGES = {stage.name: stage for stage in JOB.stages}


class NoHostInTheWay(TorchDispatchMode):
    """The meta device forgives CPU operands and blocking copies, which a GPU refuses or waits for."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs := kwargs or {}))
        inputs, outputs = ([x for x in tree_leaves(y) if torch.is_tensor(x)] for y in ((args, kwargs), result))
        if any(x.is_meta for x in inputs + outputs):
            if func in (aten._to_copy.default, aten.copy_.default) and any(x.is_cpu for x in inputs):
                assert kwargs.get("non_blocking") or args[2:] == (True,), f"{func} is a blocking copy to the device"
            else:
                assert not any(x.is_cpu and x.dim() for x in inputs), f"{func} got a CPU tensor"
        assert func is not aten.lift_fresh.default or not result.is_meta, "torch.tensor(...) is a blocking copy"
        return result


def traced(stage, lengths, tp, cp, rank):
    with silent_mesh(tp, cp, rank) as (mesh, trace), recording() as launches:
        batch = MicroBatch(JOB.recipe, stage, mesh, torch.bfloat16, lengths, diagnose=bool(stage.spec.losses.kl))
        with NoHostInTheWay():
            batch.train()
    assert all(x.is_meta for launch in launches for x in launch.args if torch.is_tensor(x))
    assert bool(launches) == bool(batch.context.view.n_text)
    return trace, batch.context.view.n_text


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x[np.array([0, 1])],
        lambda x: x.index_select(0, torch.arange(2)),
        lambda x: torch.ones(2).to(x.device),
        lambda x: x.copy_(torch.ones(4)),
    ],
)
def test_the_faults_that_are_looked_for_are_noticed(fault):
    with pytest.raises((AssertionError, RuntimeError, NotImplementedError)), NoHostInTheWay():
        fault(torch.empty(4, device="meta"))


@pytest.mark.parametrize("name", STAGES)
def test_a_step_has_no_cpu_tensor_and_no_host_sync(name):
    traced(STAGES[name], [104], tp=1, cp=1, rank=0)


@pytest.mark.parametrize(
    ("name", "lengths", "tp", "cp", "empty"),
    [("distill", [13], 1, 3, 1), ("warmup", [62, 3], 1, 2, 0), ("sparse", [5], 2, 2, 2)],
)
def test_ranks_agree_on_every_collective(name, lengths, tp, cp, empty):
    traces, held = zip(*(traced(STAGES[name], lengths, tp, cp, rank) for rank in range(tp * cp)), strict=True)
    assert held.count(0) == empty and len(set(held)) > 1
    assert {collective.group for collective in traces[0]} == ({"tp", "cp"} if tp > 1 else {"cp"})
    grid = np.arange(tp * cp).reshape(cp, tp)
    groups = [{"tp": grid[rank // tp].tolist(), "cp": grid[:, rank % tp].tolist()} for rank in range(tp * cp)]
    assert_traces_agree(
        [(own[call.group], call.name, call.dtype, call.sends, call.receives) for call in trace]
        for own, trace in zip(groups, traces, strict=True)
    )
