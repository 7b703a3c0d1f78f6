"""How the C++ is compiled for each kind of torch. `make test-rocm` compiles it for ROCm."""

import hashlib
import importlib
import os
import sys
from pathlib import Path

import harness
import pytest
import torch
import torch.distributed as dist

import rankgroups as rg
from rankgroups._build import cache, recipe

CSRC = harness.ROOT / "csrc"


def fake_torch(root, cuda=None, hip=None):
    return recipe.Torch(root / "torch", "2.11.0", "abc", True, cuda, hip)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_a_hip_build_compiles_against_rccl(tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "_rocm_home", lambda: str(tmp_path / "rocm"))
    torch = fake_torch(tmp_path, hip="7.1")
    with pytest.raises(recipe.BuildError, match=r"rccl/rccl\.h.*ROCM_HOME"):
        recipe.nccl_recipe(torch, CSRC, nccl2=False)
    touch(tmp_path / "rocm/include", *set(recipe._ROCM_HEADERS) - {"hipblas/hipblas.h"})
    with pytest.raises(recipe.BuildError, match=r"headers hipblas/hipblas\.h are .*/rocm: install"):
        recipe.nccl_recipe(torch, CSRC, nccl2=False)
    touch(tmp_path / "rocm/include", "hipblas/hipblas.h")
    command = set(recipe.nccl_recipe(torch, CSRC, nccl2=False).command(["c++"], tmp_path))
    assert {"-D__HIP_PLATFORM_AMD__=1", "-DUSE_ROCM=1", "-DUSE_C10D_NCCL"} <= command
    assert {"-lc10_hip", "-ltorch_hip", f"-isystem{tmp_path}/rocm/include"} <= command
    assert not {"-lc10_cuda", "-ltorch_cuda"} & command


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch looks only in a GPU build")
def test_rocm_is_looked_for_as_torch_does(job, tmp_path):
    touch(tmp_path, "by-hipcc/bin/hipcc", "packages/_rocm_sdk_devel/__init__.py")
    (tmp_path / "by-hipcc/bin/hipcc").chmod(0o755)

    def main(rank):
        from torch.utils import cpp_extension

        def found():
            importlib.reload(cpp_extension)
            return Path(recipe._rocm_home()).name

        torch.version.hip = torch.version.rocm = "7.1.0"
        for name in ("ROCM_HOME", "ROCM_PATH"):
            os.environ.pop(name, None)
        os.environ["PATH"] += f":{tmp_path}/by-hipcc/bin"
        assert found() == "by-hipcc"
        sys.path.append(str(tmp_path / "packages"))
        knows_pip = "_rocm_sdk_devel" in Path(cpp_extension.__file__).read_text()
        assert found() == ("_rocm_sdk_devel" if knows_pip else "by-hipcc")
        for name in ("ROCM_PATH", "ROCM_HOME"):
            os.environ[name] = str(tmp_path / name)
            assert found() == name

    job.run(1, main)


def test_a_header_that_the_compiler_misses_is_named(tmp_path):
    touch(tmp_path, "csrc/host/a.cpp")
    (tmp_path / "csrc/host/a.cpp").write_text("#include <hipfft/hipfft.h>\n")
    build = recipe.host_recipe(fake_torch(tmp_path), tmp_path / "csrc")._replace(header_cure="cure")
    with pytest.raises(recipe.BuildError, match=r"^the header hipfft/hipfft\.h is missing; cure$"):
        build.compile(tmp_path / "module.so")


def test_the_installed_torch_is_detected_as_hip(monkeypatch):
    monkeypatch.setattr("torch.version.hip", "7.1")
    assert recipe.Torch.installed().hip == "7.1"


@pytest.mark.parametrize(
    ("cuda", "folders"), [("13.0", {"nccl", "cu13"}), ("12.8", {"nccl", "cuda_runtime"})]
)
def test_a_cuda_build_takes_the_headers_of_its_own_version(tmp_path, monkeypatch, cuda, folders):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "none"))
    touch(tmp_path / "nvidia", "nccl/include/nccl.h")
    for folder in ("cu13", "cuda_runtime"):
        headers = ("cuda_runtime.h", "crt/host_config.h", "nv/target")
        touch(tmp_path / "nvidia" / folder / "include", *headers)
    includes = recipe.nccl_recipe(fake_torch(tmp_path, cuda), CSRC, nccl2=True).includes
    assert {path.parent.name for path in includes} == folders


def test_a_cpu_build_has_no_nccl_module(tmp_path):
    with pytest.raises(recipe.BuildError, match="no GPU support"):
        recipe.nccl_recipe(fake_torch(tmp_path), CSRC, nccl2=False)


def test_cpu_groups_do_not_load_the_nccl_module(job):
    def main(rank):
        from rankgroups._build import loader

        loader.load_nccl = None
        rg.init_dist([(0,)], device="cpu")[(0,)].device_group.size()
        dist.destroy_process_group()

    job.run(1, main)


def test_a_modules_name_follows_torch_and_the_sources(tmp_path):
    torch = fake_torch(tmp_path)
    seen = {own.file_name("host", "1") for own in (torch, torch._replace(root=Path("/a")))}
    assert len(seen) == 1
    for change in ({"version": "2.11.1"}, {"git_version": "abd"}, {"cxx11_abi": False}):
        seen.add(torch._replace(**change).file_name("host", "1"))
    touch(tmp_path, "torch/lib/libtorch_cpu.so")
    assert len(seen | {torch.file_name("host", checksum) for checksum in "12"}) == 6


def test_the_installed_checksum_is_that_of_the_installed_sources():
    folder = cache.INSTALLED / "csrc"
    sources = sorted(str(path) for path in folder.rglob("*") if path.suffix in (".h", ".cpp"))
    each = [hashlib.sha256(Path(path).read_bytes()) for path in (*sources, recipe.__file__)]
    whole = hashlib.sha256("".join(own.hexdigest() for own in each).encode())
    assert (folder / "checksum").read_text() == whole.hexdigest()
