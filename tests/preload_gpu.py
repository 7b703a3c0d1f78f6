"""What the fork server of the NCCL tests imports once. Nothing may count the GPUs yet."""

import gc

import checks  # noqa: F401
import gpu  # noqa: F401

import rankgroups

rankgroups.load_native()
gc.freeze()
