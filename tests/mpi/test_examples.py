"""Each example's values on every rank, and the collectives that really ran."""

import pytest

import fsdp
import overlap
import pipeline
import transformer
from support.programs import assert_matches, kinds

pytestmark = pytest.mark.mpi(min_size=2)
GATHER, SCATTER, REDUCE = "all_gather", "reduce_scatter", "all_reduce"


@pytest.fixture
def check(device, sent):
    def check(example, collectives):
        fd, inputs, expected = example
        assert_matches(device.execute(fd, inputs), expected, tolerance=2e-4)
        assert kinds(fd.plan(inputs)) == collectives
        assert sent == [kind.replace("send_recv", "all_to_all") for kind in collectives]

    return check


@pytest.fixture
def heads_mesh(mesh):
    if transformer.HEADS % mesh.size:
        pytest.skip("the example splits its heads evenly")
    return mesh


def test_tensor_parallel_transformer(check, heads_mesh):
    check(transformer.build(heads_mesh), [REDUCE] * 4)


def test_sequence_parallel_transformer(check, heads_mesh):
    """The four small all-reduces are the gradients of the layer norms' parameters."""
    expected = [GATHER, SCATTER] * 2 + [GATHER, SCATTER, REDUCE, REDUCE] * 2
    check(transformer.build(heads_mesh, sequence_parallel=True), expected)


def test_fsdp(check, mesh):
    check(fsdp.build(mesh), [GATHER] * 5 + [SCATTER] * 2 + [GATHER] + [SCATTER] * 2)


def test_pipeline(check, mesh):
    check(pipeline.build(mesh), ["send_recv"] * pipeline.MICRO_BATCHES)


def test_overlapped_matmuls(check, mesh):
    check(overlap.build(mesh), ["send_recv"] * (mesh.size - 1) + [SCATTER] * overlap.CHUNKS)
