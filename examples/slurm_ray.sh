#!/bin/bash
# One job on several machines, which share out slides as they go: sbatch examples/slurm_ray.sh SLIDES OUT [OPTIONS]
#SBATCH --nodes=4 --gpus-per-node=4 --exclusive --time=12:00:00 --requeue
set -eu

address=$(hostname):6379
# Without a token, anyone who reaches Ray's ports could run code as you.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex())')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
srun --overlap --nodes=1 --nodelist="$(hostname -s)" ray start --block --head --port=6379 --include-dashboard=false &
srun --overlap --nodes=$((SLURM_NNODES - 1)) --exclude="$(hostname -s)" ray start --block --address="$address" &
until [ "$(ray status --address="$address" 2>/dev/null | grep -c ' node_')" -ge "$SLURM_NNODES" ]; do sleep 5; done

wsi-stain batch "$1" -o "$2" --marker all --ray "$address" "${@:3}"
