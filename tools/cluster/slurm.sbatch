#!/usr/bin/env bash
# Runs a swin_flax command on Slurm. train, sweep and prepare are requeued until they have finished.
#
# One run on 16 GPUs, with one task for each GPU (a task may also have several):
#   sbatch --nodes 2 --ntasks-per-node 8 --gres gpu:8 --cpus-per-task 13 --time 4:00:00 tools/cluster/slurm.sbatch \
#       train --config swt_dd_3s --workdir runs/3s --config.data.dir=data/nthu --config.data.batch_size=256
# A sweep as an array of 8 jobs:
#   sbatch --array 0-7 --gres gpu:1 --cpus-per-task 13 --time 4:00:00 tools/cluster/slurm.sbatch \
#       sweep --config algorithm1 --workdir runs/search --config.data.dir=data/nthu
#SBATCH --job-name=swin-flax
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120
set -uo pipefail

verb=${1:?usage: sbatch slurm.sbatch VERB ARGUMENTS...}
shift
srun_flags=(--kill-on-bad-exit=0)
command=("${PYTHON:-python}" -m swin_flax "$verb")
# Since Slurm 22.05, srun may not inherit --cpus-per-task, which would leave the loader one core.
[[ -n ${SLURM_CPUS_PER_TASK:-} ]] && srun_flags+=(--cpus-per-task="$SLURM_CPUS_PER_TASK")
if [[ $verb == train ]]; then
    command+=(--distributed slurm)
else
    srun_flags+=(--nodes=1 --ntasks=1)  # Only train divides its work between tasks.
fi

job_id=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    # One element's SLURM_JOB_ID is the array's, which selects every element in squeue and scontrol.
    job_id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    index=$(((SLURM_ARRAY_TASK_ID - ${SLURM_ARRAY_TASK_MIN:-0}) / ${SLURM_ARRAY_TASK_STEP:-1}))
    [[ $verb == sweep ]] && command+=(--index "$index" --count "$SLURM_ARRAY_TASK_COUNT")
fi

# Preemption signals this shell too. It must outlive the tasks, which are saving.
trap : TERM
srun "${srun_flags[@]}" "${command[@]}" "$@"
status=$?
# 143 is SIGTERM. The other commands would restart from the beginning, and a cancelled job is no longer RUNNING.
if ((status == 143)) && [[ $verb =~ ^(train|sweep|prepare)$ ]] &&
    [[ $(squeue --noheader --jobs "$job_id" --format %T) == RUNNING ]]; then
    scontrol requeue "$job_id"
fi
exit "$status"
