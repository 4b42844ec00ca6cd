"""Each example's values on every rank, and the collectives that really ran."""

import pytest

import experts
import fsdp
import long_context
import overlap
import pipeline
import transformer
from support.programs import assert_matches, kinds

pytestmark = pytest.mark.mpi(min_size=2)
GATHER, SCATTER, REDUCE, SWAP = "all_gather", "reduce_scatter", "all_reduce", "all_to_all"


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


def test_experts_of_replicated_tokens(check, mesh):
    check(experts.build(mesh), [REDUCE])


def test_long_context(device, mesh, sent):
    """Queries are dealt out and results sent back, and keys and values are gathered. Gradients go the opposite way."""
    fd, inputs, expected = long_context.build(mesh)
    assert_matches(device.execute(fd, inputs), expected, tolerance=2e-4)
    forward = [SWAP, GATHER, GATHER, SWAP, SWAP]
    assert kinds(fd.plan(inputs)) == forward + [SWAP] * 4 + [GATHER, GATHER, SCATTER, SCATTER, SWAP]
    assert sent.count(SWAP) == len(kinds(fd.plan(inputs)))  # each travels as an all-to-all of its pieces
