#!/usr/bin/env bash
# Runs a sksa-train command on the hosts of a hostfile (lines of `HOST slots=GPUS`), from one of them.
#
#   launch/deepspeed.sh HOSTFILE train RECIPE [KEY=VALUE]...
set -euo pipefail

# The launcher hands arguments to a remote shell unquoted. So they travel as one base64 word, and
# each rank comes back here to unpack it.
if [[ ${1:-} == --local_rank=* ]]; then
    mapfile -d '' command < <(base64 --decode <<<"$2")
    exec "${command[@]}"
fi

hostfile=${1:?usage: launch/deepspeed.sh HOSTFILE COMMAND [ARGUMENT]...}
shift
if [[ ! -f $hostfile ]]; then
    echo "error: there is no hostfile at $hostfile" >&2 # the launcher would run on this node alone
    exit 1
fi

python=$("${PYTHON:-python}" -c 'import sys; print(sys.executable)')
packed=$(printf '%s\0' "$python" -m sksa_train "$@" | base64 --wrap 0)
read -ra options <<<"${DEEPSPEED_OPTIONS:-}"
exec "$python" -m deepspeed.launcher.runner --hostfile "$hostfile" "${options[@]}" \
    --no_python "$(realpath "$0")" "$packed"
