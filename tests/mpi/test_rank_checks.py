"""When one rank goes wrong, every rank raises and says which and why, and the next call works."""

import contextlib
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import meshfuser
from meshfuser import DeviceMesh, FusionDefinition, ops
from meshfuser._base.collector import without_garbage_collection
from meshfuser._codegen import cxx
from meshfuser._core import checks_started
from support.dtensors import placed, through_dynamo, whole
from support.programs import assert_matches, split

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.ranks(2, 3)]


class Sum(FusionDefinition):
    """Over the sharded axis, which takes an all-reduce, or over the other, which takes no collective."""

    def __init__(self, mesh, axis=0, function=ops.neg, breaks_in=None):
        self.mesh, self.axis, self.function, self.breaks_in = mesh, axis, function, breaks_in

    def definition(self):
        assert self.breaks_in != "definition", "broken definition"
        self.x = self.define_tensor([-1, -1])
        self.add_output(ops.sum(self.function(self.x), [self.axis]))

    def multidevice_schedule(self):
        assert self.breaks_in != "schedule", "broken schedule"
        split(self.x, self.mesh, 0)

    def check(self, value=1.0):
        count = 3 if self.axis else 2 * self.mesh.size
        assert self.execute([torch.full((2, 3), value)])[0].tolist() == [-value * count] * (3 - self.axis)


@pytest.fixture
def odd(multidevice_test):
    """Whether this is the rank that goes wrong."""
    return multidevice_test.rank == 1


@contextlib.contextmanager
def raising(*parts):
    with pytest.raises(Exception) as caught:
        yield
    assert all(part in str(caught.value) for part in parts), str(caught.value)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([torch.ones(2, 3).double()], "got torch.float64"),
        ([], "takes 1 inputs"),
        (torch.ones(2, 3), "takes a list of inputs"),
        ([torch.ones(2, 5)], ", 5]"),
        ([torch.ones(4, 3)], "has the input x"),
    ],
)
def test_a_bad_input_or_another_shape(mesh, odd, sent, axis, is_warm, inputs, cause):
    fd = Sum(mesh, axis)
    if is_warm:
        fd.check()
    before = len(sent)
    with raising(cause, *["rank 1"] * (not odd)):
        fd.execute(inputs if odd else [torch.ones(2, 3)])
    assert len(sent) == before
    fd.check(2.0)


@pytest.mark.parametrize("function", [ops.exp, lambda x: x * -2])
@pytest.mark.parametrize("axis", [0, 1])
def test_another_program(mesh, odd, axis, function):
    usual = (lambda x: x * -1) if function is not ops.exp else ops.neg
    with raising("do not run the same plan", "rank 1: computes", "exp(x)" if function is ops.exp else "-2"):
        Sum(mesh, axis, function if odd else usual).execute([torch.ones(2, 3)])
    Sum(mesh, axis).check()


def test_another_order_of_the_mesh(mesh, odd):
    with raising("rank 1: uses DeviceMesh"):
        Sum(DeviceMesh(range(mesh.size)[::-1]) if odd else mesh).execute([torch.ones(2, 3)])
    Sum(mesh).check()


@pytest.mark.parametrize("where", ["definition", "schedule"])
def test_a_rank_with_no_plan_takes_part(mesh, odd, where):
    with raising(f"broken {where}", *["rank 1 failed with AssertionError"] * (not odd)):
        Sum(mesh, breaks_in=where if odd else None).execute([torch.ones(2, 3)])
    Sum(mesh).check()


def test_a_failed_compile(mesh, odd, monkeypatch):
    with monkeypatch.context() as patch, raising("could not compile a kernel", *["rank 1 failed"] * (not odd)):
        patch.setattr(cxx, "FLAGS", [*cxx.FLAGS, *["--no-such-flag"] * odd])
        Sum(mesh).execute([torch.ones(2, 3)])
    Sum(mesh).check()


def test_other_options(line, odd):
    x, function = placed(torch.ones(4), line, Shard(0)), meshfuser.compile(torch.neg)
    with meshfuser.ExplicitRedistributionContext(enable=odd), raising("rank 1: is in explicit mode"):
        function(x)
    assert whole(function(x)).eq(-1).all()


def test_a_barrier_is_not_mistaken_for_a_call(multidevice_test, mesh, odd):
    fd = Sum(mesh)
    fd.check()
    with raising("rank 1: is at a barrier", "makes a call"):
        multidevice_test.communicator.barrier() if odd else fd.check()
    fd.check()


def test_strides_and_cached_plans_may_differ(mesh, odd):
    fd = Sum(mesh)
    fd.check()
    assert fd.execute([torch.ones(3, 2).t() if odd else torch.ones(2, 3)])[0].tolist() == [-2 * mesh.size] * 3


def test_one_check_for_each_call_and_none_without_a_mesh(multidevice_test, mesh):
    before, fd = checks_started(), Sum(mesh)
    for _ in range(3):
        fd.check()
    fd.plan([torch.ones(2, 3)])
    for _ in range(multidevice_test.rank):
        with FusionDefinition() as alone:
            alone.add_output(ops.neg(alone.define_tensor([2])))
        alone.execute([torch.ones(2)])
        with raising("takes 1 inputs"):
            alone.execute([])
    assert checks_started() == before + 3


@pytest.mark.mpi(min_size=3)
def test_ranks_outside_the_mesh_take_no_part(multidevice_test, odd):
    if multidevice_test.rank < 2:
        fd = Sum(DeviceMesh([0, 1]))
        with raising("takes 1 inputs"):
            fd.execute([] if odd else [torch.ones(2, 3)])
        fd.check()


def test_no_input_is_written_by_a_call_that_raises(mesh, odd):
    with FusionDefinition() as fd:
        x = split(fd.define_tensor([-1]), mesh, 0)
        fd.add_output(x + 1, x)
    fd.execute([state := torch.zeros(4)])
    with raising("float64"):
        fd.execute([state.double() if odd else state])
    assert state.tolist() == [1] * 4


@pytest.mark.parametrize("frontend", [meshfuser.compile, through_dynamo])
def test_torch_programs(line, odd, frontend):
    x = torch.randn(2 * line.size(), 4)
    sharded, function = placed(x, line, Shard(0)), frontend(lambda x, scale: (x * scale).relu())
    with raising("rank 1: computes", "3"):
        function(sharded, 3 if odd else 2)
    with raising("rank 1: has the input"):
        function(placed(x, line, Shard(int(odd))), 2)
    torch.testing.assert_close(whole(function(sharded, 2)), (x * 2).relu())


def test_repeated_calls_are_checked_too(line, odd):
    """They take a native shortcut, here on all ranks or on all but one."""
    x = placed(torch.ones(2 * line.size()), line, Shard(0))
    first, second = meshfuser.compile(lambda x: x.sum()), meshfuser.compile(lambda x: (x + x).sum())
    for _ in range(2):
        assert [whole(f(x)) for f in (first, second)] == [2 * line.size(), 4 * line.size()]
        with raising("rank 1: computes"):
            (second if odd else first)(x)
        with raising("takes 1 positional argument"):
            first(*[x] * (1 + odd))
    with ThreadPoolExecutor(1, "other") as pool:  # so no error kept the turn
        assert whole(pool.submit(first, x).result()) == 2 * line.size()


def test_a_trace_that_fails_before_it_meets_a_dtensor(line, odd):
    weight = placed(torch.ones(4, 2 * line.size()), line, Shard(1))
    function = meshfuser.compile(lambda x: (x.view(2, 4) @ weight).sum())
    with raising("invalid for input of size 7", *["rank 1 failed"] * (not odd)):
        function(torch.ones(7 if odd else 8, device=line.device_type))
    assert whole(function(torch.ones(8, device=line.device_type))) == 16 * line.size()


def test_a_backward_that_one_rank_skips(line, odd):
    x = placed(torch.ones(2 * line.size()).requires_grad_(), line, Shard(0))
    function = meshfuser.compile(lambda x: (x * x).sum().full_tensor())
    loss = function(x)
    with raising("do not run the same plan", "rank 1"):
        function(x) if odd else loss.backward()
    function(x).backward()
    assert whole(x.grad).eq(2).all()


def test_work_on_local_tensors_may_differ_forward_and_backward(line, multidevice_test, odd):
    def function(x):
        local = x.to_local().repeat(1 + rank).exp() * rank
        if odd:
            local = local[torch.arange(len(local), device=local.device)]  # an op that may refuse, on one rank alone
        return DTensor.from_local(local.sum()[None], line, [Shard(0)]).sum()

    rank, weights = multidevice_test.rank, torch.arange(2 * line.size() - 1) // 2
    x = placed(torch.zeros(len(weights), requires_grad=True), line, Shard(0))
    (result := meshfuser.compile(function)(x)).backward()
    assert (
        whole(result) == (weights * (1 + weights)).sum()
        and whole(x.grad).tolist() == (weights * (1 + weights)).tolist()
    )


def test_what_comes_out_of_local_work_is_compared(line, odd):
    def attempt(function, message):
        with raising("do not run the same plan", message):
            meshfuser.compile(function)(torch.ones(2, 2, device=line.device_type))

    def rows(x):
        return DTensor.from_local(x, line, [Shard(0)])

    attempt(lambda x: DTensor.from_local(x, line, [Shard(int(odd))]).full_tensor(), "rank 1: makes")
    attempt(lambda x: DTensor.from_local(x, line, [Partial("avg" if odd else "sum")]).full_tensor(), "avg(x)")
    attempt(lambda x: rows(x + torch.rand_like(x) if odd else x).sum(), "draws random values")


def test_a_call_that_uses_no_dtensor_fails_alone(line, odd):
    module = torch.nn.Linear(4, 4, device=line.device_type)
    module.unused = placed(torch.ones(4), line, Shard(0))
    if odd:
        (function := meshfuser.compile(module))(torch.ones(4, device=line.device_type))
        with raising():
            function(torch.ones(5, device=line.device_type))
    meshfuser.Communicator.instance().barrier()


@pytest.mark.parametrize("placement", [Shard(0), Replicate()])
@pytest.mark.parametrize("bad", ["tokens", "labels"])
def test_a_value_that_is_refused_on_one_rank(line, odd, placement, bad, pytestconfig):
    """The tokens are looked at before any collective, and the labels after one."""
    if line.device_type == "cuda" or pytestconfig.getoption("--stand-ins"):
        pytest.skip("on a GPU, an index out of range is an assertion on the device")
    table, good = torch.randn(5, 2 * line.size()), torch.arange(2 * line.size()) % 5

    def loss(table, tokens, labels):
        return F.cross_entropy(F.embedding(tokens, table) @ table.t(), labels)

    function = meshfuser.compile(loss)
    inputs = {name: placed(good, line, placement) for name in ("tokens", "labels")}
    inputs["table"] = placed(table, line, Shard(1))
    for _ in range(2):  # a first call, and a later one
        spoiled = placed(good + 99 * odd, line, placement)
        with raising("out of range"):
            function(**inputs | {bad: spoiled})
        torch.testing.assert_close(whole(function(**inputs)), loss(table, good, good))


def test_a_model_that_differs_or_cannot_load(line, odd, tmp_path):
    with raising("rank 1: has weight as torch.float32 [5"):
        meshfuser.parallelize(torch.nn.Linear(4, 4 + odd), line, {})
    with raising("has neither model.safetensors"):
        meshfuser.parallelize(torch.nn.Linear(4, 4), line, {}, weights=tmp_path if odd else None)


def test_a_long_wait_keeps_no_tensor(mesh, odd):
    fd, x = Sum(mesh), torch.ones(2, 3)
    fd.check()
    with without_garbage_collection():
        time.sleep(1.8 * odd)  # the watch notes where a rank is after a second
        fd.execute([x])
        reference = weakref.ref(x)
        del x
        assert reference() is None


def test_one_thread_at_a_time_is_fine(mesh):
    fd = Sum(mesh)
    for value in (1.0, 2.0):
        with ThreadPoolExecutor(1, "server") as pool:
            pool.submit(fd.check, value).result()
        fd.check(value)


def test_threads_that_race_are_refused_and_never_mixed_up(mesh):
    fd, barrier, refusals = Sum(mesh), threading.Barrier(3), []
    fd.check()

    def work(value):
        barrier.wait()
        for _ in range(30):
            try:
                fd.check(value)
            except RuntimeError as error:
                refusals.append(str(error))

    with ThreadPoolExecutor(3, "racer") as pool:
        list(pool.map(work, [1.0, 10.0, 100.0]))
    assert all("thread" in refusal for refusal in refusals)
    fd.check()


@pytest.mark.ranks(2, 3)
def test_ranks_agree_however_their_caches_differ(line, without_compiler):
    """The first rank has fixed sizes in its trace and its plan, and the others have symbols."""

    def function(x, w):
        return (x @ w.T).softmax(0) / len(x)

    compiled, w = meshfuser.compile(function), torch.randn(4, 6)
    for rows in (5, 7, 2, 11, 1, 7):
        if line.get_rank() == 0:
            compiled = meshfuser.compile(function)
        x = torch.randn(rows, 6)
        assert_matches([whole(compiled(placed(x, line, Shard(0)), placed(w, line, Shard(1))))], function(x, w))
