"""What only a real GPU can show."""

import pytest
import torch

import meshfuser
import mlp
from meshfuser import FusionDefinition, ops
from support.programs import assert_matches, define

pytestmark = pytest.mark.gpu


@pytest.fixture
def warm_mlp():
    fd, inputs = mlp.define_mlp(64, 256), [x.cuda() for x in mlp.make_inputs(2, 9, 64, 256)]
    fd.execute(inputs)
    torch.cuda.synchronize()
    return fd, inputs


def test_a_call_can_be_captured_in_a_graph(warm_mlp):
    fd, inputs = warm_mlp
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = fd.execute(inputs)
    inputs[0].normal_()
    graph.replay()
    assert_matches(results, mlp.reference(*inputs))


def test_a_call_does_not_synchronize(warm_mlp):
    fd, inputs = warm_mlp
    torch.cuda._sleep(2_000_000_000)
    fd.execute(inputs)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def test_kernels_run_on_the_current_stream(warm_mlp):
    fd, inputs = warm_mlp
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        inputs[0].add_(1).mul_(inputs[0])
        results = fd.execute(inputs)
    torch.cuda.synchronize()
    assert_matches(results, mlp.reference(*inputs))


def test_sums_are_repeatable():
    x = torch.randn(3, 1 << 22, device="cuda")
    fd = define(lambda x: (ops.sum(x), ops.sum(x, [1])), x)
    assert_matches(fd.execute([x]), fd.execute([x]), tolerance=0)


def test_a_cpu_scalar_mixes_with_gpu_tensors():
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1]) * fd.define_tensor([], is_cpu=True))
    x = torch.randn(9, device="cuda")
    assert_matches(fd.execute([x, torch.tensor(2.5)]), x * 2.5)


def test_more_than_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    x = torch.zeros(2**31 + 5, dtype=torch.bfloat16, device="cuda")
    x[-1] = 3
    doubled, total = define(lambda x: (ops.cast(x * 2, x.dtype()), ops.sum(x)), x).execute([x])
    assert (doubled[-1].item(), total.item()) == (6, 3)


def test_a_function_may_move_a_tensor_from_the_cpu():
    table, x = torch.randn(9, 2)[:, 0].requires_grad_(), torch.randn(4, 9, device="cuda")
    compiled = meshfuser.compile(lambda x: (x * table.to(x.device)).exp())
    for _ in range(6):
        table.data.add_(0.1)
        results = compiled(x), (x * table.cuda()).exp()
        assert_matches(*([y, *torch.autograd.grad(y.sum(), table)] for y in results))


def test_the_gradient_of_a_lookup_is_repeatable():
    table, tokens = torch.randn(50, 64, device="cuda", requires_grad=True), torch.randint(50, (9999,), device="cuda")
    compiled, tangent = meshfuser.compile(torch.nn.functional.embedding), torch.randn(9999, 64, device="cuda")
    first, *others = (torch.autograd.grad(compiled(tokens, table), table, tangent)[0] for _ in range(6))
    assert all(torch.equal(first, x) for x in others)
