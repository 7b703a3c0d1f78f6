"""Compile the C++ for the installed torch now, for every user of this installation."""

import argparse

from rankgroups._tools.cli.common import Output
from rankgroups._tools.progress import progress
from rankgroups.errors import NativeUnavailable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nccl",
        action=argparse.BooleanOptionalAction,
        help="require or skip the NCCL module (default: build it if that is possible)",
    )


def run(options: argparse.Namespace) -> Output:
    from rankgroups._build import cache
    from rankgroups._build.recipe import BuildError

    modules = ["host"] if options.nccl is False else ["host", "nccl"]
    paths: dict[str, str | None] = {}
    lines = []
    with progress("build", len(modules)) as begin:
        for module in modules:
            begin(f"the {module} module")
            try:
                paths[module] = _build(module)
                lines.append(f"{module}: {paths[module]}")
            except (BuildError, NativeUnavailable) as error:
                reason = cache.explained(error)
                if module == "host" or options.nccl:
                    raise NativeUnavailable(f"cannot build the {module} module: {reason}") from None
                paths[module] = None
                lines.append(f"{module}: not built, because {reason}")
    return Output("\n".join(lines), paths)


def _build(module: str) -> str:
    from rankgroups._build import cache, loader

    for name in loader.variants(module):
        # A module from a wheel needs none of the headers that a recipe looks for.
        if not cache.is_installed(name):
            cache.install(loader.recipe_for(name))
    return str(loader.load_host() if module == "host" else loader.load_nccl())
