"""Random sharded programs, each with its value in unsharded PyTorch."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from meshfuser import DataType, DeviceMesh, FusionDefinition, ParallelType, ops
from meshfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
from support.programs import X, Y, Z, assert_matches, shards
from support.ranks import local_part

MESHES = {1: [[1]], 2: [[2], [2, 1]], 3: [[3], [1, 3]], 4: [[4], [2, 2]], 6: [[2, 3]], 8: [[2, 2, 2]]}


@dataclass
class Value:
    """`build` makes it from the definition and the earlier values. An `exact` one holds only small integers."""

    whole: torch.Tensor
    build: object
    exact: bool
    schedule: list = field(default_factory=list)
    mesh: DeviceMesh | None = None


class Program:
    SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 12, 17)

    def __init__(self, rng, ranks):
        self.rng, self.ranks, self.values, self.inputs = rng, ranks, [], []
        self.generator = torch.Generator().manual_seed(rng.randint(0, 99))
        self.meshes = [self.draw_mesh(ranks), self.draw_mesh(rng.choice([n for n in MESHES if n <= ranks]))]
        self.input(self.first_shape())
        for _ in range(rng.randint(1, 7)):
            recent = rng.choice([i for i, value in enumerate(self.values) if value.whole.is_floating_point()][:-4:-1])
            getattr(self, rng.choice(self.STEPS))(recent, self.values[recent].whole)
        self.outputs = [len(self.values) - 1, *(rng.randrange(len(self.values)) for _ in range(rng.randint(0, 2)))]

    def first_shape(self):
        return [self.rng.choice(self.SIZES) for _ in range(self.rng.randint(1, 3))]

    def draw_mesh(self, size):
        order = self.rng.sample(range(self.ranks), size) if self.rng.random() > 0.7 else range(size)
        return DeviceMesh(torch.tensor(order).view(self.rng.choice(MESHES.get(size, [[size]]))))

    def add(self, whole, build, exact, pinned=0.15):
        rng = self.rng
        exact = exact and (not whole.numel() or whole.abs().max() < 2**20)
        value = Value(whole, build, exact)
        if rng.random() > 1 - pinned:
            value.mesh = self.meshes[rng.random() > 0.85]
            for along, size in zip([X, Y, Z], reversed(value.mesh.shape), strict=False):
                if whole.ndim and rng.random() > 0.25:
                    value.schedule.append(
                        (along, size, rng.choice(["outer", "outer", "inner", "strided"]), rng.randint(0, 11))
                    )
        if whole.ndim and rng.random() > 0.93:
            style = rng.choice(["outer", "inner", "ring"] if value.mesh else ["outer", "inner"])
            value.schedule.insert(
                rng.randint(0, len(value.schedule)), (ParallelType.stream, rng.randint(1, 3), style, rng.randint(0, 11))
            )
        self.values.append(value)
        return len(self.values) - 1

    def input(self, shape, limit=None):
        low, high, dtype = (-3, 4, torch.float64) if limit is None else (0, limit, torch.int64)
        whole = torch.randint(low, high, shape, generator=self.generator, dtype=dtype)
        self.inputs.append(len(self.values))
        return self.add(whole, lambda fd, _: self.declare(fd, whole), True, pinned=0.75)

    def declare(self, fd, whole):
        return fd.from_pytorch(whole, static_sizes=True)

    def apply(self, ours, theirs, *operands, exact=True):
        values = [self.values[i] for i in operands]
        whole = theirs(*(value.whole for value in values))
        self.add(whole, lambda _, made: ours(*(made[i] for i in operands)), exact and all(v.exact for v in values))

    def partner(self, shape):
        """An earlier value of that shape, or a new input."""
        found = [
            i
            for i, value in enumerate(self.values)
            if list(value.whole.shape) == list(shape) and value.whole.is_floating_point()
        ]
        return self.rng.choice(found) if found and self.rng.random() > 0.4 else self.input(list(shape))

    STEPS = ("unary", "binary", "binary", "reduce", "reduce", "permute", "reshape", "slice", "cat", "pad", "expand")
    STEPS += ("product", "product", "scan", "softmax", "lookup", "accumulate", "argmax")

    def unary(self, i, x):
        choices = [(ops.neg, torch.neg), (ops.relu, torch.relu), (ops.set, torch.clone), (lambda x: x * 2,) * 2]
        if self.rng.random() > 0.8:
            self.apply(ops.tanh, torch.tanh, i, exact=False)
        elif x.ndim > 1 and self.rng.random() > 0.8:
            self.apply(ops.triu, torch.triu, i)
        else:
            self.apply(*self.rng.choice(choices), i)

    def binary(self, i, x):
        shape = [n if self.rng.random() < 0.85 else 1 for n in x.shape][self.rng.random() > 0.8 :]
        name, operands = self.rng.choice(["add", "add", "sub", "mul", "maximum"]), [i, self.partner(shape)]
        self.apply(getattr(ops, name), getattr(torch, name), *self.rng.sample(operands, 2))

    def dims(self, x):
        return self.rng.sample(range(x.ndim), self.rng.randint(1, x.ndim))

    def reduce(self, i, x):
        if not x.ndim:
            return
        dims, keep = self.dims(x), self.rng.random() > 0.5
        choices = [(ops.sum, torch.sum)] * 2 + [(ops.max, torch.amax), (ops.min, torch.amin)] * (x.numel() > 0)
        ours, theirs = self.rng.choice(choices)
        if x.numel() and self.rng.random() > 0.85:
            self.apply(
                lambda x: ops.var(x, dims, 0, keep), lambda x: x.var(dims, correction=0, keepdim=keep), i, exact=False
            )
        else:
            self.apply(lambda x: ours(x, dims, keep), lambda x: theirs(x, dims, keep), i)

    def permute(self, i, x):
        dims = self.rng.sample(range(x.ndim), x.ndim)
        self.apply(lambda x: ops.permute(x, dims), lambda x: x.permute(dims), i)

    def reshape(self, i, x):
        shape = list(x.shape) or [1]
        for _ in range(self.rng.randint(1, 2)):
            at = self.rng.randrange(len(shape))
            if at and (len(shape) > 3 or self.rng.random() > 0.5):
                shape[at - 1 : at + 1] = [shape[at - 1] * shape[at]]
            else:
                inner = self.rng.choice([n for n in range(1, max(shape[at], 2) + 1) if shape[at] % n == 0])
                shape[at : at + 1] = [shape[at] // inner, inner]
        self.apply(lambda x: ops.reshape(x, shape), lambda x: x.reshape(shape), i)

    def slice(self, i, x):
        bounds = [sorted(self.rng.randint(0, n) for _ in "ab") if self.rng.random() > 0.6 else (0, n) for n in x.shape]
        starts, ends = [b[0] for b in bounds], [b[1] for b in bounds]
        self.apply(lambda x: ops.slice(x, starts, ends), lambda x: x[tuple(map(slice, starts, ends))], i)

    def cat(self, i, x):
        if x.ndim:
            dim, shape = self.rng.randrange(x.ndim), list(x.shape)
            shape[dim] = self.rng.choice([shape[dim], self.rng.choice(self.SIZES)])
            self.apply(lambda *xs: ops.cat(xs, dim), lambda *xs: torch.cat(xs, dim), i, self.partner(shape))

    def pad(self, i, x):
        if x.ndim:
            widths = [self.rng.randint(-(x.shape[-1] > 1), 3), self.rng.randint(1, 2)]
            self.apply(lambda x: ops.pad(x, widths, 2), lambda x: F.pad(x, widths, value=2), i)

    def expand(self, i, x):
        if x.ndim < 4:
            at, shape = self.rng.randint(0, x.ndim), list(x.shape)
            shape.insert(at, self.rng.choice(self.SIZES))
            places = [dim for dim in range(len(shape)) if dim != at]
            self.apply(lambda x: ops.broadcast_in_dim(x, shape, places), lambda x: x.unsqueeze(at).expand(shape), i)

    def product(self, i, x):
        if not x.ndim:
            return
        n, k = self.rng.choice(self.SIZES), x.shape[-1]
        if self.rng.random() > 0.5:
            self.apply(ops.matmul, torch.matmul, i, self.partner([k, n]))
        else:
            operands = [self.partner([n, k])] + ([self.partner([n])] if self.rng.random() > 0.5 else [])
            self.apply(ops.linear, lambda x, w, b=0: x @ w.t() + b, i, *operands)

    def scan(self, i, x):
        if x.ndim:
            dim = self.rng.randrange(x.ndim)
            ours, theirs = self.rng.choice(
                [(ops.cumsum, torch.cumsum), (ops.cummax, lambda *a: torch.cummax(*a).values)]
            )
            self.apply(lambda x: ours(x, dim), lambda x: theirs(x, dim), i)

    def softmax(self, i, x):
        def ours(x):
            e = ops.exp(x - ops.max(x, [dim], True))
            return e / ops.sum(e, [dim], True)

        if x.ndim and x.numel():
            dim = self.rng.randrange(x.ndim)
            self.apply(ours, lambda x: x.softmax(dim), i, exact=False)

    def lookup(self, i, x):
        if not x.ndim or not x.shape[dim := self.rng.randrange(x.ndim)]:
            return
        count = self.rng.choice(self.SIZES)
        if self.rng.random() > 0.5:
            index = self.input([count], limit=x.shape[dim])
            self.apply(lambda x, j: ops.index_select(x, j, dim), lambda x, j: x.index_select(dim, j), i, index)
        else:
            index = self.input([*x.shape[:dim], count, *x.shape[dim + 1 :]], limit=x.shape[dim])
            self.apply(lambda x, j: ops.take_along_axis(x, j, dim), lambda x, j: x.gather(dim, j), i, index)

    def accumulate(self, i, x):
        if x.ndim and len(x):
            count = self.rng.choice(self.SIZES)
            operands = self.input([count], limit=len(x)), self.partner([count, *x.shape[1:]])
            self.apply(ops.index_put_accumulate, lambda x, j, rows: x.index_add(0, j, rows), i, *operands)

    def argmax(self, i, x):
        if x.ndim and x.numel() and self.values[i].exact:
            dim = self.rng.randrange(x.ndim)
            self.apply(lambda x: ops.cast(ops.argmax(x, dim), DataType.Double), lambda x: x.argmax(dim).double(), i)

    def define(self):
        with FusionDefinition() as fd:
            made = []
            for value in self.values:
                made.append(value.build(fd, made))
                annotate(made[-1], value)
            for i in self.outputs:
                fd.add_output(made[i])
        return fd

    def as_passed(self, position, x):
        return x

    def check(self, rank, target):
        fd = self.define()
        inputs = shards(fd, *(self.values[i].whole for i in self.inputs))
        inputs = [self.as_passed(position, x) for position, x in enumerate(inputs)]
        try:
            results = target.execute(fd, inputs)
            expected = [self.values[i].whole for i in self.outputs]
            if fd.fec.get_output_shardings():
                expected = [local_part(whole, fd, position, rank) for position, whole in enumerate(expected)]
            largest = max(value.whole.abs().max().item() if value.whole.numel() else 0 for value in self.values)
            assert_matches(results, expected, tolerance=1e-11 * max(1, math.ceil(largest)))
        except Exception as error:
            plan = fd.plan(inputs) if fd.fec._executable.latest else "no plan"
            error.add_note(f"on rank {rank} of {self.ranks}, for\n{fd.fusion.print_math()}\n{plan}")
            raise


class WideProgram(Program):
    """Has axes of several vectors, strided inputs, and the steps that ask for tiles, bands and pieces."""

    SIZES = (1, 3, 16, 19, 32, 37, 67)
    STEPS = ("unary", "binary", "reduce", "permute", "slice", "cat", "pad", "softmax", "accumulate", "sine", "reshape")
    STEPS += ("transposed", "transposed", "rows_and_columns", "rows_and_columns", "rotate")

    def first_shape(self):
        batch = [self.rng.choice([2, 3])] * (self.rng.random() > 0.6)
        return batch + [self.rng.choice(self.SIZES[2:]) for _ in range(2)]

    def __init__(self, rng, ranks):
        super().__init__(rng, ranks)
        self.outputs += range(len(self.values))[-3:-1]

    def sine(self, i, x):
        if self.values[i].exact:
            self.apply(ops.sin, torch.sin, i, exact=False)

    def transposed(self, i, x):
        dims = self.rng.sample(range(x.ndim), x.ndim)
        other = self.partner([x.shape[dims.index(dim)] for dim in range(x.ndim)])
        self.apply(lambda x, y: x - ops.permute(y, dims), lambda x, y: x - y.permute(dims), i, other)

    def rows_and_columns(self, i, x):
        if x.ndim > 1:
            rows, last = list(range(x.ndim - 1)), x.ndim - 1
            self.apply(lambda x: x - ops.sum(x, [last], True), lambda x: x - x.sum(last, True), i)
            source = self.rng.choice([i, len(self.values) - 1])
            self.apply(lambda x: ops.sum(x * 2, rows), lambda x: (x * 2).sum(rows), source)

    def rotate(self, i, x):
        def ours(x):
            front, back = ops.slice(x, origin, [*shape[:-1], at]), ops.slice(x, [*origin[:-1], at], shape)
            return x + ops.cat([-back, front], -1)

        if x.ndim:
            shape, origin = list(x.shape), [0] * x.ndim
            at = self.rng.choice([shape[-1] // 2, self.rng.randint(0, shape[-1])])
            self.apply(ours, lambda x: x + torch.cat([-x[..., at:], x[..., :at]], -1), i)

    def declare(self, fd, whole):
        return fd.define_tensor(list(whole.shape), dtype=torch_dtype_to_nvfuser_dtype(whole.dtype))

    def as_passed(self, position, x):
        """Every other input lies within a larger tensor, off its alignment."""
        if position % 2 or not x.ndim:
            return x
        return F.pad(x, (1, 2))[..., 1:-2]


def annotate(tensor, value):
    if value.mesh:
        tensor.set_device_mesh(value.mesh)
    free = [axis for axis in tensor.get_loop_domain() if not axis.is_reduction()]
    for along, size, style, choice in value.schedule:
        at = tensor.get_loop_domain().index(free.pop(choice % len(free)))
        if style == "strided":
            tensor.outer_split(at, 2)
            at += 1
        inner = style == "inner"
        tensor.split(at, size, inner_split=inner).axis(at + inner).parallelize(along)
        free.append(tensor.axis(at + (not inner)))
        if style == "ring":
            tensor.swizzle1d(at, X)
