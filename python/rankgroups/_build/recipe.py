"""The one description of how the C++ modules are compiled.

The installer runs this file as a script, before the package exists, so it imports nothing from it.
"""

import hashlib
import importlib.machinery
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

FLAGS = "RANKGROUPS_CXXFLAGS"
# As GCC and as Clang say it.
_ABSENT_HEADER = r"fatal error: (?:(\S+): No such file|'(\S+)' file not found)"
# What torch's own headers include, RCCL's first.
_ROCM_HEADERS = (
    "rccl/rccl.h",
    "hip/hip_runtime.h",
    "hipblas/hipblas.h",
    "hipblaslt/hipblaslt.h",
    "hipsolver/hipsolver.h",
    "hipsparse/hipsparse.h",
)


class BuildError(Exception):
    """The message gives the cause and the cure."""


class Torch(NamedTuple):
    """The facts about a torch installation that a build depends on."""

    root: Path
    version: str
    git_version: str
    cxx11_abi: bool
    cuda: str | None
    hip: str | None

    @classmethod
    def installed(cls) -> "Torch":
        import torch

        return cls(
            Path(torch.__file__).parent,
            str(torch.__version__),
            torch.version.git_version,
            torch.compiled_with_cxx11_abi(),
            torch.version.cuda,
            torch.version.hip,
        )

    def file_name(self, module: str, checksum: str) -> str:
        """Names a module that is compiled for this torch from the sources with that checksum. It
        tells builds of torch apart, even two from one commit, but not two copies of one build.
        """
        libraries = [f"{self.root}/lib/lib{name}.so" for name in ("torch_cpu", "torch_python")]
        sizes = [os.path.getsize(path) for path in libraries if os.path.exists(path)]
        abi, flags = importlib.machinery.EXTENSION_SUFFIXES[0], os.environ.get(FLAGS, "")
        facts = repr((self[1:], sizes, abi, flags, checksum))
        return f"_{module}-{hashlib.sha256(facts.encode()).hexdigest()[:24]}.so"


class Recipe(NamedTuple):
    """One module: the sources in its ``folders`` of ``csrc``, compiled as one translation unit."""

    #: "host", or "nccl" or "nccl2" for the class of torch's that it allocates.
    name: str
    torch: Torch
    csrc: Path
    folders: tuple[str, ...]
    defines: tuple[str, ...]
    includes: tuple[Path, ...]
    libraries: tuple[str, ...]
    #: What to do if a header is missing.
    header_cure: str = "install torch with its headers"

    def command(self, compiler: list[str], scratch: Path) -> list[str]:
        """Makes ``scratch / "module"``."""
        # torch's headers take most of the time, so they are parsed once for all the files.
        unit, csrc = scratch / "all.cpp", self.csrc.absolute()
        sources = [path for name in self.folders for path in (csrc / name).rglob("*.cpp")]
        unit.write_text("".join(f'#include "{source}"\n' for source in sorted(sources)))
        torch = self.torch
        # The headers lie beside the real libraries: in a wheel's folder, or in conda's prefix.
        headers = (torch.root / "lib/libc10.so").resolve().parents[1] / "include"
        system = [
            torch.root / "include",
            headers,
            headers / "torch/csrc/api/include",
            Path(sysconfig.get_path("include")),
            *self.includes,
        ]
        return [
            *compiler,
            *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
            *("-Wall", "-Wextra", f"-I{self.csrc}"),
            *(f"-D{name}" for name in ("USE_DISTRIBUTED", *self.defines)),
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.cxx11_abi)}",
            # pybind11 comes from torch's headers: another copy would not know torch's types.
            *(f"-isystem{path}" for path in system),
            *_words_in(FLAGS),
            *(str(unit), "-o", str(scratch / "module"), f"-L{torch.root / 'lib'}"),
            *(f"-l{name}" for name in ("c10", "torch_cpu", "torch_python", *self.libraries)),
        ]

    def compile(self, target: Path) -> None:
        """Makes ``target`` appear whole, or not at all."""
        compiler = find_compiler()
        if not Path(sysconfig.get_path("include"), "Python.h").exists():
            raise BuildError("Python.h is missing; install Python's headers (python3-dev)")
        with tempfile.TemporaryDirectory(prefix=f"{target.name}.", dir=target.parent) as scratch:
            command = self.command(compiler, Path(scratch))
            env = {**os.environ, "LC_ALL": "C"}
            result = subprocess.run(
                command, capture_output=True, text=True, errors="replace", env=env
            )
            if result.returncode != 0:
                if absent := re.search(_ABSENT_HEADER, result.stderr):
                    header = absent[1] or absent[2]
                    raise BuildError(f"the header {header} is missing; {self.header_cure}")
                lines = result.stderr.strip().splitlines()
                errors = [line for line in lines if "error" in line][:5] or lines[-5:]
                raise BuildError(
                    f"{compiler[0]} could not compile against torch {self.torch.version}; it needs "
                    "C++20 (GCC 11 or later, chosen by CXX). It said:\n" + "\n".join(errors)
                )
            Path(scratch, "module").replace(target)


def _words_in(variable: str) -> list[str]:
    text = os.environ.get(variable, "")
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BuildError(f"{variable} is {text!r} ({error}); quote it as for a shell") from None


def find_compiler() -> list[str]:
    named = _words_in("CXX")
    candidates = [named] if named else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    tried = ", ".join(command[0] for command in candidates)
    raise BuildError(f"found no C++ compiler (tried {tried}); install g++, or point CXX at one")


def host_recipe(torch: Torch, csrc: Path) -> Recipe:
    folders = "host", "gloo", "group", "store"
    return Recipe("host", torch, csrc, folders, ("USE_C10D_GLOO",), (csrc / "gloo_shim",), ())


def nccl_recipe(torch: Torch, csrc: Path, nccl2: bool, version: tuple[int, ...] = ()) -> Recipe:
    """For NCCL on a CUDA build of torch, or RCCL on a HIP build. ``version`` is the one of that
    library which torch was built with, and which shapes torch's classes.
    """
    defines = ("USE_C10D_NCCL", *(["RANKGROUPS_NCCL2"] if nccl2 else []))
    needed: tuple[str, ...]
    if torch.hip:
        rocm = _rocm_home()
        includes, needed = _existing(Path(rocm, "include")) if rocm else (), _ROCM_HEADERS
        where = f"torch uses the ROCm in {rocm}" if rocm else "torch finds no ROCm"
        cure = (
            f"{where}: install ROCm's development packages (with pip, rocm[devel] and then "
            "`rocm-sdk init`), or point ROCM_HOME at them"
        )
        defines += ("__HIP_PLATFORM_AMD__=1", "USE_ROCM=1")
        libraries = ("c10_hip", "torch_hip")
    elif torch.cuda:
        includes = _cuda_includes(torch.root.parent / "nvidia", torch.cuda.split(".")[0])
        needed = ("nccl.h", "cuda_runtime.h", "crt/host_config.h", "nv/target")
        cure = "install rankgroups with its `cuda` extra"
        libraries = ("c10_cuda", "torch_cuda")
    else:
        raise BuildError(f"torch {torch.version} has no GPU support; install a CUDA or ROCm build")
    found = {name: _existing(*(folder / name for folder in includes)) for name in needed}
    if missing := [name for name, paths in found.items() if not paths]:
        raise BuildError(f"the headers {', '.join(missing)} are missing; {cure}")
    header = found[needed[0]][0].read_bytes()
    ours = tuple(map(int, re.findall(rb"#define NCCL_(?:MAJOR|MINOR|PATCH) +(\d+)", header)))
    if version and ours != version:
        raise BuildError(
            f"the NCCL headers are those of {'.'.join(map(str, ours))} but torch was built with "
            f"{'.'.join(map(str, version))}; install the NCCL version that torch requires"
        )
    name = "nccl2" if nccl2 else "nccl"
    return Recipe(name, torch, csrc, ("nccl",), defines, includes, libraries, cure)


def _rocm_home() -> str | None:
    """Where torch itself compiles extensions from."""
    from torch.utils import cpp_extension

    return cpp_extension.ROCM_HOME


def _cuda_includes(wheels: Path, major: str) -> tuple[Path, ...]:
    """NVIDIA's wheels share one folder from CUDA 13, and have one each before."""
    shared = wheels / f"cu{major}" / "include"
    apart = sorted(path for path in wheels.glob("*/include") if not path.parent.name[2:].isdigit())
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    own = [shared, shared / "cccl"] if shared.exists() else apart
    return _existing(wheels / "nccl/include", *own, Path(toolkit, "include"))


def _existing(*paths: Path) -> tuple[Path, ...]:
    return tuple(path for path in paths if path.exists())


def _prebuild(csrc: Path, folder: Path, checksum: str) -> None:
    """Leaves in ``folder`` the host module for the installed torch, if that can be made now."""
    folder.mkdir(parents=True, exist_ok=True)
    target = None
    try:
        recipe = host_recipe(Torch.installed(), csrc)
        target = folder / recipe.torch.file_name("host", checksum)
        if not target.exists():
            recipe.compile(target)
    except (ImportError, BuildError) as error:
        print(f"rankgroups will compile its C++ at first use instead: {error}")
    for stale in set(folder.iterdir()) - {target}:
        shutil.rmtree(stale) if stale.is_dir() else stale.unlink()


if __name__ == "__main__":
    _prebuild(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
