"""Makes a wheel for this CPython that holds the C++ modules, from the wheel that suits any.

`make dist` runs it. It needs uv, wheel, patchelf and auditwheel on PATH.
"""

import argparse
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PLATFORM = f"manylinux_2_28_{platform.machine()}"
#: Every release of the three newest minor versions.
TORCH_VERSIONS = ("2.14.0", "2.14.1", "2.15.0", "2.16.0")
# A program has imported torch, and so loaded these, before it loads a module.
TORCHS_LIBRARIES = ("libc10*", "libtorch*")


def run(*command: object, **env: str) -> str:
    words = list(map(str, command))
    return subprocess.check_output(words, env=os.environ | env, text=True).strip()


def portable_compiler(toolchain: Path, oldest: Path, scratch: Path) -> str:
    """Returns a command that needs no newer libstdc++ than the one in ``oldest``. What that lacks
    is linked statically, and hidden.
    """
    compiler = next(toolchain.glob("bin/*-linux-gnu-g++"))
    archive = run(compiler, "-print-file-name=libstdc++.a")
    (scratch / "libstdc++.so").write_text(f'INPUT("{oldest}/lib/libstdc++.so.6" "{archive}")\n')
    flags = [f"-L{scratch}", "-static-libgcc", "-Wl,--exclude-libs,ALL,--gc-sections", "-s"]
    return shlex.join([str(compiler), *flags])


def compile_modules(version: str, wheel: Path, compiler: str, oldest: Path, folder: Path) -> None:
    print(f"compiling for torch {version}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        env, cache = Path(name, "env"), Path(name, "cache")
        run("uv", "venv", "--quiet", "--python", sys.executable, env)
        wanted = f"torch=={version}", "numpy", f"{wheel}[cuda]"
        run("uv", "pip", "install", "--quiet", "--python", env, *wanted)
        variables = {"CXX": compiler, "RANKGROUPS_CACHE_DIR": str(cache), "RANKGROUPS_CXXFLAGS": ""}
        run(env / "bin/rankgroups", "build", "--nccl", **variables)
        # auditwheel cannot see a newer symbol that has no version. Without it, this load fails.
        old_library = str(oldest / "lib/libstdc++.so.6")
        run(env / "bin/rankgroups", "build", "--nccl", LD_PRELOAD=old_library, **variables)
        for module in cache.glob("*.so"):
            run("patchelf", "--remove-rpath", module)
            shutil.copy(module, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="the new one is written beside it")
    parser.add_argument("toolchain", type=Path, help="a prefix with GCC and glibc 2.28's sysroot")
    parser.add_argument("oldest", type=Path, help="a prefix with the oldest libstdc++ to support")
    parser.add_argument("--torch", nargs="+", default=TORCH_VERSIONS, metavar="VERSION")
    options = parser.parse_args()
    wheel, tag = options.wheel.resolve(), "cp{}{}".format(*sys.version_info)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        compiler = portable_compiler(options.toolchain.resolve(), options.oldest.resolve(), scratch)
        run("wheel", "unpack", "--dest", scratch, wheel)
        (contents,) = scratch.glob("rankgroups-*")
        (prebuilt := contents / "rankgroups/prebuilt").mkdir()
        for version in options.torch:
            compile_modules(version, wheel, compiler, options.oldest.resolve(), prebuilt)
        run("wheel", "pack", "--dest-dir", scratch, contents)
        tags = f"--python-tag={tag}", f"--abi-tag={tag}"
        tagged = scratch / run("wheel", "tags", "--remove", *tags, *scratch.glob("*.whl"))
        excluded = (f"--exclude={pattern}" for pattern in TORCHS_LIBRARIES)
        place = "--only-plat", "--plat", PLATFORM, "--wheel-dir", wheel.parent
        run("auditwheel", "repair", *excluded, *place, tagged)


if __name__ == "__main__":
    main()
