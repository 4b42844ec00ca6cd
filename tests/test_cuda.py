"""What can be shown of the CUDA back end with no GPU. The op and kernel tests add their `cuda-shim` runs."""

import itertools
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import meshfuser
from meshfuser import ops
from meshfuser._codegen import nvrtc
from support.cuda_shim import KernelFault, ShimBackend
from support.processes import run, script
from support.programs import assert_matches, define
from workloads import GPU_SHAPE, workloads

pytestmark = pytest.mark.nvrtc


def planned(function, *inputs):
    """The launches of a plan. Its tensors are never touched, so they may be huge."""
    plan = define(function, *inputs).plan(inputs, target="cuda")
    return [launch for kernel in plan._lowered.generated.values() for launch in kernel.launches], plan.kernels[0].source


def ghost(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


VARIANTS = list(itertools.product(["sm_80", "sm_90", "sm_100"], [torch.float32, torch.bfloat16]))


@pytest.mark.parametrize(("architecture", "dtype"), VARIANTS)
@pytest.mark.parametrize("name", workloads(*GPU_SHAPE))
def test_benchmark_kernels_compile_without_spills_and_use_wide_accesses(pytestconfig, name, architecture, dtype):
    turn = list(workloads(*GPU_SHAPE)).index(name) % len(VARIANTS)
    if VARIANTS[turn] != (architecture, dtype) and not pytestconfig.getoption("--full"):
        pytest.skip("the kernels take turns at these, unless with --full")
    workload = workloads(*GPU_SHAPE)[name]
    inputs = workload.inputs(dtype, "meta")
    kernel = workload.forward_fusion(meshfuser, inputs).plan(inputs, target="cuda").kernels[-1]
    _, log = nvrtc.compile_source(kernel.source, architecture, "--ptxas-options=-v")
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
    ptx = nvrtc.compile_source(kernel.source, "sm_90", output="PTX")[0].decode()
    # Random bits take 64-bit lanes, so a thread has only four.
    is_narrow = "dropout" in name and dtype is torch.bfloat16
    assert re.search(r"ld\.global\S*\.v(4\.[buf]32|2\.[bu]64)", ptx) or is_narrow
    assert not re.search(r"\b(atom|red)\.", ptx)


def test_the_kernel_takes_exactly_the_words_that_the_executor_packs():
    (launch,), source = planned(lambda x, y: x * y + 2, ghost(99, 7), ghost(7))
    ptx = nvrtc.compile_source(source, "sm_90", output="PTX")[0].decode()
    assert re.findall(r"\.param \.align 8 \.b8 \w+\[(\d+)\]", ptx) == [str(8 * len(launch.words))]
    assert f".maxntid {launch.tiling.threads}" in ptx


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_kernels_source_also_compiles_with_nvcc(tmp_path):
    _, source = planned(lambda x: ops.cast(x - ops.sum(x, [1], True), x.dtype()), ghost(99, 770, dtype=torch.float16))
    (tmp_path / "kernel.cu").write_text(source)
    run("nvcc", "-std=c++17", "-arch=sm_90", "-w", "-cubin", "kernel.cu", cwd=tmp_path)
    assert (tmp_path / "kernel.cubin").read_bytes().startswith(b"\x7fELF")


def test_indices_are_64_bit_only_when_needed():
    def index_type(x):
        launches, source = planned(ops.neg, x)
        nvrtc.compile_source(source, "sm_90")
        return launches[0].tiling.index_type

    assert index_type(ghost(2**15, 2**15)) == "i32"
    assert index_type(ghost(2**16, 2**15)) == "i64"
    assert index_type(ghost(2**16, 2**16)[:, :8]) == "i64"


@pytest.mark.parametrize(
    ("shape", "dims"), [((2, 1 << 24), [1]), ((1 << 25,), [0]), ((1 << 20, 32), [0]), ((16384, 4096), [0])]
)
def test_few_long_rows_still_fill_the_card(shape, dims):
    (first, _), _ = planned(lambda x: ops.sum(x, dims), ghost(*shape))
    assert (blocks := -(-first.tasks // first.tiling.teams)) >= 2 * 132 and blocks * first.tiling.threads >= 132 * 1024


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("extent - first < W ? extent - first : W", "W", "out-of-bounds read"),
        ("__syncthreads();\n", "", "race on shared memory"),
        ("__syncthreads();  //", "//", "race on shared memory"),
        ("task < count ? task : count - 1", "task", "out-of-bounds"),
        ("Index(1), live", "Contiguous{}, live", "misaligned"),
    ],
)
def test_the_shim_catches_a_planted_fault(use_backend, old, new, fault):
    x = torch.randn(3, 333)

    def execute(edit):
        use_backend(ShimBackend(edit))
        return define(lambda x: (ops.sum(x, [1]), ops.max(x, [1])), x).execute([x])

    assert_matches(execute(lambda source: source), [x.sum(1), x.amax(1)])
    with pytest.raises(KernelFault, match=fault):
        execute(lambda source: source.replace(old, new))


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch loads the real driver first")
def test_launching_through_the_real_bindings_and_a_mock_driver(tmp_path):
    run(
        "cc",
        "-shared",
        "-fPIC",
        "-w",
        "-Wl,-soname,libcuda.so.1",
        Path(__file__).parent / "support/mock_driver.c",
        "-o",
        tmp_path / "libcuda.so.1",
    )
    path = script(
        tmp_path,
        """
        import ctypes, threading, pytest, torch, meshfuser
        ctypes.CDLL("./libcuda.so.1", ctypes.RTLD_GLOBAL)
        from meshfuser._compiler import pipeline
        from meshfuser._base import _torch
        from meshfuser._runtime import assemble, backend

        streams = iter([11, 22, 666])
        _torch.current_raw_stream = lambda index: next(streams)
        torch.cuda.get_device_capability = lambda device: (9, 0)
        third_gpu = backend.CudaBackend(torch.device("cuda", 3))
        pipeline.backend = assemble.backend = lambda device: third_gpu

        x = torch.ones(5000)
        with meshfuser.FusionDefinition() as fd:
            fd.add_output(-fd.from_pytorch(x))
        outputs = fd.execute([x])
        other = threading.Thread(target=lambda: outputs.extend(fd.execute([x])))
        other.start(), other.join()
        with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE"):
            fd.execute([x])
        print(x.data_ptr(), *(out.data_ptr() for out in outputs))
        """,
    )
    load, *launches, _, pointers = run(sys.executable, path, cwd=tmp_path).stdout.splitlines()
    x, *outputs = pointers.split()
    assert load == "load ELF context=103"
    assert launches == [
        f"launch grid=5,1,1 block=256,1,1 shared=0 stream={stream} context=103 depth=1 words=1250,5000,{x},{out}"
        for stream, out in zip([11, 22], outputs, strict=True)
    ]
