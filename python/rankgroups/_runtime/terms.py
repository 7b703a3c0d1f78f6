"""What a member tells the others of its call."""

from collections.abc import Sequence

from rankgroups import _core
from rankgroups._layout import environment
from rankgroups._runtime.engines.base import Engine, Settings
from rankgroups._runtime.request import Request
from rankgroups._torch import features

Terms = Sequence[tuple[str, str]]


def call(asked: Request, key: str, engine: Engine | None) -> _core.Call:
    """Without an engine, the call is only for telling them of a failure."""
    world, settings = asked.world, asked.settings
    return _core.Call(
        key=key,
        world_epoch=world.epoch,
        subject=asked.subject,
        members=asked.members or settings.world_size,
        rank=settings.rank,
        layout=asked.layout,
        settings=[*_terms(settings, engine), *asked.terms] if engine else (),
        steps=engine.steps if engine else (),
        leases=world.review_leases() if engine else (0, (), ()),
        recurring=asked.makes_world,
        commits=asked.all_or_nothing,
        job=world.job,
        launch_ids=environment.launch_ids() if asked.meets_strangers else (),
        routed=(settings.description, *asked.place.told()) if asked.place else None,
        neighbours=asked.neighbours(),
        unrouted_key=None if world.is_routed else asked.unrouted_key,
        init_timeout=asked.init_timeout,
    )


def _terms(settings: Settings, engine: Engine) -> Terms:
    """What members must agree on, besides the layout."""
    backend, lazy = _spelt(settings.backend), settings.lazy
    if settings.overrides:
        named = sorted((str(key), o.backend) for key, o in settings.overrides.items() if o.backend)
        backend += "".join(f", {_spelt(name)} for {key}" for key, name in named)
    return (
        ("engine", engine.name),
        ("world_size", f"{settings.world_size}"),
        ("backend", backend),
        ("bound to a device", f"{settings.bound}"),
        ("mixed", f"{settings.single}"),
        ("connect", settings.connect),
        ("lazy", f"{lazy if isinstance(lazy, bool) else sorted(lazy)}"),
        ("TORCH_DISTRIBUTED_DEBUG is DETAIL", f"{settings.checks_collectives}"),
        *engine.terms,
    )


@features.cached_by_backend
def _spelt(backend: str) -> str:
    """One text for "gloo", "cpu:gloo" and no backend at all, which may be the same."""
    return "+".join(sorted(features.libraries(backend)))
