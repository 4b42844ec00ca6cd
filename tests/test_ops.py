"""Every op against its PyTorch reference: across dtypes on every target, and under every layout.

The cases come from each op's `samples`, so a new op needs nothing here. Without --full, a seeded sample runs.
"""

import functools
import itertools
import math
import random
from dataclasses import dataclass

import pytest
import torch

from meshfuser import DataType, DeviceMesh, FusionDefinition, ParallelType, _core, ops
from meshfuser._base.dtypes import TORCH_DTYPE
from meshfuser._compiler.inputs import CallOptions
from meshfuser._frontends.nvfuser.values import apply_many
from meshfuser._frontends.pytorch import aten  # noqa: F401 (some ops are imported only by it)
from meshfuser._ir.op import Integers, Op
from meshfuser._ops.functions import FUNCTIONS
from meshfuser._ops.matmul import Linear, Matmul
from meshfuser._ops.views import Set
from support.programs import TOLERANCE, X, Y, Z, assert_matches, shards, split
from support.ranks import local_part, run_ranks

DTYPES = [DataType[name] for name in ["Float", "Double", "BFloat16", "Half", "Int", "Int32", "Bool", "ComplexFloat"]]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0]
BATCH = 16  # cases in one definition, and so in one call of the compiler


def op_classes(base=Op):
    """Those that are not only a base of others."""
    family = [[child] * (child is Set) + op_classes(child) or [child] for child in base.__subclasses__()]
    return list(dict.fromkeys(itertools.chain(*family)))


@dataclass
class Case:
    op: Op
    specs: list
    dtype: DataType

    def __repr__(self):
        return f"{self.op.name}{self.op.attributes()} of {self.dtype.name} {self.specs}"

    def operands(self, special=False):
        """Small multiples of 1/8, which every float type holds and sums exactly."""
        generator, dtype = torch.Generator().manual_seed(0), TORCH_DTYPE[self.dtype]

        def make(spec):
            if isinstance(spec, Integers):
                return torch.randint(spec.limit, spec.shape, generator=generator).to(TORCH_DTYPE[spec.dtype])
            if not isinstance(spec, tuple):
                return spec
            real, imaginary = torch.randint(-16, 17, (2, *spec), generator=generator)
            if not (dtype.is_floating_point or dtype.is_complex):
                return (real > 0) if dtype is torch.bool else real.to(dtype)
            x = (real / 8 + imaginary / 8j if dtype.is_complex else real / 8).to(dtype)
            if special and hasattr(self.op, "function") and dtype.is_floating_point:
                x.view(-1)[torch.randperm(x.numel(), generator=generator)[:5]] = torch.tensor(SPECIAL, dtype=dtype)
            return x

        return list(map(make, self.specs))

    def define(self, fd, operands):
        handles = [
            fd.from_pytorch(x, static_sizes=True) if torch.is_tensor(x) else fd.define_scalar(x) for x in operands
        ]
        results = apply_many(self.op, *handles)
        for result in results:
            fd.add_output(result)
        return handles, results

    def expected(self, operands):
        with FusionDefinition() as fd:
            handles, _ = self.define(fd, operands)
        results = self.op.bound(*(handle._val for handle in handles)).reference(*operands)
        return [results] if torch.is_tensor(results) else list(results)

    def is_valid(self):
        try:
            with FusionDefinition() as fd:
                self.define(fd, self.operands())
        except RuntimeError:
            return False
        return True


def tensors(operands):
    return [x for x in operands if torch.is_tensor(x)]


@functools.cache
def cases(full):
    """Each sample in every dtype that it takes; or in the first of those, and one other."""
    rng, chosen = random.Random(0), []
    for cls in op_classes():
        for variants in zip(
            *([Case(*sample, dtype) for sample in cls.samples(dtype)] for dtype in DTYPES), strict=True
        ):
            first, *rest = filter(Case.is_valid, variants) if any(map(Case.is_valid, variants)) else [None]
            chosen += [first, *(rest if full else rng.sample(rest, min(len(rest), 1)))] if first else []
    return chosen


def pytest_generate_tests(metafunc):
    if "batch" in metafunc.fixturenames:
        chosen = cases(metafunc.config.getoption("--full"))
        batches = [chosen[i : i + BATCH] for i in range(0, len(chosen), BATCH)]
        metafunc.parametrize("batch", batches, ids=[f"{batch[0].op.name}..{batch[-1].op.name}" for batch in batches])


def test_every_op_that_a_definition_can_hold_has_samples():
    sampled = {case.op.name for case in cases(False)}
    concrete = {cls for cls in op_classes() if cls.__module__.startswith("meshfuser._ops")}
    # These come only from the expansion of others, give scalars, or have no reference of their own.
    unsampled = {cls.__name__ for cls in concrete - {type(case.op) for case in cases(False)}}
    assert unsampled == {
        "Attention",
        "AttentionBackward",
        "Seed",
        "GroupBounds",
        "GroupedProduct",
        "GroupedSum",
        "Candidates",
        "Foreign",
        "Relabel",
    }
    assert set(FUNCTIONS) <= sampled


def test_on_each_target(target, batch):
    operands = [case.operands(special=True) for case in batch]
    with FusionDefinition() as fd:
        for case, given in zip(batch, operands, strict=True):
            case.define(fd, given)
    results = iter(target.execute(fd, [x for given in operands for x in tensors(given)]))
    for case, given in zip(batch, operands, strict=True):
        expected = case.expected(given)
        try:
            assert_matches(list(itertools.islice(results, len(expected))), expected)
        except AssertionError as error:
            error.add_note(repr(case))
            raise


def test_repr_defines_the_op_again(op_by_op, batch):
    unwritable = (
        "philox",
        "in_range",
        "require",
        "binade",
        "index_copy",
        "index_add",
        "cached_attention",
        "tanh_gelu",
        "normal_cdf",
    )  # in a FusionDefinition
    for case in (case for case in batch if case.op.name not in unwritable):
        operands = case.operands()
        with FusionDefinition() as fd:
            case.define(fd, operands)
        names = {"FusionDefinition": FusionDefinition, "DataType": DataType}
        exec(repr(fd), names)
        with FusionDefinition() as again:
            names["nvfuser_fusion"](again)
        # The state that attention returns has a form for each API.
        count = 2 if case.op.name == "sdpfa_fwd" else None
        assert_matches(again.execute(tensors(operands))[:count], fd.execute(tensors(operands))[:count], tolerance=0)


def grid(*shape):
    return DeviceMesh(torch.arange(math.prod(shape)).view(shape))


def strided(tensor, dim):
    return split(tensor.outer_split(dim, 2), grid(2), dim + 1)


def cube(tensor, dim):
    for along, axis in [(Z, dim), (Y, dim + 1), (X, dim + 2 if dim + 1 == tensor.ndim else dim + 3)]:
        split(tensor, grid(2, 2, 2), axis, along)


def streamed(tensor, dim):
    split(tensor.outer_split(dim, 2), grid(2), dim + 1).axis(dim).parallelize(ParallelType.stream)


def streamed_beside(tensor, dim, ring):
    """The stream is on the next axis, if there is one."""
    axes = [axis for axis in tensor.get_loop_domain() if not axis.is_reduction()]
    split(tensor, grid(2), dim)
    if len(axes) > 1:
        at = tensor.get_loop_domain().index(axes[(dim + 1) % len(axes)])
        tensor.outer_split(at, 2).axis(at).parallelize(ParallelType.stream)
        if ring:
            tensor.swizzle1d(at, X)


# By name, the number of ranks and how to annotate an axis.
LAYOUTS = {
    "outer": (3, lambda tensor, dim: split(tensor, grid(3), dim)),
    "outer, with empty shards": (6, lambda tensor, dim: split(tensor, grid(6), dim)),
    "inner": (2, lambda tensor, dim: split(tensor, grid(2), dim, inner=True)),
    "strided": (2, strided),
    "nested": (4, lambda tensor, dim: split(split(tensor, grid(2, 2), dim, Y), grid(2, 2), dim + 1, X)),
    "3-D": (8, cube),
    "some ranks": (3, lambda tensor, dim: split(tensor, DeviceMesh([2, 0]), dim)),
    "streamed": (2, streamed),
    "streamed beside": (2, functools.partial(streamed_beside, ring=False)),
    "a ring beside": (2, functools.partial(streamed_beside, ring=True)),
}
PIECES = {
    "sum": lambda x, noise: [x - noise, noise],
    "avg": lambda x, noise: [x - noise, x + noise],
    "max": lambda x, noise: [x - noise, x - (1 - noise)],
    "min": lambda x, noise: [x + noise, x + (1 - noise)],
}


def check_layout(case, layout, port, dim):
    """With that axis of an operand annotated or, counting on from those, of a result."""
    operands = case.operands()
    expected, (ranks, annotate) = case.expected(operands), LAYOUTS[layout]
    # Each rank rounds its own term of a 16-bit matmul, and the terms can be far larger than their sum.
    has_rounded_terms = isinstance(case.op, Matmul | Linear) and case.dtype in (DataType.BFloat16, DataType.Half)
    tolerance = 2 * TOLERANCE[TORCH_DTYPE[case.dtype]] if has_rounded_terms else None

    def on_rank(rank):
        with FusionDefinition() as fd:
            handles, results = case.define(fd, operands)
            annotate([*handles, *results][port], dim)
        results = fd.execute(shards(fd, *tensors(operands)))
        assert_matches(results, [local_part(whole, fd, i, rank) for i, whole in enumerate(expected)], tolerance)

    run_ranks(ranks, on_rank)


def check_partial(case, operator, ports):
    """With those operands given as pieces. A sum of the results makes it worth keeping them so."""
    operands = case.operands()
    expected, pending = case.expected(operands), _core.Layout(grid(2)._mesh, [_core.Partial(operator)])
    positions = [len(tensors(operands[:port])) for port in ports]

    def on_rank(rank):
        inputs = tensors(operands)
        for i in positions:
            inputs[i] = PIECES[operator](
                inputs[i], (torch.arange(inputs[i].numel()) % 2).view_as(inputs[i]).to(inputs[i].dtype)
            )[rank]
        for then in [lambda x: x, lambda x: ops.sum(x) if operator in ("sum", "avg") else getattr(ops, operator)(x)]:
            with FusionDefinition() as fd:
                fd.add_output(
                    then(
                        apply_many(case.op, *(fd.from_pytorch(x, True) if torch.is_tensor(x) else x for x in operands))[
                            0
                        ]
                    )
                )
            executable = fd._executable_in_use()
            results = executable.run(inputs, CallOptions(arrivals=tuple((i, pending) for i in positions)))
            assert_matches(
                results, executable.run(tensors(operands)) if results[0].shape != expected[0].shape else expected[0]
            )

    run_ranks(2, on_rank)


@pytest.mark.sampled
def test_under_each_layout(op_by_op, pytestconfig, batch):
    rng = random.Random(repr(batch))
    for case in batch:
        operands = case.operands()
        axes = [
            (port, dim)
            for port, x in enumerate([*operands, *case.expected(operands)])
            for dim in range(getattr(x, "ndim", 0))
        ]
        checks = [(check_layout, layout, *axis) for layout in LAYOUTS for axis in axes]
        floats = [port for port, spec in enumerate(case.specs) if isinstance(spec, tuple)]
        if (
            case.dtype in (DataType.Float, DataType.Double, DataType.Int)
            and floats
            and not case.expected(operands)[0].is_complex()
        ):
            checks += [
                (check_partial, operator, ports)
                for operator in PIECES
                for ports in {(floats[0],), (floats[-1],), tuple(floats)}
            ]
        # A layout does not depend on the dtype, so the whole matrix is run in one and sampled in the others.
        everything = pytestconfig.getoption("--full") and case.dtype in (DataType.Float, DataType.Int)
        for check, *arguments in checks if everything else rng.sample(checks, min(len(checks), 2)):
            try:
                check(case, *arguments)
            except Exception as error:
                error.add_note(f"{case} under {arguments}")
                raise
