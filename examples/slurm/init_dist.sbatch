#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=2

srun python "$@"
