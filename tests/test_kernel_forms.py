"""Tiles, bands, pieces and groups of vectors, on every target, with tails and strides."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import meshfuser
from meshfuser import ops
from support.programs import assert_matches, define
from workloads import workloads

pytestmark = pytest.mark.usefixtures("large_forms")

LAYOUTS = {
    "whole vectors": lambda: torch.randn(64, 128),
    "tails": lambda: torch.randn(67, 83),
    "within a larger one": lambda: torch.randn(75, 90)[1::2, 3:84],
}


def launches(target, function, *inputs):
    """Gives the launches of the target's kernels, or None for the target that has none."""
    if target.name == "op-by-op":
        return None
    plan = define(function, *inputs).plan(target.inputs(inputs))
    return [launch for kernel in plan._lowered.generated.values() for launch in kernel.launches]


@pytest.mark.parametrize(
    ("layout", "dtype"), list(zip(LAYOUTS, [torch.bfloat16, torch.float32, torch.float64], strict=True))
)
def test_operands_with_different_fast_axes_go_tile_by_tile(target, layout, dtype):
    def ours(x, y, mask):
        total = ops.cast(ops.where(mask, x, 2.0) + ops.permute(y, [1, 0]), x.dtype())
        return total, ops.stride_order(ops.permute(total, [1, 0]), [1, 0])

    def oracle(x, y, mask):
        return (total := torch.where(mask, x, 2.0) + y.T), total.T

    x = LAYOUTS[layout]().to(dtype)
    inputs = x, torch.randn(x.shape[::-1], dtype=dtype), torch.rand(x.shape) < 0.5
    assert target.check(ours, oracle, *inputs, tolerance=0)[1].is_contiguous()
    assert all(launch.tiling.transposition for launch in launches(target, ours, *inputs) or ())


def test_a_batch_of_transposes_of_integers(target):
    x = torch.randint(-99, 99, (3, 35, 2, 70), dtype=torch.int32)
    y = torch.randint(2**40, (2, 70, 3, 35))
    target.check(lambda x, y: x + ops.permute(y, [2, 3, 0, 1]), lambda x, y: x + y.permute(2, 3, 0, 1), x, y, kernels=1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_and_columns_are_reduced_in_one_kernel(target, layout):
    def ours(x, gradient):
        dx = gradient - x * ops.sum(gradient * x, [1], keepdim=True) / 100
        return dx, ops.sum(gradient * x, [0]) * 2, ops.max(dx, [0])

    def oracle(x, gradient):
        dx = gradient - x * (gradient * x).sum(1, keepdim=True) / 100
        return dx, (gradient * x).sum(0) * 2, dx.amax(0)

    x = LAYOUTS[layout]()
    target.check(ours, oracle, x, torch.randn(x.shape), kernels=1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pointwise_work_and_its_column_sums_are_one_kernel(target, layout):
    x = LAYOUTS[layout]()
    target.check(lambda x: (y := ops.tanh(x), ops.sum(y, [0])), lambda x: (x.tanh(), x.tanh().sum(0)), x, kernels=1)


def test_a_columns_total_is_not_used_before_it_is_whole(target):
    def centred(total, x):
        y = x - total(x, [1], True)
        return y - total(y, [0], True), total(y * total(x, [0], True), [1])

    target.check(lambda x: centred(ops.sum, x), lambda x: centred(torch.sum, x), torch.randn(40, 50).double())


@pytest.mark.parametrize("at", [32, 5])
@pytest.mark.parametrize("layout", ["whole vectors", "within a larger one"])
def test_no_element_of_a_concatenation_tests_for_its_source(target, layout, at):
    def ours(x):
        front, back = ops.slice(x, [0, 0], [rows, at]), ops.slice(x, [0, at], [rows, 64])
        return ops.pad(ops.cat([back * 2, -front], 1), [0, 0, 1, 0], 7.0)

    x = LAYOUTS[layout]()
    rows = len(x)
    target.check(ours, lambda x: F.pad(torch.cat([x[:, at:64] * 2, -x[:, :at]], 1), [0, 0, 1, 0], value=7.0), x)
    assert not any("select(" in launch.definition for launch in launches(target, ours, x) or ())


@pytest.mark.parametrize("length", [3, 64, 115])
def test_groups_of_vectors_have_tails(vector_bytes, length):
    def ours(x):
        return (e := ops.exp(x)) / ops.sum(e, [1], keepdim=True)

    x = torch.randn(5, length)
    fd = define(ours, x)
    assert_matches(fd.execute([x]), x.softmax(1), tolerance=1e-6)
    assert length == 3 or "in_groups<4>([&]" in fd.plan([x]).kernels[0].source


def test_a_group_shares_a_kept_value_that_is_the_same_along_it(target):
    def scaled(exp, total, x, y):
        scale = exp(y)
        return x * (scale + 1) / total(exp(x) * scale, [1, 2], True)

    inputs = torch.randn(3, 4, 70), torch.randn(3, 4, 1)
    target.check(partial(scaled, ops.exp, ops.sum), partial(scaled, torch.exp, torch.sum), *inputs, static=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64])
@pytest.mark.parametrize("width", [1, 37, 2100])
def test_rows_are_added_where_an_index_says(device, dtype, width):
    x, rows = torch.randint(-9, 9, (11, width)).to(dtype), torch.randint(-3, 3, (60, width + 1)).to(dtype)
    index = torch.randint(7, (30,))
    for rows in rows[::2, 1:], rows[:30, :-1].contiguous():  # noqa: B020
        device.check(ops.index_put_accumulate, lambda x, j, rows: x.index_add(0, j, rows), x, index, rows, tolerance=0)


@pytest.mark.parametrize("name", workloads(128, 128))
@pytest.mark.sampled
def test_the_benchmarks_definitions_are_right(name):
    workload = workloads(128, 128)[name]
    workload = workload.checked_as or workload
    inputs = workload.inputs()
    gradient = torch.randn_like(workload.eager(*inputs)) if workload.backward else None
    workload.check(workload.defined(meshfuser, inputs, gradient)(), inputs, gradient)
