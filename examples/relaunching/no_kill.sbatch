#!/bin/bash
#SBATCH --nodes=3 --ntasks-per-node=2 --no-kill

spares=1
hosts=$((SLURM_NNODES - spares)) per_host=$SLURM_NTASKS_PER_NODE taken=$(mktemp -d)
trap 'rm -r "$taken"' EXIT
export RANKGROUPS_JOB_ID=$SLURM_JOB_ID WORLD_SIZE=$((hosts * per_host))
export MASTER_ADDR=$(hostname) MASTER_PORT=$((10000 + SLURM_JOB_ID % 10000))

living_nodes() { scontrol show hostnames "$(squeue --noheader --job "$SLURM_JOB_ID" --format %N)"; }
take_a_node() {
  for node in $(living_nodes); do mkdir "$taken/$node" 2>/dev/null && return; done
}

# Each host's ranks are a step of their own. srun may exit with 0 when its node has failed.
keep_running() {
  for _ in {0..10}; do
    FIRST=$((host * per_host)) srun --nodes 1 --nodelist "$node" --ntasks "$per_host" --kill-on-bad-exit \
      bash -c 'RANK=$((FIRST + SLURM_LOCALID)) LOCAL_RANK=$SLURM_LOCALID exec python "$@"' bash "$@"
    status=$?
    if ! living_nodes | grep -Fqx "$node"; then
      take_a_node || break
    elif ((status == 0)); then
      return
    fi
  done
  scancel "$SLURM_JOB_ID"
}

for ((host = 0; host < hosts; host++)); do
  take_a_node
  keep_running "$@" &
done
wait
