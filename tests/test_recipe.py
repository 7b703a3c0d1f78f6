"""How the C++ is compiled for each kind of torch. Nothing here has run on ROCm."""

from dataclasses import replace
from pathlib import Path

import harness
import pytest
import torch.distributed as dist

import rankgroups as rg
from rankgroups._extension import recipe

CSRC = harness.ROOT / "csrc"


def fake_torch(root, cuda=None, hip=None):
    return recipe.Torch(root / "torch", "2.11.0", "abc", True, cuda, hip)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_a_hip_build_compiles_against_rccl(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    torch = fake_torch(tmp_path, hip="7.1")
    with pytest.raises(recipe.BuildError, match=r"rccl/rccl\.h.*ROCM_PATH"):
        recipe.nccl_recipe(torch, CSRC, nccl2=False)
    touch(tmp_path / "rocm/include", "rccl/rccl.h", "hip/hip_runtime.h")
    command = set(recipe.nccl_recipe(torch, CSRC, nccl2=False).command(["c++"], tmp_path))
    assert {"-D__HIP_PLATFORM_AMD__=1", "-DUSE_ROCM=1", "-DUSE_C10D_NCCL"} <= command
    assert {"-lc10_hip", "-ltorch_hip", f"-isystem{tmp_path}/rocm/include"} <= command
    assert not {"-lc10_cuda", "-ltorch_cuda"} & command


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
        from rankgroups._extension import loader

        loader.load_nccl = None
        rg.init_dist([(0,)], device="cpu")[(0,)].device_group.size()
        dist.destroy_process_group()

    job.run(1, main)


def test_the_fingerprint_follows_torch_and_the_sources(tmp_path):
    touch(tmp_path, "csrc/host/a.cpp")
    torch = fake_torch(tmp_path)
    first = recipe.host_recipe(torch, tmp_path / "csrc")
    seen = {
        first.fingerprint(),
        replace(first, torch=replace(torch, root=Path("/a"))).fingerprint(),
    }
    assert len(seen) == 1
    for change in ({"version": "2.11.1"}, {"git_version": "abd"}, {"cxx11_abi": False}):
        seen.add(replace(first, torch=replace(torch, **change)).fingerprint())
    (tmp_path / "csrc/host/a.cpp").write_text("// changed")
    assert len(seen | {first.fingerprint()}) == 5
