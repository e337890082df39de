#!/bin/bash
# From the checkout, on a disk that all nodes share: sbatch configs/train.slurm --config llama3-70b --data.train ...
#SBATCH --job-name=flatllama
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
source .venv/bin/activate
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # or restarted workers may dial the addresses of dead ones
# Slurm sends SIGTERM 900 s before the time limit. torchrun would kill its workers 30 s later, in the middle of a save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=870
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# An older torchrun ignores that variable, so the run also watches the clock, and stops before the signal comes.
limit=()
if [[ ${SLURM_JOB_END_TIME:-0} -gt $(($(date +%s) + 1800)) ]]; then
    limit=(--train.max_minutes $(((SLURM_JOB_END_TIME - $(date +%s) - 1020) / 60)))
fi

# One torchrun on each node. If a worker dies, they start all the workers again, and the run resumes.
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node gpu --max_restarts 3 \
    --rdzv_backend c10d --rdzv_endpoint "$head:29400" --rdzv_id "$SLURM_JOB_ID" \
    train.py "${limit[@]}" "$@"
