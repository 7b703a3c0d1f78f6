#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1

export RANKGROUPS_INSTALL=1
export RANKGROUPS_REPORT_DIR=reports/$SLURM_JOB_ID
export RANKGROUPS_STARTUP_TIMEOUT=300

# A batch script runs on the job's first node. Jobs that share that node need different ports.
endpoint=$(hostname):$((10000 + SLURM_JOB_ID % 10000))
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 2 \
  --rdzv-backend c10d --rdzv-endpoint "$endpoint" --rdzv-id "$SLURM_JOB_ID" "$@"
