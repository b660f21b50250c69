#!/bin/bash -l
#SBATCH --job-name=submitted
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=1
#SBATCH --time=5
#SBATCH --output=@RUNS@/submitted/log.txt
#SBATCH --open-mode=append
#SBATCH --signal=B:USR2@15
#SBATCH --requeue
#SBATCH --propagate=NONE
#SBATCH --export=ALL
# shellcheck disable=SC1090,SC1091,SC2016,SC2317
# Trains the run below, or goes on with it. An edited copy can be given to sbatch.
set -e
run=@RUNS@/submitted
python=@PYTHON@
requeues=20
save_ahead=15
inside=("$python" -P -m tunewell.launch.slurm.inside)
log_start=$(wc -c < "$run/log.txt") || log_start=0

# However this script ends, the run's state is recorded, and an unfinished run is requeued.
stage='starting'
finish() {
    "${inside[@]}" end "$run" "$1" "$stage" "$requeues" "$log_start" ||
        echo "The job failed at $stage, with exit status $1, and its Python could not record that."
}
trap 'finish "$?"' EXIT
# Slurm sends USR2 ahead of the time limit. The workers then save and stop.
trap '"${inside[@]}" warn "$run" "$save_ahead" &' USR2
went_well() { [ "$1" = 0 ] || exit "$1"; }

stage='starting'
trap 'touch "$run/.interrupt"' TERM
port=$("${inside[@]}" begin "$run" "$requeues" "$log_start")
ulimit -l "$(ulimit -H -l)"
export HF_HUB_CACHE=@CACHE@
export HF_HUB_OFFLINE=1
export TUNEWELL_CACHE=@CACHE@
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=30

stage='the check of each node'
srun=(srun --ntasks-per-node=1 --cpus-per-task=1 --propagate=NONE --export=ALL)
node_python=("$python")
"${srun[@]}" "${node_python[@]}" -P -m tunewell.launch.slurm.inside check "$run"

stage='training'
"${srun[@]}" --kill-on-bad-exit=0 --wait=30 \
    "${node_python[@]}" -P -m tunewell.launch.agent 1 "$run" 'slurm={time: 5, cpus_per_node: 1}' -- \
    --nnodes="$SLURM_JOB_NUM_NODES" --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-backend=c10d --rdzv-endpoint="$(hostname):$port" &
step=$!
# A signal ends `wait`, but not the step.
while kill -0 "$step" 2> /dev/null; do wait "$step" || true; done
wait "$step"
