"""Random programs over the launcher's real transport."""

import random

import pytest

from support.random_programs import Program


@pytest.mark.mpi
@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(multidevice_test, device, request, seed):
    if seed >= 4 and device.name == "cpu":
        request.getfixturevalue("op_by_op")  # most of the time would go to compiling
    Program(random.Random(seed), multidevice_test.size).check(multidevice_test.rank, device)
