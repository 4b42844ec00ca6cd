import gc
import io
import math
import os
import platform
import tempfile
import zlib

import pytest
import torch
from hypothesis import HealthCheck, settings

from meshfuser import Communicator
from meshfuser._base.progress import launched_rank
from meshfuser._codegen import cpu, cxx, nvrtc
from meshfuser._codegen.cpu import Cpu
from meshfuser._compiler import pipeline, storage
from meshfuser._compiler.executable import Executable
from meshfuser._loops import pieces
from meshfuser._runtime import assemble, backend, replay
from support import strict_nccl
from support.cuda_shim import ShimBackend
from support.programs import Target

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

gc.set_threshold(100_000)  # by default, collecting takes a tenth of a run

if "MESHFUSER_CACHE_DIR" not in os.environ:
    CACHE = tempfile.TemporaryDirectory()
    os.environ["MESHFUSER_CACHE_DIR"] = CACHE.name

OWN_REPORT = io.StringIO()
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
SHIM = pytest.param("cuda-shim", marks=[pytest.mark.nvrtc, pytest.mark.sampled])


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the whole op matrix, the long random run and real models")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--alternate", action="store_true", help="run a test at only one of 2 and 3 ranks")
    parser.addoption("--stand-ins", action="store_true", help="use the stand-ins for NCCL and for CUDA graphs")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*counts): a slow test, which of 1 to 4 ranks runs only at these")
    config.addinivalue_line("markers", "slow: runs only with --slow or --full, or on a GPU")
    config.addinivalue_line("markers", "sampled: a fixed half of its cases count as slow")
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")
    config.addinivalue_line("markers", "nvrtc: needs NVRTC, but no GPU")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_sessionstart(session):
    """Only the first rank reports as it goes. Another keeps its report, to show it if it has failures."""
    if launched_rank():
        session.config.get_terminal_writer()._file = OWN_REPORT
    return (yield)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_sessionfinish(exitstatus):
    yield
    if exitstatus and launched_rank():
        print(f"\nThe report of rank {launched_rank()}:\n{OWN_REPORT.getvalue()}", flush=True)


def pytest_report_teststatus(report):
    """Most tests are for a GPU or for other rank counts, so a letter for each would hide the rest."""
    return ("skipped", "", "SKIPPED") if report.skipped and not hasattr(report, "wasxfail") else None


@pytest.hookimpl(tryfirst=True)  # before `-m slow` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("sampled") and zlib.crc32(item.name.encode()) & 16:
            item.add_marker("slow")


def runs_at_two_and_three(item):
    mpi, ranks = item.get_closest_marker("mpi"), item.get_closest_marker("ranks")
    return mpi and mpi.kwargs.get("min_size", 1) <= 2 and (not ranks or {2, 3} <= set(ranks.args))


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("ranks")) and {"grid", "cube"}.isdisjoint(item.fixturenames):
        size = Communicator.instance().size()
        if size <= 4 and size not in marker.args and not item.config.getoption("--full"):
            pytest.skip(f"runs at {marker.args} ranks, or with --full")
    if item.config.getoption("--alternate") and runs_at_two_and_three(item):
        other = 2 + zlib.crc32(item.nodeid.encode()) % 2
        if {Communicator.instance().size(), other} == {2, 3}:
            pytest.skip(f"runs at {other} ranks")
    has_time = item.config.getoption("--slow") or item.config.getoption("--full") or item.get_closest_marker("gpu")
    if item.get_closest_marker("slow") and not has_time:
        pytest.skip("runs with --slow")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("nvrtc") and not nvrtc.version():
        pytest.skip("needs NVRTC, from the `cuda` extra")


@pytest.fixture(autouse=True, scope="session")
def stand_ins(pytestconfig):
    """With them, each program that can be is a graph from its third call on."""
    if pytestconfig.getoption("--stand-ins"):
        os.environ["STAND_INS"] = "1"  # for the jobs that tests start
        strict_nccl.install(patch := pytest.MonkeyPatch())
        patch.setattr(replay, "RUNS_BEFORE_CAPTURE", 1)
        patch.setattr(replay, "REPLAY_COST", -1000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def symbols_never_fail(monkeypatch):
    """A failure with symbolic sizes is otherwise hidden, since plain sizes take over."""
    plan = Executable._planned

    def planned(self, checked, options, sizes, changed):
        try:
            return plan(self, checked, options, sizes, changed)
        except Exception as error:
            if changed is not None:
                plan(self, checked, options, sizes, None)
                pytest.fail(f"it can be planned only with plain sizes: {error!r}")
            raise

    monkeypatch.setattr(Executable, "_planned", planned)


@pytest.fixture
def use_backend(monkeypatch):
    def use(chosen):
        for module in (pipeline, assemble, storage):
            monkeypatch.setattr(module, "backend", lambda device: chosen)

    return use


@pytest.fixture
def op_by_op(use_backend):
    without_kernels = backend.CpuBackend()
    without_kernels.kernel_dtypes = ()
    use_backend(without_kernels)
    return Target("op-by-op")


@pytest.fixture
def without_compiler(monkeypatch):
    """For tests of many small programs, on any device."""
    for device in ["cpu", *[f"cuda:{index}" for index in range(torch.cuda.device_count())]]:
        monkeypatch.setattr(pipeline.backend(torch.device(device)), "kernel_dtypes", ())


@pytest.fixture(params=["cpu", "op-by-op", SHIM, GPU])
def target(request, use_backend):
    """Every way of running an op."""
    if request.param == "op-by-op":
        return request.getfixturevalue("op_by_op")
    if request.param == "cuda-shim":
        use_backend(ShimBackend())
    return Target(request.param, "cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def large_forms(monkeypatch):
    """Small tensors get the kernel forms that only large ones are worth."""
    for module, name, value in [
        (cpu, "WORTH_GROUPING", 1),
        (cpu, "BAND_ROWS", 4),
        (cpu, "GRAIN", 64),
        (storage, "MIN_VALUES", math.inf),
        (pieces, "WORTH_A_LAUNCH", 1),
    ]:
        monkeypatch.setattr(module, name, value)


@pytest.fixture(params=[16, 32, 64])
def vector_bytes(request, use_backend, monkeypatch):
    """CPU kernels of each vector width. The compiler splits vectors that are wider than the machine's."""
    chosen = backend.CpuBackend()
    chosen.target = Cpu(request.param)
    use_backend(chosen)
    if platform.machine() == "x86_64" and request.param < Cpu.here().vector_bytes:
        monkeypatch.setattr(cxx, "FLAGS", [*cxx.FLAGS, {16: "-march=x86-64", 32: "-march=haswell"}[request.param]])


@pytest.fixture(params=["cpu", GPU])
def device(request):
    """The real devices."""
    return Target(request.param, request.param)
