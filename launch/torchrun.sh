#!/usr/bin/env bash
# `sksa-train launch`, with its options taken from the environment, as a scheduler hands them on.
#
#   launch/torchrun.sh train RECIPE [KEY=VALUE]...
#   NODES=4 HEAD=node0:29500 launch/torchrun.sh train RECIPE [KEY=VALUE]...
set -euo pipefail

options=()
if ((${NODES:-1} > 1)); then
    options+=(--nodes "$NODES" --head "${HEAD:?set HEAD to HOST:PORT of one of the nodes}")
fi
if [[ ${RANKS_PER_NODE:-gpu} != gpu ]]; then
    options+=(--ranks "$RANKS_PER_NODE")
fi
exec "${PYTHON:-python}" -m sksa_train launch "${options[@]}" ${JOB_ID:+--job-id "$JOB_ID"} \
    ${RESTARTS:+--restarts "$RESTARTS"} ${SAVE_SECONDS:+--save-seconds "$SAVE_SECONDS"} "$@"
