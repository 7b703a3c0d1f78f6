#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=2

export RANKGROUPS_INSTALL=1
export RANKGROUPS_REPORT_DIR=reports/$SLURM_JOB_ID
export MASTER_ADDR=$(hostname) MASTER_PORT=29500

srun bash -c 'LOCAL_RANK=$SLURM_LOCALID exec python "$@"' bash "$@"
