"""Memory-bound fusions, each as a definition and as plain PyTorch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

GPU_SHAPE = 16384, 4096  # several times the size of any L2 cache


def gelu(ops, x):
    cube = ops.mul(ops.mul(x, x), x)
    inner = ops.mul(ops.add(x, ops.mul(cube, 0.044715)), math.sqrt(2 / math.pi))
    return ops.mul(ops.mul(x, 0.5), ops.add(ops.tanh(inner), 1.0))


def norm_chain(ops, x, residual, bias, gain, shift):
    h = ops.add(gelu(ops, ops.add(x, bias)), residual)
    variance, mean = ops.var_mean(h, [1], correction=0, keepdim=True)
    return ops.add(ops.mul(ops.mul(ops.sub(h, mean), ops.rsqrt(ops.add(variance, 1e-5))), gain), shift)


def torch_norm_chain(x, residual, bias, gain, shift):
    return F.layer_norm(F.gelu(x + bias, approximate="tanh") + residual, gain.shape, gain, shift)


def softmax(ops, x):
    e = ops.exp(ops.sub(x, ops.max(x, [1], keepdim=True)))
    return ops.mul(e, ops.reciprocal(ops.sum(e, [1], keepdim=True)))


@dataclass(frozen=True)
class Workload:
    define: Callable
    eager: Callable[..., torch.Tensor]
    shapes: Sequence[Sequence[int]]

    def inputs(self, dtype: torch.dtype = torch.float32, device: str = "cpu") -> list[torch.Tensor]:
        torch.manual_seed(0)
        return [torch.randn(shape, dtype=dtype, device=device) for shape in self.shapes]

    def fusion(self, module, inputs: Sequence[torch.Tensor]):
        """`module` is meshfuser, or nvFuser's."""
        with module.FusionDefinition() as fd:
            tensors = [fd.from_pytorch(x) for x in inputs]
            fd.add_output(fd.ops.cast(self.define(fd.ops, *tensors), tensors[0].dtype()))
        return fd

    def check(self, result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        expected = self.eager(*(x.double() for x in inputs))
        error = (result.double() - expected).norm() / expected.norm()
        assert error < (1e-4 if result.dtype is torch.float32 else 2e-2), f"relative error {error:.2g}"


def workloads(rows: int, columns: int) -> dict[str, Workload]:
    matrix, row = (rows, columns), (columns,)
    return {
        "bias-GELU-residual-layernorm": Workload(norm_chain, torch_norm_chain, [matrix, matrix, row, row, row]),
        "bias-GELU": Workload(
            lambda ops, x, bias: gelu(ops, ops.add(x, bias)),
            lambda x, bias: F.gelu(x + bias, approximate="tanh"),
            [matrix, row],
        ),
        "softmax": Workload(softmax, lambda x: x.softmax(1), [matrix]),
        "row sums": Workload(lambda ops, x: ops.sum(x, [1]), lambda x: x.sum(1), [matrix]),
        "column sums": Workload(lambda ops, x: ops.sum(x, [0]), lambda x: x.sum(0), [matrix]),
        "sums of 4 long rows": Workload(lambda ops, x: ops.sum(x, [1]), lambda x: x.sum(1), [(4, rows * columns // 4)]),
    }
