#!/bin/bash
# sbatch [its options] deploy/slurm/train.sbatch [rankguard's options] train.py [its arguments]
#
# Trains on all nodes but one, with a rank for each GPU. It saves five minutes before the time limit, goes back into the
# queue, and resumes from there. docs/slurm.md has the rest.
#
#SBATCH --job-name=train
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --no-kill
set -u

: "${RUN_DIR:=runs/$SLURM_JOB_ID}" # all nodes must see it; a requeued job keeps its id
: "${SPARES:=1}" "${MAX_REQUEUES:=100}" "${VERB:=run}"

# A save may take until shortly before the time limit. As for sbatch itself, the variable overrides the line above.
warning=${SBATCH_SIGNAL:-$(sed -n 's/^#SBATCH --signal=//p' "$0")}
if ! [[ $warning =~ ^(R:)?(SIG)?USR1@([1-9][0-9]*) ]] || ((BASH_REMATCH[3] <= 20)); then
    echo "The job's signal must be USR1@SECONDS, with more than 20 seconds. It is '$warning'." >&2
    exit 2
fi
: "${SAVE_SECONDS:=$((BASH_REMATCH[3] - 20))}"

# On each node. If the first is lost, so is the rest of this script, and Slurm would leave the job idle to its time limit.
launch() {
    trap : USR1 TERM
    rankguard "$@"
    local code=$? nodes
    if ((code)) && nodes=$(squeue --noheader --states=RUNNING --job="$SLURM_JOB_ID" --format=%N) && [[ $nodes ]] &&
        ! scontrol show hostnames "$nodes" | grep -qxF "$FIRST_NODE"; then
        trap '' USR1
        sleep "$SAVE_SECONDS" && scontrol requeue "$SLURM_JOB_ID" # other nodes may still be saving
    fi
    return "$code"
}
export -f launch
export FIRST_NODE=$SLURMD_NODENAME SAVE_SECONDS

ends() { grep -hs '"event": "job_ended"' "$RUN_DIR"/logs/hosts/events.*.jsonl "$RUN_DIR/logs/events.jsonl"; }
earlier_ends=$(ends)

# From scancel, or from Slurm when it ends or requeues the job itself. The trap keeps this script alive for the save.
ended_by_slurm=
trap 'ended_by_slurm=yes' TERM

# These keep srun from ending the other nodes' tasks when one is lost, or when one process runs out of memory.
go_on=(--no-kill --kill-on-bad-exit=0 --wait=0)
[[ $(srun --help) == *--oom-kill-step* ]] && go_on+=(--oom-kill-step=0) # an older srun refuses it

srun "${go_on[@]}" --export=ALL bash -c 'launch "$@"' launch \
    "$VERB" --spares="$SPARES" --stop_signal=SIGUSR1 --shutdown_timeout="$SAVE_SECONDS" \
    --checkpoint_dir="$RUN_DIR/checkpoints" --log_dir="$RUN_DIR/logs" "$@"
code=$?

# srun gives the worst code of any node, also of one that the spare has replaced. The log has the job's own.
end=$(ends | grep -vxFf <(echo "$earlier_ends") | tail -n 1)
[[ $end =~ \"exit_code\":\ ([0-9]+) ]] && code=${BASH_REMATCH[1]}

# The warning came, and nothing was saved on it. An earlier checkpoint will do.
((code == 128 + $(kill -l USR1))) && compgen -G "$RUN_DIR/checkpoints/*" >/dev/null && code=75

if ((code != 75)) || [[ $ended_by_slurm ]]; then
    exit "$code"
elif [[ $end == *'"reason": "stopped on request'* ]] || ((${SLURM_RESTART_COUNT:-0} >= MAX_REQUEUES)); then
    echo "The job is saved and held. To go on: scontrol release $SLURM_JOB_ID"
    scontrol requeuehold "$SLURM_JOB_ID"
else
    scontrol requeue "$SLURM_JOB_ID"
fi
exit 75
