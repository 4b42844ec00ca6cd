import pytest

from meshfuser import DeviceMesh
from meshfuser._runtime.world import World


@pytest.fixture
def mesh(multidevice_test):
    return DeviceMesh(range(multidevice_test.size))


@pytest.fixture
def sent(multidevice_test, monkeypatch):
    """The calls that plans make of the real transport, by name."""
    calls, connect = [], World.transport

    class Spy:
        def __init__(self, transport):
            self.transport = transport

        def __getattr__(self, name):
            calls.append(name)
            return getattr(self.transport, name)

    monkeypatch.setattr(
        World, "transport", lambda self, *where: (Spy if where[1:] else lambda t: t)(connect(self, *where))
    )
    return calls
