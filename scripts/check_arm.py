"""Cross-builds rankgroups for aarch64, and runs real ranks under qemu. `make test-arm` runs it.

Emulation shows that the code compiles, loads and works with Arm's torch. It runs on this machine's
memory model, which is stricter than Arm's, and says nothing of speed or of other page sizes.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TARGET, COMPILER, QEMU = "aarch64-unknown-linux-gnu", "aarch64-linux-gnu-g++", "qemu-aarch64-static"
#: Where Debian's cross compiler keeps glibc.
SYSROOT = "/usr/aarch64-linux-gnu"
#: Arm's torch crashes as it loads if it finds this machine's CPU caches described in sysfs.
WITHOUT_CACHES = (
    *("unshare", "--map-root-user", "--mount", "sh", "-ec"),
    'for each in /sys/devices/system/cpu/cpu[0-9]*/cache; do mount -t tmpfs none $each; done; "$@"',
    "sh",
)


def run(*command: object, **env: str) -> None:
    if subprocess.run(list(map(str, command)), cwd=ROOT, env=os.environ | env).returncode != 0:
        sys.exit(f"failed: {' '.join(map(str, command))}")


def install(wheel: Path, torch: str, site: Path) -> None:
    """The wheel gives all but the Rust modules."""
    version = site.parent.name.removeprefix("python")
    platform = "--python-platform=aarch64-manylinux_2_28", f"--python-version={version}"
    packages = torch, "numpy", "pyyaml", "tqdm", "nvidia-cuda-crt>=13", "nvidia-cuda-cccl>=13"
    run("uv", "pip", "install", "--quiet", *platform, "--target", site, *packages)
    for earlier in filter(Path.is_dir, site.glob("rankgroups*")):
        shutil.rmtree(earlier)
    zipfile.ZipFile(wheel).extractall(site)
    built = ROOT / "build/arm/target"
    for package, module in (("rankgroups-python", "_core"), ("rankgroups-bench", "_bench")):
        run(
            *("cargo", "build", "--quiet", "--release", "--locked", "--all-features"),
            *("--package", package, "--target", TARGET, "--target-dir", built),
            CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=COMPILER,
            PYO3_BUILD_EXTENSION_MODULE="1",
            PYO3_NO_PYTHON="1",
        )
        shutil.copy(
            built / TARGET / f"release/lib{module}.so", site / f"rankgroups/{module}.abi3.so"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="this machine's abi3 wheel")
    parser.add_argument("prefix", type=Path, help="that of an aarch64 Python")
    parser.add_argument("--torch", default="torch", help="a pip requirement")
    options = parser.parse_args()
    if not all(map(shutil.which, (COMPILER, QEMU))):
        parser.error(f"it needs {COMPILER} and {QEMU}: g++-aarch64-linux-gnu and qemu-user-static")
    prefix = options.prefix.resolve()
    install(options.wheel, options.torch, next(prefix.glob("lib/python3.??/site-packages")))
    command = (
        *WITHOUT_CACHES,
        QEMU,
        "-cpu",
        "neoverse-n1",
        "-L",
        SYSROOT,
        prefix / "bin/python",
        "-m",
        "rankgroups",
    )
    env = {"CXX": COMPILER, "RES_OPTIONS": "attempts:0", "GLOO_SOCKET_IFNAME": "lo"}
    run(*command, "build", "--nccl", **env)
    with tempfile.TemporaryDirectory() as scratch:
        run(*command, "selftest", "--rounds=1", "--timeout=300", f"--output={scratch}/a", **env)
    # Groups of over 16 ranks connect on demand, through gloo's private functions.
    run(*command, "demo", "--engine", "native", "--mesh", "dp=18", **env)


if __name__ == "__main__":
    main()
