"""Random sharded programs with open extents, each run at several sizes."""

import math

import torch
import torch.nn.functional as F

from meshfuser import ops
from meshfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
from support.programs import assert_matches, shards
from support.random_programs import Program
from support.ranks import local_part

RUNS = 7
OPEN_SIZES = (0, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 16, 17, 19, 23, 37)


class ResizedProgram(Program):
    """An extent is a tuple, with its value in each run. Each value has a whole tensor for each run."""

    STEPS = ("unary", "binary", "binary", "reduce", "reduce", "permute", "merge", "unmerge", "slice", "cat", "pad")
    STEPS += ("expand", "product", "product", "scan", "softmax", "lookup", "mean")

    def __init__(self, rng, ranks):
        self.open = [tuple(rng.choice(OPEN_SIZES) for _ in range(RUNS)) for _ in range(2)]
        self.wholes = []
        super().__init__(rng, ranks)

    def extent(self):
        return self.rng.choice([*self.open, *self.open, *((n,) * RUNS for n in (1, 2, 4, 6, 19))])

    def shape(self, i):
        return list(zip(*(x.shape for x in self.wholes[i]), strict=True))

    def first_shape(self):
        return [self.extent() for _ in range(self.rng.randint(1, 3))]

    def input(self, shape, limit=None):
        low, high, dtype = (-3, 4, torch.float64) if limit is None else (0, limit, torch.int64)
        shapes = [[extent[run] for extent in shape] for run in range(RUNS)]
        self.wholes.append([torch.randint(low, high, x, generator=self.generator, dtype=dtype) for x in shapes])
        self.inputs.append(len(self.values))
        declared = [extent[0] if len(set(extent)) == 1 else -1 for extent in shape]
        ours = torch_dtype_to_nvfuser_dtype(dtype)
        return self.add(self.wholes[-1][0], lambda fd, _: fd.define_tensor(declared, dtype=ours), True, pinned=0.75)

    def apply(self, ours, theirs, *operands, exact=True):
        results = [theirs(*(self.wholes[i][run] for i in operands)) for run in range(RUNS)]
        if max(x.numel() for x in results) < 10**5:
            self.wholes.append(results)
            self.add(results[0], lambda _, made: ours(*(made[i] for i in operands)), False)

    def partner(self, shape):
        found = [i for i, x in enumerate(self.wholes) if self.shape(i) == shape and x[0].is_floating_point()]
        return self.rng.choice(found) if found and self.rng.random() > 0.4 else self.input(shape)

    def is_never_empty(self, i):
        return all(x.numel() for x in self.wholes[i])

    def binary(self, i, x):
        shape = [n if self.rng.random() < 0.85 else (1,) * RUNS for n in self.shape(i)][self.rng.random() > 0.8 :]
        name, operands = self.rng.choice(["add", "sub", "mul", "maximum"]), [i, self.partner(shape)]
        self.apply(getattr(ops, name), getattr(torch, name), *self.rng.sample(operands, 2))

    def reduce(self, i, x):
        if x.ndim:
            dims, keep, choices = self.dims(x), self.rng.random() > 0.5, [(ops.sum, torch.sum)]
            if self.is_never_empty(i):
                choices.append((ops.max, torch.amax))
                choices.append((lambda x, *_: ops.var(x, dims, 0, keep), lambda x, *_: x.var(dims, False, keep)))
            ours, theirs = self.rng.choice(choices)
            self.apply(lambda x: ours(x, dims, keep), lambda x: theirs(x, dims, keep), i)

    def mean(self, i, x):
        if x.ndim and self.is_never_empty(i):
            dim = self.rng.randrange(x.ndim)
            self.apply(lambda x: ops.sum(x, [dim]) * ops.reciprocal(x.size(dim) * 1.0), lambda x: x.mean(dim), i)

    def merge(self, i, x):
        def ours(x):
            sizes = [x.size(dim) for dim in range(x.ndim)]
            return ops.reshape(x, [*sizes[:at], sizes[at] * sizes[at + 1], *sizes[at + 2 :]])

        if x.ndim > 1:
            at = self.rng.randrange(x.ndim - 1)
            self.apply(ours, lambda x: x.flatten(at, at + 1), i)

    def unmerge(self, i, x):
        def ours(x):
            sizes = [x.size(dim) for dim in range(x.ndim)]
            return ops.reshape(x, [*sizes[:at], ops.div(sizes[at], 2), 2, *sizes[at + 1 :]])

        if even := [dim for dim, extent in enumerate(self.shape(i)) if not any(n % 2 for n in extent)]:
            at = self.rng.choice(even)
            self.apply(ours, lambda x: x.unflatten(at, (x.shape[at] // 2, 2)), i)

    def slice(self, i, x):
        bounds = [self.rng.choice([(0, 999), (0, 999), (1, 999), (0, 4), (2, 7)]) for _ in x.shape]
        starts, ends = [b[0] for b in bounds], [b[1] for b in bounds]
        self.apply(lambda x: ops.slice(x, starts, ends), lambda x: x[tuple(map(slice, starts, ends))], i)

    def cat(self, i, x):
        if x.ndim:
            dim, shape = self.rng.randrange(x.ndim), self.shape(i)
            shape[dim] = self.rng.choice([shape[dim], self.extent()])
            self.apply(lambda *xs: ops.cat(xs, dim), lambda *xs: torch.cat(xs, dim), i, self.partner(shape))

    def pad(self, i, x):
        if x.ndim:
            widths = [self.rng.randint(0, 3), self.rng.randint(1, 2)]
            self.apply(lambda x: ops.pad(x, widths, 2), lambda x: F.pad(x, widths, value=2), i)

    def expand(self, i, x):
        def ours(x, other):
            sizes = [other.size(0), *(x.size(dim) for dim in range(x.ndim))]
            return ops.broadcast_in_dim(x, sizes, list(range(1, x.ndim + 1)))

        if x.ndim < 4:
            self.apply(ours, lambda x, other: x.expand(len(other), *x.shape), i, self.partner([self.extent()]))

    def product(self, i, x):
        if x.ndim:
            n, k = self.extent(), self.shape(i)[-1]
            if self.rng.random() > 0.5:
                self.apply(ops.matmul, torch.matmul, i, self.partner([k, n]))
            else:
                self.apply(ops.linear, lambda x, w, b: x @ w.t() + b, i, self.partner([n, k]), self.partner([n]))

    def softmax(self, i, x):
        if self.is_never_empty(i):
            super().softmax(i, x)

    def lookup(self, i, x):
        if x.ndim and (rows := min(self.shape(i)[dim := self.rng.randrange(x.ndim)])):
            index = self.input([self.extent()], limit=rows)
            self.apply(lambda x, j: ops.index_select(x, j, dim), lambda x, j: x.index_select(dim, j), i, index)

    def check(self, rank, target):
        """One rank starts afresh for the last run, so it plans with plain sizes where the others have symbols."""
        fd = self.define()
        for run in range(RUNS):
            if run == RUNS - 1 and rank == 1:
                fd = self.define()
            wholes = [self.wholes[i][run] for i in self.inputs]
            try:
                results = target.execute(fd, shards(fd, *wholes), global_shapes=[x.shape for x in wholes])
                expected = [self.wholes[i][run] for i in self.outputs]
                if fd.fec.get_output_shardings():
                    expected = [local_part(whole, fd, position, rank) for position, whole in enumerate(expected)]
                largest = max(x[run].abs().max().item() if x[run].numel() else 0 for x in self.wholes)
                assert_matches(results, expected, tolerance=1e-11 * max(1, math.ceil(largest)))
            except Exception as error:
                shapes = [[list(self.wholes[i][earlier].shape) for i in self.inputs] for earlier in range(run + 1)]
                error.add_note(f"on rank {rank} of {self.ranks}, after the shapes {shapes}:\n{fd.fusion.print_math()}")
                raise
