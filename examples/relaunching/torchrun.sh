#!/bin/bash
# Every host runs this with its own HOST, from 0 to HOSTS - 1. The other values are the same on all.
: "${HOST:?}" "${HOSTS:?}" "${PER_HOST:?}" "${MASTER_ADDR:?}" "${MASTER_PORT:?}" "${RANKGROUPS_JOB_ID:?}"

# torchrun takes its host for the whole job, so each worker's variables are put right.
exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "$PER_HOST" --max-restarts 10 --no-python \
  env MASTER_ADDR="$MASTER_ADDR" MASTER_PORT="$MASTER_PORT" TORCHELASTIC_USE_AGENT_STORE=False \
  WORLD_SIZE=$((HOSTS * PER_HOST)) GROUP_RANK="$HOST" GROUP_WORLD_SIZE="$HOSTS" \
  bash -c 'RANK=$((GROUP_RANK * LOCAL_WORLD_SIZE + LOCAL_RANK)) exec python "$@"' bash "$@"
