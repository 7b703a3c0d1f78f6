"""Compile the C++ for the installed torch now, rather than at first use."""

import argparse

from rankgroups.cli.common import Output
from rankgroups.errors import NativeUnavailable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nccl",
        action=argparse.BooleanOptionalAction,
        help="require or skip the NCCL module (default: build it if that is possible)",
    )


def run(options: argparse.Namespace) -> Output:
    from rankgroups._extension import cache, loader
    from rankgroups._extension.recipe import BuildError

    paths: dict[str, str | None] = {}
    lines = []
    for module, load in (("host", loader.load_host), ("nccl", loader.load_nccl)):
        if module == "nccl" and options.nccl is False:
            continue
        try:
            recipe = loader.recipe_for(module)
            if cache.find(recipe) is None:
                cache.build(recipe)
            paths[module] = load().path
            lines.append(f"{module}: {paths[module]}")
        except (BuildError, NativeUnavailable) as error:
            if module == "host" or options.nccl:
                raise NativeUnavailable(f"cannot build the {module} module: {error}") from None
            paths[module] = None
            lines.append(f"{module}: not built, because {error}")
    return Output("\n".join(lines), paths)
