"""What the fork server imports once for all ranks."""

import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.tensor.parallel  # noqa: F401

import rankgroups

rankgroups.load_native()
