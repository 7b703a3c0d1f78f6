"""What the members of a call must agree on, besides the layout."""

from rankgroups._calls.engines.base import Engine
from rankgroups._calls.request import Request
from rankgroups._torch import features


def of(request: Request, engine: Engine | None) -> list[tuple[str, str]]:
    backend = _spelt(request.backend)
    if request.overrides:
        named = sorted((str(key), o.backend) for key, o in request.overrides.items() if o.backend)
        backend += "".join(f", {_spelt(name)} for {key}" for key, name in named)
    return [
        ("engine", engine.name if engine else "none"),
        ("world_size", f"{request.world.size}"),
        ("backend", backend),
        ("bound to a device", f"{request.bound}"),
        ("mixed", f"{request.mixed}"),
        ("connect", request.connect),
        ("lazy", f"{request.lazy}"),
        ("share", f"{request.share}"),
        ("TORCH_DISTRIBUTED_DEBUG is DETAIL", f"{request.checks_collectives}"),
        *(engine.terms if engine else ()),
        *request.terms,
    ]


@features.cached_by_backend
def _spelt(backend: str) -> str:
    """One text for "gloo", "cpu:gloo" and no backend at all, which may be the same."""
    return "+".join(sorted(features.libraries(backend)))
