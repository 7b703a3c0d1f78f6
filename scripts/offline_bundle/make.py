"""Packs rankgroups, its tests and all that they need beside torch and pytest into one archive."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
NAME = "rankgroups-offline"
MOST_BYTES = 30_000_000

# All work as plain Python, so one copy serves every version of Python.
PACKAGES = ("pyyaml", "tqdm", "cloudpickle", "pytest-timeout", "pytest-xdist", "execnet")
OLDEST_PYTHON = "3.10"
# By CUDA's major version, the wheels with the two folders of headers that torch's wheels lack.
HEADERS = {
    "12": ("nvidia-cuda-nvcc-cu12", "nvidia-cuda-cccl-cu12"),
    "13": ("nvidia-cuda-crt>=13,<14", "nvidia-cuda-cccl>=13,<14"),
}


def install(target: Path, *arguments: object) -> None:
    pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile")
    subprocess.run([*pip, "--target", target, *map(str, arguments)], check=True)


def add_packages(site: Path, source: Path) -> None:
    install(site, f"--python-version={OLDEST_PYTHON}", "--only-binary=:all:", *PACKAGES)
    for compiled in list(site.rglob("*.so")):
        compiled.unlink()
    shutil.rmtree(site / "bin", ignore_errors=True)
    install(site, source)
    shutil.rmtree(site / "bin")
    # It holds the path of this checkout.
    for origin in site.glob("*.dist-info/direct_url.json"):
        origin.unlink()


def add_headers(folder: Path, wheels: tuple[str, ...], scratch: Path) -> None:
    install(scratch, *wheels)
    for name in ("crt", "nv"):
        shutil.copytree(next(scratch.glob(f"nvidia/*/include/{name}")), folder / "include" / name)
    for notes in scratch.glob("*.dist-info"):
        shutil.copytree(notes, folder / "licenses" / notes.stem)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", type=Path, help="pack this wheel instead of building one")
    parser.add_argument("--folder", type=Path, default=ROOT / "dist", help="where to write it")
    options = parser.parse_args()
    if options.wheel and not options.wheel.is_file():
        parser.error(f"there is no wheel {options.wheel}; name one, or leave out --wheel")
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch, NAME)
        add_packages(top / "site", options.wheel or ROOT)
        for major, wheels in HEADERS.items():
            add_headers(top / f"cuda-{major}", wheels, Path(scratch, major))
        shutil.copytree(ROOT / "tests", top / "tests", ignore=shutil.ignore_patterns("__pycache__"))
        for path in ("pyproject.toml", "LICENSE", "docs/selftest.md", HERE / "run.py"):
            shutil.copy(ROOT / path, top)
        archive = Path(shutil.make_archive(str(top), "gztar", scratch, NAME))
        if (size := archive.stat().st_size) >= MOST_BYTES:
            sys.exit(f"the archive has {size:,} bytes, and must stay under {MOST_BYTES:,}")
        options.folder.mkdir(parents=True, exist_ok=True)
        print(f"{shutil.move(archive, options.folder / archive.name)}: {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
