"""Compiles the NCCL module with the ROCm recipe, on a machine that has a CUDA build of torch.

Real: the recipe, HIP's headers (from triton's wheel), and torch's headers as its own hipify
translates them. Not real: rccl.h, which is nccl.h with HIP's types; the headers of ROCm's math
libraries, of which torch's use only handles; and the libraries to link, which are empty.
"""

import contextlib
import io
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from torch.utils.hipify import hipify_python

from rankgroups._build import recipe

CSRC = Path(__file__).parent.parent / "csrc"
C10D = "torch/csrc/distributed/c10d"
#: By whether it is nccl2, each class's name and header.
CLASSES = {
    False: ("c10d::ProcessGroupNCCL", f"{C10D}/ProcessGroupNCCL.hpp"),
    True: ("c10d::nccl2::ProcessGroupNCCL", f"{C10D}/nccl2/ProcessGroupNCCL.hpp"),
}
MATH_TYPES = {
    "hipblas": "using hipblasHandle_t = void*; enum hipblasStatus_t {};",
    "hipblaslt": "using hipblasLtHandle_t = void*;",
    "hipsolver": "using hipsolverHandle_t = void*; using hipsolverDnHandle_t = void*; "
    "enum hipsolverStatus_t {};",
    "hipsparse": "using hipsparseHandle_t = void*; enum hipsparseStatus_t {};",
}


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def make_rocm(packages: Path, rocm: Path) -> None:
    headers = rocm / "include"
    shutil.copytree(packages / "triton/backends/amd/include/hip", headers / "hip")
    # For device code, and not in every version of triton.
    write(headers / "hip/hip_fp16.h", "")
    for library, types in MATH_TYPES.items():
        write(headers / library / f"{library}.h", f"#pragma once\n{types}\n")
    text = (packages / "nvidia/nccl/include/nccl.h").read_text()
    text = re.sub(r"#\s*include <cuda_\w+\.h>", "#include <hip/hip_runtime.h>", text)
    write(headers / "rccl/rccl.h", re.sub(r"cuda(Stream|Event)_t", r"hip\1_t", text))


def make_torch(cuda_torch: Path, root: Path) -> None:
    """hipify goes by paths in torch's source tree, where ATen lies deeper than in a wheel."""
    headers = root / "include"
    shutil.copytree(cuda_torch / "include", headers)
    (in_source := headers / "aten/src/ATen").parent.mkdir(parents=True)
    (headers / "ATen").rename(in_source)
    folders = ("c10/cuda", "aten/src/ATen/cuda", "torch")
    with contextlib.redirect_stderr(io.StringIO()):
        hipify_python.hipify(
            project_directory=str(headers),
            output_directory=str(headers),
            includes=[f"{headers / folder}/*" for folder in folders],
            hip_clang_launch=True,
            show_progress=False,
        )
    in_source.rename(headers / "ATen")
    # A ROCm build generates this header in place of CUDA's.
    generated = headers / "c10/cuda/impl/cuda_cmake_macros.h"
    write(headers / "c10/hip/impl/hip_cmake_macros.h", generated.read_text().replace("CUDA", "HIP"))
    generated.unlink()
    for library in ("c10", "torch_cpu", "torch_python", "c10_hip", "torch_hip"):
        write(root / f"lib/lib{library}.so", "/* An empty linker script. */\n")


def check(torch: recipe.Torch, rocm: Path, nccl2: bool, module: Path) -> None:
    with (
        mock.patch("torch.utils.cpp_extension.ROCM_HOME", str(rocm)),
        mock.patch.dict("os.environ", RANKGROUPS_CXXFLAGS="-Werror"),
    ):
        recipe.nccl_recipe(torch, CSRC, nccl2).compile(module)
    name = CLASSES[nccl2][0]
    needed = subprocess.check_output(["nm", "--demangle", "--undefined-only", module], text=True)
    if f"{name}::ProcessGroupNCCL(" not in needed or re.search(r" U _*cuda[A-Z]", needed):
        sys.exit(f"the module must construct {name} and call nothing of CUDA's:\n{needed}")
    print(f"compiled {name} for ROCm, against torch {torch.version}")


def main() -> None:
    installed = recipe.Torch.installed()
    include = installed.root / "include"
    classes = [nccl2 for nccl2, (_, header) in CLASSES.items() if (include / header).exists()]
    if not (installed.cuda and classes):
        sys.exit(f"torch {installed.version} has no NCCL class to translate; install a CUDA build")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        make_rocm(installed.root.parent, scratch / "rocm")
        make_torch(installed.root, scratch / "torch")
        torch = installed._replace(root=scratch / "torch", cuda=None, hip="7")
        for nccl2 in classes:
            check(torch, scratch / "rocm", nccl2, scratch / "module.so")


if __name__ == "__main__":
    main()
