"""Comparing the ranks' collectives as NCCL would meet them: by order alone, and blocking."""

from collections import deque

import numpy as np


def assert_traces_agree(traces):
    """A call is (the group's ranks, name, dtype, bytes for each of them, bytes from each of them)."""
    queues = [deque(trace) for trace in traces]
    while any(queues):
        heads = [queue[0] if queue else (None,) for queue in queues]
        ready = [ranks for ranks, *_ in heads if ranks and all(heads[rank][0] == ranks for rank in ranks)]
        assert ready, f"the ranks would hang at {heads}"
        calls = [queues[rank].popleft() for rank in ready[0]]
        _, names, dtypes, sends, receives = zip(*calls, strict=True)
        assert len(set(names)) == len(set(dtypes)) == 1 and np.array_equal(sends, np.transpose(receives)), calls
