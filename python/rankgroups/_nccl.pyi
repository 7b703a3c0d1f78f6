nccl_version: tuple[int, int, int]

def maker(options: object, keeps_thread_state: bool, dumps: bool, /) -> object: ...
def give_own_lock(backend: object, /) -> None:
    """Only for the newer class."""
