#!/bin/bash
# From the checkout, on a disk that all nodes share: sbatch configs/train.slurm --config llama3-70b --data.train ...
#SBATCH --job-name=flatllama
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
source .venv/bin/activate
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1  # or restarted workers may dial the addresses of dead ones
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# One torchrun on each node. If a worker dies, they start all the workers again, and the run resumes.
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node gpu --max_restarts 3 \
    --rdzv_backend c10d --rdzv_endpoint "$head:29400" --rdzv_id "$SLURM_JOB_ID" \
    train.py "$@"
