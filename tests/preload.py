"""What the fork server imports once for all ranks."""

import gc

import checks  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.tensor.parallel  # noqa: F401

import rankgroups

rankgroups.load_native()
# A collection in a rank would copy every page that holds an object.
gc.freeze()
