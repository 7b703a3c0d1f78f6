#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=2

export RANKGROUPS_INSTALL=1
export RANKGROUPS_REPORT_DIR=reports/$SLURM_JOB_ID
export MASTER_ADDR=$(hostname) MASTER_PORT=$((10000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS

srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python "$@"' bash "$@"
