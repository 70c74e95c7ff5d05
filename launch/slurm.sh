#!/usr/bin/env bash
# Runs a sksa-train command as a Slurm job that saves and requeues itself before its time is up.
#
#   sbatch --nodes 4 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh train RECIPE [KEY=VALUE]...
#
#SBATCH --job-name sksa-train
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --mem 0
#SBATCH --requeue
#SBATCH --open-mode append
#SBATCH --signal B:USR1@960
set -euo pipefail

# Slurm runs a copy of this file, so its neighbour is found from where the job was submitted.
launcher=${LAUNCH_DIR:-launch}/torchrun.sh
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NODES=$SLURM_JOB_NUM_NODES JOB_ID=$SLURM_JOB_ID
export HEAD=${HEAD:-${hosts%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))}

time_is_up=false
stop_in_time() {
    if ((SECONDS < 120)); then # it would only start and stop, again and again
        echo "--time leaves no room before the warning, so this job runs to its limit and is not requeued" >&2
        return 0
    fi
    time_is_up=true
    # This reaches every process on every node. Only `launch` acts on USR1, whereas TERM would also end wandb's.
    scancel --signal USR1 "$SLURM_JOB_ID" || true
}
trap stop_in_time USR1
# On pre-emption or scancel the ranks get TERM from Slurm. Stay while they save, and do not requeue.
trap 'time_is_up=false' TERM

# Once a node has left, the others get two minutes to close their logs.
srun --kill-on-bad-exit=0 --wait 120 --cpus-per-task "$SLURM_CPUS_ON_NODE" "$launcher" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    wait "$step" || true # a signal ends the wait early
done
status=0
wait "$step" || status=$?

# A signalled `launch` never returns 0, so 0 means that the command ended by itself.
if $time_is_up && ((status != 0 && ${SLURM_RESTART_COUNT:-0} < ${REQUEUES:-100})); then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
