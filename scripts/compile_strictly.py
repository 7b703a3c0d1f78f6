"""Checks the checkout's C++ against the installed torch, with warnings as errors."""

import subprocess
import tempfile
from pathlib import Path

from rankgroups._build import loader, recipe

CSRC = Path(__file__).parent.parent / "csrc"
# For clang. A method that only some versions of torch have cannot be marked `override`.
ALLOWED = "-Wno-inconsistent-missing-override", "-Wno-unused-command-line-argument"


def main() -> None:
    modules = ["host", *(["nccl"] if recipe.Torch.installed().cuda else [])]
    for module in modules:
        build = loader.recipe_for(loader.variant(module))._replace(csrc=CSRC)
        with tempfile.TemporaryDirectory() as scratch:
            compiler = [*recipe.find_compiler(), "-fsyntax-only", "-Werror", *ALLOWED]
            subprocess.run(build.command(compiler, Path(scratch)), check=True)


if __name__ == "__main__":
    main()
