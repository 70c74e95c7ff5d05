"""Each rank checks sharded decoding against its own whole forward, then all run the command given."""

import sys

import torch
import torch.distributed as dist

from sksa_train.cli.app import app
from sksa_train.evaluate.generation import Sampling, continue_prompt
from sksa_train.model.cache import Cache
from sksa_train.parallel.mesh import join_job
from sksa_train.parallel.sharded_cache import ShardedCache
from tests.hf.models import RECURRENT, random_ids, random_model

join_job()
torch.set_grad_enabled(False)
group, steps = dist.group.WORLD, 26
dsa_with_experts = {"layers": "dsa", "num_hidden_layers": 2, "dsa": {"budget": 3}}
dsa_with_experts["moe"] = {"experts": 4, "intermediate_size": 8, "layers": [1, 0]}
longrope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
windowed = {"layers": "dsa", "num_hidden_layers": 2, "sliding_window": [13, 0]}
windowed["rope"] = longrope | {"original_max_position_embeddings": 48}
mla = {"layers": ["dense", "dsa"], "num_hidden_layers": 2, "num_key_value_heads": 4, "qk_norm": False}
mla |= {"dsa": {"budget": 3}, "mla": {"kv_rank": 20, "query_rank": 12, "rope_dim": 4, "value_dim": 6}}
# The short prompts leave ranks without a row, and then without a key.
cases = [({}, (1, 12, 96, 203)), (dsa_with_experts, (2, 51)), (windowed, (9, 40)), (mla, (2, 51))]
for changes, lengths in [*cases, (RECURRENT | {"sink_logits": True}, (2, 51))]:
    model = random_model(**changes)
    for length in lengths:
        ids, cache = random_ids(1, length + steps), ShardedCache(length + steps, group)
        pieces = [cache.prefill(model.model, ids[0, :length])[None], *ids[:, length:].split(1, 1)]
        outs = [model(piece, cache=cache, return_routes=True) for piece in pieces]
        whole = model(ids, return_routes=True, logits_to_keep=pieces[0].shape[1] + steps)
        torch.testing.assert_close(torch.cat([out.logits for out in outs], 1), whole.logits, rtol=0, atol=2e-4)
        for layer, routes in whole.routes.items():
            assert torch.cat([out.routes[layer] for out in outs], 1).equal(routes)

model, ids = random_model(layers="full", num_hidden_layers=1), random_ids(1, 1500)
sharded, alone = ShardedCache(1500, group), Cache(1500)
model(sharded.prefill(model.model, ids[0])[None], cache=sharded)
model(ids, cache=alone)
assert sharded.nbytes < 1.2 * alone.nbytes / group.size()

arguments = (random_model(), ids[0, :40], 10, Sampling(temperature=1, seed=3))
assert list(continue_prompt(*arguments, group)) == list(continue_prompt(*arguments))
app(sys.argv[1:])
