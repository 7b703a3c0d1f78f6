"""A group whose other members run torch's own code, and so know no check-in.

It goes by torch's store keys. Nothing is compared, and what the error can name is what those keys
show.
"""

import contextlib
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import ProcessGroup, Store

from rankgroups import _core
from rankgroups._core import Clock
from rankgroups._layout import environment
from rankgroups._runtime import request
from rankgroups._runtime.engines import choice, nccl
from rankgroups._runtime.engines.base import Communicator
from rankgroups._runtime.request import Request
from rankgroups._runtime.store import calls, dial, endpoint, network
from rankgroups._torch import devices, features, registry
from rankgroups.errors import Error, PeerFailed, StartupTimeout

# How long the store has to say who came, once the deadline has passed.
_INQUIRY_SECONDS = 1.0


def run(asked: Request, source: str | Store) -> ProcessGroup:
    request.check(asked)
    settings, spec = asked.settings, asked.settings.world()
    choice.choose("native", settings, makes_world=True)
    clock, opened = Clock(asked.startup_timeout.total_seconds()), []
    callers_device = devices.current()

    def work() -> ProcessGroup:
        devices.select(callers_device)
        store = source if isinstance(source, Store) else _open(asked, source)
        opened.append(dist.PrefixStore(f"{spec.name}/", store))
        return _construct(asked, spec, opened[0])

    try:
        group = dial.by_deadline(work, clock)
    except (dial.NoAnswer, RuntimeError) as cause:
        if isinstance(cause, dial.NoAnswer) or not clock.remaining():
            error: Error = _timeout(asked, opened[0] if opened else None)
        else:
            reason = str(cause).partition("\n")[0]
            error = PeerFailed(f"rank {settings.rank} failed in {asked.subject}: {reason}")
        error.retryable = not isinstance(cause, dial.NoAnswer)
        raise error from None
    registry.register_apart(group, opened[0], spec.backend)
    return group


def _open(asked: Request, url: str) -> Store:
    settings, timeout = asked.settings, asked.startup_timeout
    store: Store
    if isinstance(place := endpoint.parse(url), endpoint.TcpEndpoint):
        # Under torchrun, an older torch's rendezvous takes any address for the agent's.
        serves = settings.rank == 0 and not place.agent
        store = dist.TCPStore(
            place.host,
            place.port,
            settings.world_size,
            serves,
            timeout,
            multi_tenant=True,
            use_libuv=place.use_libuv,
        )
    else:
        store, _, _ = next(
            dist.rendezvous(url, settings.rank, settings.world_size, timeout=timeout)
        )
    store.set_timeout(_patience(asked))
    return dist.PrefixStore(settings.name, store)


def _patience(asked: Request) -> timedelta:
    return max(asked.startup_timeout, asked.settings.timeout_for(asked.settings.backend))


def _construct(asked: Request, spec: Communicator, store: Store) -> ProcessGroup:
    from rankgroups import _host
    from rankgroups._runtime.engines import native

    settings, device = asked.settings, None
    backends: dict[str, features.Backend] = {}
    if "gloo" in spec.libraries:
        backends["gloo"] = _host.gloo_without_exchange(
            store,
            settings.rank,
            settings.world_size,
            network.gloo_interfaces(),
            environment.is_on("TORCH_GLOO_LAZY_INIT"),
            _patience(asked),
            spec.timeout,
        )
    if "nccl" in spec.libraries:
        own, device = dist.PrefixStore("cuda/", store), nccl.device_for(spec, settings)
        backends["nccl"] = nccl.create(spec, own, settings, device, _patience(asked))
    lazy = "nccl" in backends and nccl.is_lazy(spec)
    return native.assemble(spec, store, backends, device, lazy, settings.checks_collectives)


def _timeout(asked: Request, store: Store | None) -> StartupTimeout:
    rank, size = asked.settings.rank, asked.settings.world_size
    missing = [1 - rank] if size == 2 else [0] if store is None and rank else []
    if store is not None and "gloo" in features.libraries(asked.settings.backend):
        with contextlib.suppress(dial.NoAnswer, RuntimeError):
            missing = dial.by_deadline(lambda: _unlisted(store, size), Clock(_INQUIRY_SECONDS))
    who = (
        f"{_core.rank_phrase(missing)}: never arrived, or did not finish."
        if missing
        else "Without a check-in, nothing shows which rank is missing."
    )
    return StartupTimeout(
        f"{asked.subject} did not connect its {size} ranks within "
        f"{asked.startup_timeout.total_seconds():g} s.\n  {who}\n"
        f"  Check that every member runs, with this name, size and backend, and can reach the "
        f"store at {asked.world.connection.where}.",
        missing,
    )


def _unlisted(store: Store, size: int) -> list[int]:
    """The ranks that have not published their gloo address."""
    free = calls.another_connection(store)
    return [rank for rank in range(size) if not free.check([f"cpu//0/{rank}"])]
