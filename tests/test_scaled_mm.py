"""`scaled_mm` beside torch's own, and what it refuses. tests/test_ops.py has it under every layout."""

import pytest
import torch

import meshfuser
from meshfuser import DataType, DeviceMesh, FusionDefinition, ops
from support.programs import assert_matches, define, shards, split
from support.ranks import run_ranks

E4M3 = torch.float8_e4m3fn
needs_scales_by_row = pytest.mark.skipif(torch.__version__ < "2.13", reason="torch has only one scale for a matrix")


def operands(m=5, k=32, n=16):
    """Gives two matrices, their scales by row and by column, and a bias."""
    a, b = torch.randn(m, k).to(E4M3), torch.randn(n, k).to(E4M3).t()
    return [a, b, torch.rand(m, 1), torch.rand(1, n), torch.randn(n).bfloat16()]


def ours(a, b, scale1, scale2, bias):
    out, *others = ops.scaled_mm(a, b, scale1, scale2, bias=bias)
    assert others == [None, None]
    return out


def theirs(a, b, scale1, scale2, bias):
    return torch._scaled_mm(a, b, scale1, scale2, bias, out_dtype=torch.bfloat16)


@needs_scales_by_row
def test_it_is_torchs_at_every_size(op_by_op):
    fd = define(ours, *operands())
    for m in (5, 7, 9, 0):
        assert_matches(fd.execute(given := operands(m)), theirs(*given))


def test_partial_sums_are_not_rounded_and_the_bias_is_added_once(op_by_op):
    a, b = torch.tensor([[448, 0.5, -448, 0]] * 2).to(E4M3), torch.ones(4, 2).to(E4M3)
    given = [a, b, torch.tensor(1.0), torch.tensor(1.0), torch.ones(2).bfloat16()]

    def on_rank(rank):
        with FusionDefinition() as fd:
            handles = list(map(fd.from_pytorch, given))
            fd.add_output(ours(*handles))
            split(handles[0], DeviceMesh(range(2)), 1)
            split(handles[1], DeviceMesh(range(2)), 0)
        assert [x.kind for x in fd.plan(shards(fd, *given)).collectives] == ["all_reduce"]
        assert fd.execute(shards(fd, *given))[0].tolist() == [[1.5, 1.5]] * 2

    run_ranks(2, on_rank)


@needs_scales_by_row
def test_an_expanded_matrix_with_sharded_scales(op_by_op):
    a, *rest = operands()

    def on_rank(rank):
        with FusionDefinition() as fd:
            row, *handles = (fd.from_pytorch(x, static_sizes=True) for x in [a[:1], *rest])
            out = ours(ops.expand(row, [5, 32]), *handles)
            split(handles[1], DeviceMesh(range(2)), 0)
            fd.add_output(whole := ops.set(out))
            whole.set_device_mesh(DeviceMesh(range(2)))
        assert_matches(fd.execute(shards(fd, a[:1], *rest)), theirs(a[[0] * 5], *rest))

    run_ranks(2, on_rank)


@needs_scales_by_row
def test_a_repro_script_runs_and_validates(op_by_op):
    given = operands()
    fd = define(lambda a, b, s, t, bias: ops.scaled_mm(a, b, s, t, 2, bias, 0.5)[0], *given)
    fd.validate(given, [2 * torch._scaled_mm(*given[:4], out_dtype=torch.float32) + 0.5 * given[4]])
    exec(fd.repro_script_for(given).replace("nvfuser_direct", "meshfuser"), {})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mat1": torch.empty(5, 16, dtype=torch.float4_e2m1fn_x2)}, "fp4 operands are not supported"),
        ({"mat2": torch.ones(32, 16)}, "needs Float8_e4m3fn or Float8_e5m2 matrices"),
        ({"mat1": torch.ones(2, 5, 32).to(E4M3)}, r"needs matrices \[m, k\]"),
        ({"mat1": torch.ones(5, 1).to(E4M3)}, "does not stretch"),
        ({"mat1": torch.ones(1, 32).to(E4M3)}, r"the product has the shape \[1, "),
        ({"scale1": torch.ones(5, 2)}, r"scale1 is .* \[m, 1\]. Block scales are not supported"),
        ({"scale2": torch.ones(16, 1)}, r"scale2 is .* \[1, n\]"),
        ({"scale2": torch.ones(1, 15)}, "has extent 16, but .* has 15"),
        ({"scale1": torch.ones(5, 1).to(E4M3)}, "scale1 must be Float"),
        ({"alpha": torch.ones(16)}, "alpha is .* one element"),
        ({"bias": 1.0}, r"bias is .* the shape \[n\]"),
        ({"beta": 2.0}, "beta multiplies the bias, but there is none"),
        ({"dtype": DataType.Float4_e2m1fn_x2}, "dtype must be .* but is Float4_e2m1fn_x2"),
        ({"output_block_scale_size": 16}, "output_block_scale_size=16"),
        ({"output_gamma": True}, "output_gamma=True"),
    ],
)
def test_refusals(op_by_op, changes, message):
    given = dict(zip(["mat1", "mat2", "scale1", "scale2"], operands(), strict=False)) | changes
    with pytest.raises(RuntimeError, match=message):
        with FusionDefinition() as fd:
            handles = {name: fd.from_pytorch(x) if torch.is_tensor(x) else x for name, x in given.items()}
            fd.add_output(ops.scaled_mm(**handles)[0])
        fd.execute(list(filter(torch.is_tensor, given.values())))


def test_a_compiled_function_quantizes_and_multiplies(without_compiler):
    def function(x, weight, scale):
        own = x.abs().amax() / 448
        return torch._scaled_mm((x / own).to(E4M3), weight, own, scale, out_dtype=torch.float32).relu()

    compiled, weight, scale = meshfuser.compile(function), operands(k=19, n=7)[1], torch.rand(1, 1)
    for m in (5, 6, 7):
        assert_matches([compiled(x := torch.randn(m, 19), weight, scale)], function(x, weight, scale))
    assert "scaled_mm(" in str(compiled.plan(x, weight, scale))


@needs_scales_by_row
def test_a_compiled_function_raises_for_scales_that_torch_refuses(without_compiler):
    a, b, scale1, scale2, bias = operands()
    with pytest.raises(RuntimeError, match="Invalid scaling configuration"):
        meshfuser.compile(theirs)(a, b, scale1, scale2.t(), bias)


@pytest.mark.parametrize("options", [{}, {"scale_result": torch.tensor(2.0)}])
def test_a_compiled_function_gives_fp8_by_default(without_compiler, options):
    def function(a, b, scale):
        return torch._scaled_mm(a, b, scale, scale, **options).float()

    given = *operands()[:2], torch.tensor(0.5)
    assert_matches([meshfuser.compile(function)(*given)], function(*given))
