#!/bin/bash
# Eight independent jobs, one GPU each: sbatch examples/slurm_array.sh SLIDES OUT [OPTIONS]
# A job that is pre-empted is queued again, and carries on. After a time limit, submit it again.
#SBATCH --array=0-7
#SBATCH --gpus=1 --cpus-per-task=16 --mem=32G --time=12:00:00 --requeue
set -eu

exec wsi-stain batch "$1" -o "$2" --marker all --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" "${@:3}"
