"""A mistake gets an error that names the tensor, gives the numbers and offers a way out."""

import pytest
import torch

from meshfuser import DataType, DeviceMesh, FusionDefinition, ops
from meshfuser.multidevice import shard_tensor
from support.programs import X, Y, define, split
from support.ranks import run_ranks

PAIR = DeviceMesh(range(2))


class Linear(FusionDefinition):
    def __init__(self, annotate=lambda weight: split(weight, PAIR, 0)):
        self.annotate = annotate

    def definition(self):
        self.inp, self.weight = self.define_tensor([-1, 6]), self.define_tensor([8, 6])
        self.add_output(ops.linear(self.inp, self.weight))

    def multidevice_schedule(self):
        self.annotate(self.weight)


def on_every_rank(make, inputs):
    def attempt(rank):
        with pytest.raises(RuntimeError) as caught:
            make().execute(inputs)
        return str(caught.value)

    return run_ranks(2, attempt)


@pytest.mark.parametrize(
    ("weight", "parts"),
    [
        (
            torch.ones(8, 6),
            ["has shape [8, 6] on rank", "[8@x, 6]", "gives that rank [4, 6]", "shard_tensor"],
        ),
        (torch.ones(4, 6, dtype=torch.float64), ["torch.float32", "got torch.float64", ".to(torch.float32)"]),
        (torch.ones(1, 4, 6), ["has 2 axes", "[1, 4, 6]"]),
        (3.0, ["is a tensor, but got a float"]),
        (torch.ones(4, 6, device="meta"), ["is on cpu", "is on meta"]),
    ],
)
def test_a_wrong_input(weight, parts):
    for message in on_every_rank(Linear, [torch.ones(3, 6), weight]):
        assert all(part in message for part in ["input 1 (weight: f32[8, 6])", *parts]), message


def by_three(weight):
    weight.set_device_mesh(PAIR)
    weight.outer_split(0, 3).axis(0).parallelize(X)


def twice(weight):
    split(split(weight, PAIR, 1), PAIR, 0)


@pytest.mark.parametrize(
    ("annotate", "parts"),
    [
        (by_three, ["of extent 3", "2 ranks in DeviceMesh{0 1}", "outer_split(axis, 2)"]),
        (lambda w: split(w, PAIR).axis(0).parallelize(X), ["of extent 8", "2 ranks"]),
        (lambda w: w.outer_split(2, 2), ["loop axis 2 is out of range [-2, 1]"]),
        (lambda w: w.outer_split(0, 0), ["must be positive, but got 0"]),
        (lambda w: w.outer_split(0, 2).axis(0).parallelize(X), ["no mesh", "set_device_mesh"]),
        (
            lambda w: split(w, PAIR).outer_split(0, 2).axis(0).parallelize(Y),
            ["mesh_y", "at least 2 axes", "has 1"],
        ),
        (
            lambda w: split(w, DeviceMesh([0, 5]), 0),
            ["DeviceMesh{0 5}", "only 2 ranks", "meshfuser run -n 6"],
        ),
        (twice, ["two axes", "mesh_x"]),
        (lambda w: split(w, PAIR), ["is not sharded", "[8, 6]", "[4, 6]"]),
    ],
)
def test_a_wrong_annotation(annotate, parts):
    for message in on_every_rank(lambda: Linear(annotate), [torch.ones(3, 6), torch.ones(4, 6)]):
        assert all(part in message for part in ["input 1 (weight: f32[8, 6])", *parts]), message


def test_an_error_leaves_the_definition_usable():
    fd = Linear(lambda weight: None)
    with pytest.raises(RuntimeError, match="takes 2 inputs.*but got 1"):
        fd.execute([torch.ones(3, 6)])
    assert fd.execute([torch.ones(3, 6), torch.ones(8, 6)])[0].eq(6).all()


def test_a_failed_schedule_fails_again_in_the_same_way():
    fd = Linear(lambda weight: weight.outer_split(0, 2).outer_split(3, 2))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"loop axis 3 is out of range \[-3, 2\]"):
            fd.execute([torch.ones(3, 6), torch.ones(8, 6)])


@pytest.mark.parametrize(("devices", "message"), [([], "at least one"), ([0, 0], "rank 0 twice"), ([-1], "got -1")])
def test_a_wrong_mesh(devices, message):
    with pytest.raises(RuntimeError, match=message):
        DeviceMesh(devices)


def test_shard_tensor_needs_a_mesh_and_the_global_shape():
    (tv,) = define(ops.relu, torch.ones(4), static=True).fusion.inputs()
    with pytest.raises(RuntimeError, match="has no mesh"):
        shard_tensor(torch.ones(4), tv)
    with pytest.raises(RuntimeError, match=r"input 0 \(tv0: f32\[4\]\) cannot have the global shape \[2\]"):
        shard_tensor(torch.ones(2), split(tv, PAIR, 0))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: ops.sum(x, [2]), RuntimeError, r"axis 2 is out of range for tv0: f32\[4, 6\]"),
        (lambda x: ops.sum(x, [0, -2]), RuntimeError, "twice"),
        (lambda x: ops.sum(x, []), RuntimeError, "no axis"),
        (lambda x: ops.sum(x, [0.5]), TypeError, "must be an integer"),
        (lambda x: ops.reshape(x, [5, -1]), RuntimeError, "24 elements"),
        (lambda x: ops.matmul(x, x), RuntimeError, "has extent 6, but axis 0 of tv0.* has 4"),
        (lambda x: ops.linear(x, ops.cast(x, DataType.Half)), RuntimeError, "one dtype"),
        (lambda x: ops.squeeze(x, [0]), RuntimeError, "not a broadcast axis"),
        (lambda x: ops.slice(x, [2, 0], [1, 6]), RuntimeError, "start 2 and end 1"),
        (lambda x: ops.slice(x, [0, 0], [4, 6], [2, 1]), RuntimeError, "stride of 1"),
        (lambda x: ops.where(x, x, x), RuntimeError, "must be Bool"),
        (lambda x: ops.add(x, 2**70), TypeError, "64 bits"),
        (lambda x: ops.add(x, "1"), TypeError, "str"),
        (lambda x: x.size(0), RuntimeError, "must be a tensor"),
        (
            lambda x: x + define(ops.neg, torch.ones(6)).fusion.inputs()[0],
            RuntimeError,
            "another FusionDefinition",
        ),
    ],
)
def test_a_wrong_definition(mistake, error, message):
    with pytest.raises(error, match=message):
        define(mistake, torch.ones(4, 6), static=True)


def test_a_dynamic_axis_of_extent_one_does_not_stretch():
    fd = define(ops.add, torch.ones(3), torch.ones(3))
    with pytest.raises(RuntimeError, match="has extent 3, but axis 0 of tv1.* has 1. Only an axis that is declared 1"):
        fd.execute([torch.ones(3), torch.ones(1)])


def test_a_definition_with_no_outputs():
    with pytest.raises(NotImplementedError, match="no outputs"):
        FusionDefinition().execute([])


def test_a_tensor_with_no_memory_of_its_own():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    with pytest.raises(RuntimeError, match="input 0 .* is a Wrapper with no memory"):
        define(ops.neg, torch.ones(3)).execute([torch.Tensor._make_wrapper_subclass(Wrapper, [3])])
