"""A group whose other members run torch's own code, and so know no check-in.

It goes by torch's store keys. Nothing is compared, and what the error can name is what those keys
show.
"""

import contextlib
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._build.loader import host
from rankgroups._calls import arguments, planning, sharing
from rankgroups._calls.background import NoAnswer, by_deadline
from rankgroups._calls.engines import choice, native, nccl
from rankgroups._calls.requests import NewWorld
from rankgroups._calls.store import calls, endpoint
from rankgroups._calls.world import World
from rankgroups._core import Clock
from rankgroups._layout import environment, values
from rankgroups._torch import devices, features, registry
from rankgroups.errors import Error, PeerFailed, StartupTimeout


def run(world: World, request: NewWorld, source: str | Store) -> ProcessGroup:
    arguments.checked(world, request)
    choice.choose(world, request.options)
    spec = nccl.placed(world, request, planning.of_world(world, request))
    ((_, own),) = sharing.assign(world.duplicates, [spec])
    of_nccl = native.nccl_fields(spec, own, request.startup_timeout) if own else None
    fields = native.fields(world, spec, environment.is_on("TORCH_GLOO_LAZY_INIT"), of_nccl)
    clock, opened = Clock(request.startup_timeout.total_seconds()), []
    callers_device = devices.chosen_accelerator()

    def work() -> tuple[ProcessGroup, bool]:
        devices.select(callers_device or devices.CPU)
        store = source if isinstance(source, Store) else _open(world, request, source)
        opened.append(dist.PrefixStore(f"{spec.name}/", store))
        interfaces = environment.gloo_interfaces()
        return host.build_unchecked(fields, opened[0], interfaces, _longest_wait(request))

    try:
        group, _ = by_deadline(work, clock, needs_its_thread=lambda built: built[1])
    except (NoAnswer, RuntimeError) as cause:
        if isinstance(cause, NoAnswer) or clock.now() >= clock.timeout:
            error: Error = _timeout(world, request, opened[0] if opened else None)
        else:
            reason = values.first_line(cause)
            error = PeerFailed(f"rank {world.rank} failed in {request.subject}: {reason}")
        error.retryable = not isinstance(cause, NoAnswer)
        raise error from None
    registry.register_between_jobs(group, spec.backend)
    return group


def _open(world: World, request: NewWorld, url: str) -> Store:
    timeout = request.startup_timeout
    store: Store
    if isinstance(place := endpoint.parse(url), endpoint.TcpEndpoint):
        # Under torchrun, an older torch's rendezvous takes any address for the agent's.
        serves = world.rank == 0 and not place.agent
        store = dist.TCPStore(
            place.host,
            place.port,
            world.size,
            serves,
            timeout,
            multi_tenant=True,
            use_libuv=place.use_libuv,
        )
    else:
        store, _, _ = next(dist.rendezvous(url, world.rank, world.size, timeout=timeout))
    store.set_timeout(_longest_wait(request))
    return dist.PrefixStore(world.name, store)


def _longest_wait(request: NewWorld) -> timedelta:
    return max(request.startup_timeout, request.options.timeout_for(request.options.backend))


def _timeout(world: World, request: NewWorld, store: Store | None) -> StartupTimeout:
    rank, size = world.rank, world.size
    missing = [1 - rank] if size == 2 else [0] if store is None and rank else []
    if store is not None and "gloo" in features.libraries(request.options.backend):
        with contextlib.suppress(NoAnswer, RuntimeError):
            missing = by_deadline(lambda: _unlisted(store, size), Clock(_core.seconds("grace")))
    who = (
        f"{_core.rank_phrase(missing)}: never arrived, or did not finish."
        if missing
        else "Without a check-in, nothing shows which rank is missing."
    )
    return StartupTimeout(
        f"{request.subject} did not connect its {size} ranks within "
        f"{request.startup_timeout.total_seconds():g} s.\n  {who}\n"
        f"  Check that every member runs, with this name, size and backend, and can reach the "
        f"store at {world.connection.where}.",
        missing,
    )


def _unlisted(store: Store, size: int) -> list[int]:
    """The ranks that have not published their gloo address."""
    free = calls.another_connection(store)
    return [rank for rank in range(size) if not free.check([f"cpu//0/{rank}"])]
