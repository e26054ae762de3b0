#!/usr/bin/env bash
# sbatch --nodes 8 examples/capture.slurm examples/configs/glm-5.2.yaml
# Submit it again after a failure or a time limit: the capture resumes.
#SBATCH --job-name=speccache
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail

config=$1
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Without torchrun: ask for --ntasks-per-node=8, and run `srun speccache capture --config "$config"`.
# --fsdp then needs MASTER_ADDR=$first_node and a MASTER_PORT in the environment.
srun --kill-on-bad-exit=1 torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29500" \
  -m speccache capture --config "$config"
