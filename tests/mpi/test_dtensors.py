"""execute_with_dtensors."""

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from meshfuser import DeviceMesh, execute_with_dtensors, ops
from support.dtensors import placed, torch_mesh
from support.programs import X, Y, assert_matches, define, split

pytestmark = pytest.mark.mpi


def assert_placed(result, whole, mesh, *placements):
    assert (result.device_mesh, result.placements, result.shape) == (mesh, placements, whole.shape)
    assert_matches([result.to_local()], placed(whole, mesh, *placements).to_local())


@pytest.fixture
def line(multidevice_test):
    return torch_mesh((multidevice_test.size,))


def test_uneven_column_and_row_parallel_linears(line, mesh, sent):
    x, up, down = torch.randn(3, 4), torch.randn(5, 4), torch.randn(4, 5)

    def mlp(x, up, down):
        hidden = ops.linear(x, split(up, mesh, 0))
        return hidden, ops.linear(hidden, split(down, mesh, 1))

    inputs = [placed(x, line, Replicate()), placed(up, line, Shard(0)), placed(down, line, Shard(1))]
    hidden, out = execute_with_dtensors(define(mlp, x, up, down), inputs)
    assert_placed(hidden, x @ up.T, line, Shard(1))
    assert_placed(out, x @ up.T @ down.T, line, Replicate())
    assert sent == ["all_reduce"] * (mesh.size > 1)


def test_layouts_that_differ_from_the_annotations_or_that_dtensor_lacks(line, mesh):
    x = torch.randn(7, 6)
    fd = define(lambda x: ops.neg(split(x, mesh, 1, inner=True)), x)
    for placement in (Shard(0), Shard(1), Replicate()):
        (result,) = execute_with_dtensors(fd, [placed(x, line, placement)])
        assert result.placements[0].dim == 1
        assert_placed(result, -x, line, *result.placements)


@pytest.mark.parametrize(
    ("operator", "combine"), [("sum", "add"), ("avg", "sub"), ("max", "maximum"), ("min", "minimum")]
)
def test_partial_inputs_are_combined_and_then_reduced_once(line, multidevice_test, sent, operator, combine):
    pieces = torch.randn(2, multidevice_test.size, 5)
    wholes = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "min": torch.amin}[operator](pieces, 1)
    inputs = [DTensor.from_local(x[multidevice_test.rank], line, [Partial(operator)]) for x in pieces]
    (result,) = execute_with_dtensors(define(getattr(ops, combine), *wholes), inputs)
    assert_placed(result, getattr(torch, combine)(*wholes), line, Replicate())
    assert len(sent) == (multidevice_test.size > 1)


@pytest.mark.parametrize("rows", [8, 9, 6])
def test_a_square_mesh(multidevice_test, sent, rows):
    if multidevice_test.size != 4:
        pytest.skip("needs 4 ranks")
    theirs, ours = torch_mesh((2, 2)), DeviceMesh(torch.arange(4).view(2, 2))
    x = torch.randn(rows, 4)
    fd = define(lambda x: ops.relu(split(split(x, ours, 1, X), ours, 0, Y)), x)
    assert_placed(
        *execute_with_dtensors(fd, [placed(x, theirs, Shard(0), Shard(1))]), x.relu(), theirs, Shard(0), Shard(1)
    )
    (nested,) = execute_with_dtensors(define(ops.relu, x), [placed(x, theirs, Shard(0), Shard(0))])
    assert_placed(nested, x.relu(), theirs, Shard(0), Shard(0))
    assert sent == []


def test_an_input_whose_collective_is_still_running(line):
    x = torch.randn(12, 3)
    pending = placed(x, line, Shard(0)).redistribute(placements=[Replicate()], async_op=True)
    assert_placed(*execute_with_dtensors(define(ops.neg, x), [pending]), -x, line, Replicate())
