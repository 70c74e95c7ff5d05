#!/usr/bin/env bash
# Runs a sksa-train command on every GPU of this node. For several nodes, run it on each.
#
#   launch/torchrun.sh train RECIPE [KEY=VALUE]...
#   NODES=4 HEAD=node0:29500 launch/torchrun.sh train RECIPE [KEY=VALUE]...
set -euo pipefail

nodes=${NODES:-1}
if ((nodes > 1)); then
    rendezvous=(--rdzv-endpoint "${HEAD:?set HEAD to HOST:PORT of one of the nodes}" --rdzv-id "${JOB_ID:-sksa-train}")
else
    rendezvous=(--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1)
fi

# After a SIGTERM torchrun would kill the ranks in 30 s, in the middle of a large save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${SAVE_SECONDS:-900}

# torchrun expands $$ and ${local_rank} in arguments, so each $ is doubled.
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes "$nodes" --nproc-per-node "${RANKS_PER_NODE:-gpu}" --max-restarts "${RESTARTS:-0}" \
    --rdzv-backend c10d "${rendezvous[@]}" \
    -m sksa_train "${@//\$/\$\$}"
