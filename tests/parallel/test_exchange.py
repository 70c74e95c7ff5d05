"""What context-parallel ranks send, when they wait for it, and what they keep. At 128K, on the meta device."""

import pytest
import torch
import torch.distributed as dist

from sksa_train.ops.runtime.launch import recording
from sksa_train.train.sizing.allocations import Allocations
from sksa_train.train.sizing.dry_run import MicroBatch
from sksa_train.train.sizing.silent_mesh import silent_mesh
from tests.parallel.published import CHUNK, GROUP, HEAD_DIM, KV_HEADS, WINDOW, published_job

LENGTH, CP = 131072, 8
ROW = KV_HEADS * HEAD_DIM * 2  # bytes of one key or value


def micro_batch(layers, mesh, **settings):
    job = published_job(layers, **settings)
    return MicroBatch(job.recipe, job.stages[0], mesh, torch.bfloat16, [LENGTH], kl=job.stages[0].spec.losses.kl > 0)


def forward(batch):
    decoder = batch.lm.model
    return decoder(batch.context.view.pick(batch.pack.tokens, 0), batch.context, decoder.new_states())


def received(kind, rank):
    with silent_mesh(1, CP, rank) as (mesh, trace):
        forward(micro_batch([kind], mesh))
    return sum(sum(collective.receives) - collective.receives[rank] for collective in trace)


@pytest.mark.parametrize("rank", [0, 3, 7])
def test_windowed_layers_exchange_only_halo_and_summaries(rank):
    """A rank has two segments. Each may need a window of text, and what stands for all text before that."""
    halo = 2 * WINDOW * CHUNK * 2 * ROW
    assert halo / 2 < received("ksa", rank) <= halo + LENGTH // CHUNK * 2 * ROW
    # Unpooled summaries come with their unrotated keys and pooling scores.
    recent, meta_entries = 2 * (WINDOW + GROUP) * 4 * ROW, LENGTH // CHUNK // GROUP * 2 * ROW
    assert halo / 2 < received("cksa", rank) <= halo + recent + meta_entries
    segments_before = 2 * CP - 2 - rank
    assert received("full", rank) == segments_before * LENGTH // (2 * CP) * 2 * ROW


@pytest.mark.parametrize("kind", ["full", "sksa", "dsa"])
def test_gathering_layers_compute_while_the_next_heads_travel(kind, monkeypatch):
    transfers, start = [], dist.all_to_all_single  # [kernels launched before its start, and before its wait]

    class Watched:
        def __init__(self, output, *args, **kwargs):
            self.work, self.times = start(output, *args, **kwargs), [len(launches)]
            transfers.append(self.times)

        def wait(self):
            self.times.append(len(launches))
            return self.work.wait()

    monkeypatch.setattr(dist, "all_to_all_single", Watched)
    with silent_mesh(1, CP) as (mesh, _), recording() as launches:
        micro_batch([kind], mesh).train()

    def in_flight(kernel):
        places = [place for place, launch in enumerate(launches) if launch.kernel.__name__ == kernel]
        return [sum(started <= place < waited for started, waited in transfers) for place in places]

    # Four groups of heads. Forward: the next keys and values. Backward: those, and the last group's gradients.
    assert in_flight("query_tile_kernel") == [2, 2, 2, 0, 2, 4, 4, 2]


@pytest.mark.parametrize("kind", ["full", "sksa", "dsa"])
def test_gathered_keys_are_not_kept_for_backward(kind):
    def kept(cp):
        with silent_mesh(1, cp) as (mesh, _):
            batch = micro_batch([kind], mesh, recompute=False)
            forward(batch)  # fills the view's caches, which all layers share
            with Allocations() as memory:
                outputs = forward(batch)
            assert outputs[0].requires_grad
            return memory.total

    # The KL's fp32 gradient for the index keys does have the whole length: a ninth of this for DSA.
    gathered = LENGTH * 2 * ROW
    assert kept(CP) - kept(1) / CP < gathered / 8
