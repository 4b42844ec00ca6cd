"""Whatever a script does with the API, it gets a result or an exception, and the process lives."""

import contextlib
import inspect
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import meshfuser
from meshfuser import (
    DataType,
    DeviceMesh,
    FusionDefinition,
    ParallelType,
    TensorView,
    _core,
    multidevice,
    ops,
    schedule,
)
from meshfuser._base.dtypes import TORCH_DTYPE
from meshfuser._ir import definition
from support.programs import X, define, split

INTEGERS = [0, 0, 1, 1, -1, -1, 2, 2, 3, 4, -2, 7, 2**45, 2**62, 2**63 - 1, -(2**63)]
JUNK = [
    None,
    "",
    "x\0\ud800",
    b"",
    2**200,
    math.nan,
    math.inf,
    -0.5,
    1j,
    True,
    ...,
    [],
    [[]],
    {},
    {0: 9},
    (None,),
    object,
]
JUNK += [range(10**12), *DataType, *ParallelType, torch.float32, torch.ones(2), torch.ones(2, 2).to_sparse()]
JUNK += [torch.ones(3, device="meta"), torch.ones(0, 3), torch.ones(1).expand(4, 3)]
TENSOR_METHODS = [name for name in dir(TensorView) if not name.startswith("_") and callable(getattr(TensorView, name))]
FUNCTIONS = [getattr(module, name) for module in (schedule, multidevice) for name in module.__all__]
FUNCTIONS += [meshfuser.compute_contiguity, meshfuser.compute_tensor_descriptor, meshfuser.translate_fusion]
FUNCTIONS += [meshfuser.clone, meshfuser.execute_with_dtensors, meshfuser.FusionExecutorCache]


class Script:
    """Its arguments are mostly of the right type, or few calls would get past the first check."""

    def __init__(self, rng):
        self.rng, self.fd = rng, FusionDefinition()
        self.tensors, self.others = [], [self.fd, self.fd.fusion, DeviceMesh([0]), DeviceMesh([0, 1])]

    def argument(self, annotation):
        rng = self.rng
        makers = {
            "Sequence[TensorView": lambda: rng.choices(self.tensors, k=rng.randrange(3)),
            "Sequence[IterDomain": lambda: rng.choice(self.tensors).get_loop_domain()[:: rng.choice([1, -1, 2])],
            "Mapping": lambda: {rng.choice(INTEGERS): rng.choice(INTEGERS)},
            "Sequence": lambda: rng.choices(INTEGERS, k=rng.randrange(4)),
            "DataType": lambda: rng.choice(list(DataType)),
            "ParallelType": lambda: rng.choice([X, X, ParallelType.mesh_y, ParallelType.stream]),
            "DeviceMesh": lambda: rng.choice(self.others[2:4]),
            "bool": lambda: rng.random() < 0.5,
            "TensorView": lambda: rng.choice(self.tensors),
            "int": lambda: rng.choice(INTEGERS),
        }
        if rng.random() < 0.1:
            return rng.choice(rng.choice([JUNK, INTEGERS, self.others, self.tensors]))
        return next((make for word, make in makers.items() if word in str(annotation)), makers["TensorView"])()

    def call(self, function):
        with contextlib.suppress(Exception):
            parameters = inspect.signature(function).parameters.values()
            wanted = [x for x in parameters if x.default is x.empty or self.rng.random() < 0.5]
            arguments = [self.argument(x.annotation) for x in wanted if x.kind is not x.KEYWORD_ONLY]
            result = function(*arguments, *[self.argument("")] * (self.rng.random() < 0.3 and len(wanted) == 1))
            for value in result if isinstance(result, tuple) else [result]:
                (self.tensors if isinstance(value, TensorView) else self.others).append(value)
                repr(value)

    def input_for(self, val):
        if self.rng.random() < 0.05 or not val.is_tensor():
            return self.rng.choice(JUNK + INTEGERS[:12] * 9)
        shape = [min(n, 9) if n >= 0 else 4 for n in val._val.shape]
        return (torch.randn(shape) * 3).to(TORCH_DTYPE[val.dtype()])

    def run(self):
        rng, fd = self.rng, self.fd
        with fd:
            for shape in ([4, 4], [-1, 4], [4], [2, 1, 4]):
                self.tensors.append(fd.define_tensor(shape, dtype=rng.choice([DataType.Float] * 3 + [DataType.Int])))
            for _ in range(rng.randrange(1, 12)):
                tensor = rng.choice(self.tensors)
                choices = [getattr(ops, name) for name in rng.choices(ops.__all__, k=6)]
                choices += [getattr(tensor, name) for name in rng.choices(TENSOR_METHODS, k=2)]
                choices += [rng.choice(FUNCTIONS), rng.choice([fd.define_tensor, fd.define_vector, fd.add_output])]
                choices += [lambda axis, kind, x=tensor: split(x, self.argument("DeviceMesh"), self.argument("int"))]
                self.call(rng.choice(choices))
            for tensor in self.tensors[4:]:
                self.call(lambda x=tensor: fd.add_output(x))
        with contextlib.suppress(Exception):
            inputs = list(map(self.input_for, fd.fusion.inputs()))
            repr(fd)
            plan = fd.plan(inputs)
            # A sum over 2^45 repeats of one number is no misuse, but it takes long.
            if all(math.prod(val.shape) < 10**6 for expr in plan._lowered.sharded.live_exprs() for val in expr.outputs):
                fd.execute(inputs)
                return True
        return False


@pytest.mark.parametrize(("how", "count"), [("op by op", 750), ("kernels", 30)])
def test_random_misuse(request, how, count):
    if how == "op by op":
        request.getfixturevalue("op_by_op")
    outcomes = []

    @settings(max_examples=count * (40 if request.config.getoption("--full") else 1))
    @given(st.integers(0, 2**64))
    def attempt(seed):
        outcomes.append(Script(random.Random(seed)).run())

    attempt()
    assert 0.1 < sum(outcomes) / len(outcomes) < 0.9, "both working and broken scripts are wanted"


def test_too_many_ranks():
    for ranks in (range(10**12), torch.arange(2**16 + 1)):
        with pytest.raises(RuntimeError, match="at most 65,536"):
            DeviceMesh(ranks)


def test_too_many_axes(device):
    with FusionDefinition() as fd, pytest.raises(RuntimeError, match="at most 32 axes, but this one would have 33"):
        fd.define_tensor([1] * 33)
    device.check(lambda x: ops.sum(x * 2, [0, 31]), lambda x: (x * 2).sum([0, 31]), torch.randn([2, 1, 1, 1] * 8))


def test_too_many_ops(monkeypatch):
    monkeypatch.setattr(definition, "MAX_VALUES", 50)
    with FusionDefinition() as fd, pytest.raises(RuntimeError, match="at most 50 tensors and scalars"):
        x = fd.define_tensor([2])
        while True:
            x = -x


@pytest.mark.parametrize("merges", [False, True])
def test_too_many_splits(merges):
    """Each would add a level to a recursion, and with merges double its time."""
    with FusionDefinition() as fd, pytest.raises(RuntimeError, match="at most 256 splits and merges"):
        x = fd.define_tensor([8])
        while True:
            x.split(0, 2)
            merges and x.merge(0, 1)


def test_too_many_chunks_or_stripes():
    x = torch.ones(1).expand(2**40)
    fd = define(ops.neg, x, static=True)
    fd.fusion.outputs()[0].axis(0).parallelize(ParallelType.stream)
    with pytest.raises(RuntimeError, match="at most 4096"):
        fd.plan([x])
    with pytest.raises(RuntimeError, match="at most 16777216 stripes"):
        _core.Layout(_core.DeviceMesh([0, 1], [2]), [_core.Cut(0, [2], 1)]).region(x.shape, 0)


def test_an_input_whose_memory_is_gone():
    """As FSDP leaves its parameters."""
    fd, x = define(ops.neg, torch.ones(1 << 20)), torch.ones(1 << 20)
    fd.execute([x])
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="no memory of its own"):
        fd.execute([x])
