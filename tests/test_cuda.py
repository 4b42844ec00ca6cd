"""What can be shown of the CUDA back end with no GPU. The op and kernel tests add their `cuda-shim` runs."""

import itertools
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import meshfuser
from meshfuser import DataType, ops
from meshfuser._codegen import nvrtc
from meshfuser._codegen.cuda import Cuda
from meshfuser._compiler.inputs import CallOptions, check_kinds
from meshfuser._core import DeviceMesh, Layout
from meshfuser._frontends.pytorch.builder import Builder
from meshfuser._ops.foreign import Foreign
from meshfuser._ops.writing import IndexAdd
from meshfuser._runtime.backend import CudaBackend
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
@pytest.mark.sampled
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
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            third_gpu = backend.CudaBackend(torch.device("cuda", 3))
        third_gpu.graphs = None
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


def test_a_card_that_nvrtc_does_not_know(monkeypatch):
    with monkeypatch.context() as patch:  # a plan made meanwhile would leave this card in the cache of back ends
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_capability", lambda device: (3, 0))
        with pytest.warns(UserWarning, match="no NVRTC for a GPU of compute capability 3.0, so it runs op by op"):
            assert not CudaBackend(torch.device("cuda", 0)).kernel_dtypes
    assert nvrtc.architecture_for(9, 0) == "sm_90" and nvrtc.architecture_for(9, 9) == "compute_90"
    launches, _ = planned(ops.neg, ghost(9))
    (ptx,) = nvrtc.compiled(Cuda(), launches, nvrtc.architecture_for(99, 0)).values()
    assert f".entry {launches[0].name}".encode() in ptx and ptx.endswith(b"\0")


@pytest.mark.parametrize("rows", [1, 8])
def test_matmuls_compile_without_spills_and_use_wide_accesses(rows):
    x, weight = ghost(rows, 4096, dtype=torch.bfloat16), ghost(4096, 4096, dtype=torch.bfloat16)
    for function in (ops.linear, ops.matmul):
        (launch,), source = planned(function, x, weight)
        ptx, _ = nvrtc.compile_source(source, "sm_90", output="PTX")
        _, log = nvrtc.compile_source(source, "sm_90", "--ptxas-options=-v")
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log
        assert re.search(rb"ld\.global\S*\.v(4\.[buf]32|2\.[bu]64)", ptx) and launch.tasks // launch.tiling.teams >= 256


def test_activations_are_accurate_at_every_size(target):
    x = torch.cat([torch.linspace(-30, 30, 20_001), torch.tensor([0, 1e-30, 89, 104, 1e18, -1e-30, -89, -104, -1e18])])
    x = torch.cat([x, torch.tensor([torch.nan])]).requires_grad_()
    functions = torch.sigmoid, F.silu, F.gelu, partial(F.gelu, approximate="tanh")

    def each(xs):
        return [f(x) for f, x in zip(functions, xs, strict=True)]

    def with_gradients(function, x):
        outputs = function(xs := [x.detach().requires_grad_() for _ in functions])
        return [y.detach().cpu().float() for y in (*outputs, *torch.autograd.grad([y.sum() for y in outputs], xs))]

    found = with_gradients(meshfuser.compile(each), x.to(target.device))
    assert_matches(found, with_gradients(each, x.double()), tolerance=2e-6)


def test_a_traced_function_may_read_a_cpu_tensor_beside_those_on_a_gpu():
    """The meta device plays the GPU."""
    x, table = torch.ones(4, 9), torch.ones(9, 2)[:, 0]
    (definition, fd), options = (Builder(), define(ops.mul, x, table)), CallOptions(device=torch.device("meta"))
    vals = [definition.input(DataType.Float, y.shape) for y in (x, table)]
    definition.fusion.add_output(definition.mul(*vals))
    checked = check_kinds(definition, [x.to("meta"), table], options, 0)
    assert (checked.device.type, checked.unresolved, checked.strides[1]) == ("meta", [1], (1,))
    definition.fusion.add_output(definition.neg(vals[1]), vals[1])
    with pytest.raises(RuntimeError, match="is written to, so it must be on meta, but is on the CPU"):
        check_kinds(definition, [x.to("meta"), table], options, 0)
    with pytest.raises(RuntimeError, match="Move them to one device"):
        fd.execute([x.to("meta"), table])


def test_replicas_use_no_atomic_sums_on_a_gpu():
    def op_on(layout):
        (result := Builder().input(DataType.Float, [4])).layout = layout
        function = lambda device, shapes: [torch.are_deterministic_algorithms_enabled()]  # noqa: E731
        op = Foreign("probe", function, ((DataType.Float, (4,)),), ((None,),))
        return op.localized(SimpleNamespace(inputs=[], outputs=[result]), [[4]], 0).on(torch.device("cuda"))()

    assert op_on(Layout(DeviceMesh([0, 1], [2]))) and not op_on(Layout())
    assert not torch.are_deterministic_algorithms_enabled()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        IndexAdd(0, 3).reference(torch.ones(5, 2), torch.tensor([0, 1, 1, 2, 0]))
    assert "aten::index_add_" not in {event.name for event in profile.events()}
