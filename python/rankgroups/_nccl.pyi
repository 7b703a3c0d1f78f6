from torch._C._distributed_c10d import Backend, Store

nccl_version: tuple[int, int, int]

def create(store: Store, index: int, size: int, options: object, /) -> Backend: ...
