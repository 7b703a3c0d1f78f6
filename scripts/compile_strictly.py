"""Checks the checkout's C++ against the installed torch, with warnings as errors."""

import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from rankgroups._build import loader, recipe


def main() -> None:
    modules = ["host", *(["nccl"] if recipe.Torch.installed().cuda else [])]
    for module in modules:
        build = replace(loader.recipe_for(module), csrc=Path(__file__).parent.parent / "csrc")
        with tempfile.TemporaryDirectory() as scratch:
            compiler = [*recipe.find_compiler(), "-fsyntax-only", "-Werror"]
            subprocess.run(build.command(compiler, Path(scratch)), check=True)


if __name__ == "__main__":
    main()
