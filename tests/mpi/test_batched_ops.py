"""Library calls stay sharded along their batch axes, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg
from torch.distributed.tensor import Replicate, Shard

import meshfuser
from meshfuser._base import _torch
from meshfuser._frontends.pytorch.aten import batching
from support.dtensors import check, placed, whole

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.usefixtures("without_compiler")]
R = Replicate()


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def matrices(*batch, n=3):
    """Gives matrices that are symmetric and positive definite."""
    x = torch.randn(*batch, n, n, dtype=torch.float64)
    return (x @ x.mT + torch.eye(n)).requires_grad_()


def collectives(sent, function, wholes, mesh, *placements):
    """Compares values and gradients with eager's on this rank, and lists the collectives that ran."""
    placements = [p if isinstance(p, tuple) else (p,) for p in placements]
    sent.clear()
    check(function, wholes, [placed(x, mesh, *p) for x, p in zip(wholes, placements, strict=True)])
    return [name for name in sent if name != "all_reduce"], sent.count("all_reduce")


def scaled_diagonal(x):
    y = x.clone()
    y.diagonal(1, -2, -1).mul_(3)
    return y


def affine_sample(x, theta):
    return F.grid_sample(x, F.affine_grid(theta, [len(x), 2, 3, 2], align_corners=False), align_corners=False)


# A function, and the shapes of its operands after their batch axis.
BATCHED = {
    "max_pool": (lambda x: F.max_pool2d(x, 2), (2, 4, 4)),
    "channels of one image": (lambda x: F.adaptive_avg_pool2d(x, 3), (4, 5)),
    "interpolate": (lambda x: F.interpolate(x, (5, 3), mode="bicubic", antialias=True), (2, 4, 4)),
    "pad": (lambda x: F.pad(x, (1, 2), mode="reflect"), (5,)),
    "grid_sample": (affine_sample, (2, 4, 4), (2, 3)),
    "unfold": (lambda x: x.unfold(1, 3, 2) * 2, (7,)),
    "fft": (lambda x: torch.fft.irfft(torch.fft.rfft2(x) * 2), (3, 4)),
    "sort": (lambda x: (x.sort(1).values, x.median(2).values, x.topk(2, 1).values), (3, 4)),
    "diagonal": (scaled_diagonal, (3, 4)),
    "copy of a view": (lambda x: torch.transpose_copy(x, 1, 2), (3, 4)),
    "singular values": (linalg.svdvals, (3, 4)),
    "lu": (lambda x: linalg.lu_factor_ex(x).LU, (3, 3)),
    "qr": (lambda x: tuple(linalg.qr(x)), (4, 3)),
    "cholesky": (lambda x: linalg.cholesky_ex(x @ x.mT).L, (3, 6)),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", BATCHED)
def test_a_sharded_batch_needs_no_collective(line, sent, name):
    function, *shapes = BATCHED[name]
    wholes = [random(line.size() + 1, *shape) for shape in shapes]  # at 3 ranks, the shards have 2, 2 and 0
    assert collectives(sent, function, wholes, line, *[Shard(0)] * len(wholes)) == ([], 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("function", "dim"), [(lambda x: F.avg_pool1d(x, 2), 2), (torch.fft.rfft, 2), (lambda x: x.renorm(2, 0, 1), 1)]
)
def test_an_axis_that_the_op_works_along_is_gathered(line, sent, function, dim):
    assert "all_gather" in collectives(sent, function, [random(3, 2, 5)], line, Shard(dim))[0]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("function", "weight", "bias"),
    [
        (F.conv2d, (3, 4, 2, 2), 3),
        (lambda *operands: F.conv2d(*operands, groups=2), (6, 2, 2, 2), 6),
        (lambda *operands: F.conv_transpose2d(*operands, stride=2), (4, 3, 2, 2), 3),
    ],
    ids=["plain", "grouped", "transposed"],
)
def test_the_gradients_of_a_convolutions_parameters_are_summed_over_the_batch(line, sent, function, weight, bias):
    def squared(*operands):
        return function(*operands).square()

    wholes = [random(4, 4, 3, 3), random(*weight), random(bias)]
    assert collectives(sent, squared, wholes, line, Shard(0), R, R) == ([], 2)


@pytest.mark.ranks(3)
def test_sharded_output_channels_make_the_inputs_gradient_a_sum(line, sent):
    wholes = [random(1, 2, 3), random(4, 2, 2), random(4)]
    assert collectives(sent, F.conv1d, wholes, line, R, Shard(0), Shard(0)) == ([], 1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("batch", "sides", "placements"),
    [
        ((4,), (4, 3), (Shard(0), Shard(0))),
        ((1,), (4, 3, 2), (R, Shard(0))),
        ((), (3, 4), (R, Shard(1))),
        ((4,), (2, 1, 3, 2), (Shard(0), R)),
        ((9,), (3, 3), (Shard(0), R)),  # on a shard of 3 matrices, torch would take these sides for vectors
    ],
    ids=["vectors", "one matrix", "columns", "both broadcast", "ambiguous"],
)
def test_solve_broadcasts_its_batch_axes(line, sent, batch, sides, placements):
    wholes = [matrices(*batch), random(*sides)]
    others, _ = collectives(sent, lambda a, b: linalg.solve_ex(a, b).result, wholes, line, *placements)
    assert others == []


@pytest.mark.ranks(2)
def test_a_tensor_that_is_passed_twice_may_lie_in_two_ways(line, sent):
    collectives(sent, lambda x: torch.cdist(x, x, p=1), [random(5, 3)], line, Shard(0))


@pytest.mark.ranks(2)
def test_an_index_of_one_row_does_not_broadcast(line, sent):
    wholes = [random(5, 4), torch.tensor([[2, 0]]), random(1, 2)]
    collectives(sent, lambda x, index, rows: x.scatter(1, index, rows), wholes, line, Shard(0), R, R)


@pytest.mark.ranks(2, 3)
def test_every_rank_raises_eagers_error_for_the_first_matrix_that_fails(line):
    x = matrices(4).detach()
    function = meshfuser.compile(linalg.cholesky)
    bad = x.clone()
    bad[2, 1, 1] = bad[3, 0, 0] = -1
    with pytest.raises(linalg.LinAlgError, match=r"Batch element 2\).*minor of order 2"):
        function(placed(bad, line, Shard(0)))
    torch.testing.assert_close(whole(function(placed(x, line, Shard(0)))), linalg.cholesky(x))
    assert [step.kind for step in function.plan(placed(x, line, Shard(0))).collectives] == ["all_reduce"]


@pytest.mark.ranks(2, 3)
def test_every_rank_raises_if_a_library_call_does_on_one(line):
    x = matrices(4).detach()
    x[3, 0, 0] = -1
    with pytest.raises(RuntimeError, match="not positive-definite"):
        meshfuser.compile(linalg.cholesky_ex)(placed(x, line, Shard(0)), check_errors=True)


@pytest.mark.ranks(4)
def test_two_mesh_axes_shard_two_batch_axes(grid, sent):
    def resampled(x):
        return F.interpolate(F.max_pool2d(x, 2), scale_factor=1.5, mode="bilinear", antialias=True)

    assert collectives(sent, resampled, [random(3, 1, 4, 4)], grid, (Shard(0), Shard(1))) == ([], 0)
    wholes = [random(3, 2, 4), random(3, 2, 2)]
    assert collectives(sent, F.conv1d, wholes, grid, (Shard(0), R), (R, Shard(0))) == ([], 2)


@pytest.mark.ranks(2)
def test_each_fixed_equation_fits_its_ops_schema():
    for name, (equation, sizes) in batching._TABLE.items():
        packet, _, overload = name.partition(".")
        if isinstance(equation, str) and hasattr(torch.ops.aten, packet):
            overloads = getattr(torch.ops.aten, packet)
            schemas = [
                _torch.schema(getattr(overloads, x)) for x in ([overload] if overload else overloads.overloads())
            ]
            counts = [side.count(",") + 1 for side in equation.split("->")]
            assert any(
                counts == [sum("Tensor" in str(x.type) for x in side) for side in (schema.arguments, schema.returns)]
                and sizes in [None, *(x.name for x in schema.arguments)]
                for schema in schemas
            ), name
