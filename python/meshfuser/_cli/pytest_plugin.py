"""Gives any test suite the `mpi` marker, `--only-mpi` and the `multidevice_test` fixture."""

import contextlib
import os
from collections.abc import Generator, Iterator
from importlib.util import find_spec

import pytest
import torch

from meshfuser import TensorView
from meshfuser._comm import watch, world
from meshfuser.multidevice import Communicator, DeviceMesh, shard_tensor

# pytest-mpi defines the same marker and options. It has had no release for years, so we do not require it.
_OWNS_OPTIONS = find_spec("pytest_mpi") is None
_HAS_FAILED = pytest.StashKey[bool]()
_PATIENCE_SECONDS = 20


def pytest_addoption(parser: pytest.Parser) -> None:
    if _OWNS_OPTIONS:
        group = parser.getgroup("mpi")
        group.addoption("--with-mpi", action="store_true", help="also run the tests marked mpi")
        group.addoption("--only-mpi", action="store_true", help="run only the tests marked mpi")


def pytest_configure(config: pytest.Config) -> None:
    watch.report_to(os.dup(2))  # no test's output is being captured now
    if _OWNS_OPTIONS:
        config.addinivalue_line("markers", "mpi(min_size=1): runs on every rank, under --only-mpi or --with-mpi")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not _OWNS_OPTIONS:
        return
    only = config.getoption("--only-mpi")
    if only:
        config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker("mpi")])
        items[:] = [item for item in items if item.get_closest_marker("mpi")]
    for item in items:
        marker = item.get_closest_marker("mpi")
        if marker and not (only or config.getoption("--with-mpi")):
            item.add_marker(pytest.mark.skip(reason="needs --only-mpi or --with-mpi"))
        elif marker and (needed := marker.kwargs.get("min_size", 1)) > Communicator.instance().size():
            item.add_marker(pytest.mark.skip(reason=f"needs {needed} ranks"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    fixture = getattr(item, "funcargs", {}).get("multidevice_test")
    if report.failed and report.when != "teardown" and fixture and fixture.size > 1:
        # The others may be in a collective of their own that this rank will never join, and then the job is ended.
        item.stash[_HAS_FAILED] = True
        capture = item.config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            print(f"\nrank {fixture.rank} failed {item.nodeid}:\n{report.longreprtext}", flush=True)
    return report


class MultideviceTest:
    """Holds what a test needs to know about its rank."""

    def __init__(self) -> None:
        self.communicator = Communicator.instance()
        self.size, self.rank = self.communicator.size(), self.communicator.rank()
        self.local_size, self.local_rank = self.communicator.local_size(), self.communicator.local_rank()

    def shard_tensor(self, t: torch.Tensor, dim: int | TensorView, mesh: DeviceMesh | None = None) -> torch.Tensor:
        """Gives this rank's shard along axis `dim`, by default among all ranks, or as a TensorView `dim` is sharded."""
        if isinstance(dim, TensorView):
            return shard_tensor(t, dim)
        return (mesh or DeviceMesh(range(self.size))).shard_tensor(t, dim, self.rank)


@pytest.fixture
def multidevice_test(request: pytest.FixtureRequest) -> Iterator[MultideviceTest]:
    """Gives a test `size`, `rank` and `shard_tensor`, and sets the same random seed on every rank."""
    fixture = MultideviceTest()
    torch.manual_seed(0)
    yield fixture
    limit = _PATIENCE_SECONDS if request.node.stash.get(_HAS_FAILED, False) else None
    world.world().meet("the end of its test", limit)
