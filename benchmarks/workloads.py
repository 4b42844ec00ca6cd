"""Memory-bound fusions, each in plain PyTorch and as definitions of its forward and its backward."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

GPU_SHAPE = 16384, 4096  # several times the size of any L2 cache
EPSILON = 1e-5
HEAD = 64
CHANNELS, GROUPS = 128, 32

# A forward gives its result and then what it saves. A backward takes the result's gradient, the inputs, and all that
# the forward gave, and gives a gradient for each input that is a float.


def gelu(ops, x, bias):
    h = ops.add(x, bias)
    inner = (h + h * h * h * 0.044715) * math.sqrt(2 / math.pi)
    return [h * 0.5 * (ops.tanh(inner) + 1.0)]


def gelu_backward(ops, gradient, x, bias, out):
    h = ops.add(x, bias)
    t = ops.tanh((h + h * h * h * 0.044715) * math.sqrt(2 / math.pi))
    slope = (h * h * (3 * 0.044715) + 1.0) * math.sqrt(2 / math.pi)
    dx = gradient * 0.5 * (t + 1.0 + h * (1.0 - t * t) * slope)
    return [dx, ops.sum(dx, [0])]


def swiglu(ops, gate, up):
    return [gate * ops.sigmoid(gate) * up]


def swiglu_backward(ops, gradient, gate, up, out):
    s = ops.sigmoid(gate)
    return [gradient * up * s * (gate * (1.0 - s) + 1.0), gradient * gate * s]


def softmax(ops, x):
    e = ops.exp(x - ops.max(x, [1], keepdim=True))
    return [e * ops.reciprocal(ops.sum(e, [1], keepdim=True))]


def softmax_backward(ops, gradient, x, out):
    weighted = gradient * out
    return [weighted - out * ops.sum(weighted, [1], keepdim=True)]


def masked_softmax(ops, x, mask):
    return softmax(ops, ops.where(mask, x * HEAD**-0.5, -math.inf))


def masked_softmax_backward(ops, gradient, x, mask, out):
    (dx,) = softmax_backward(ops, gradient, x, out)
    return [ops.where(mask, dx * HEAD**-0.5, 0.0)]


def normalized(ops, x, dims):
    """Gives the result, the mean and the inverse deviation."""
    count = math.prod(x.size(dim) for dim in dims)
    mean = ops.sum(x * 1.0, dims, keepdim=True) / count
    centred = x - mean
    scale = ops.rsqrt(ops.sum(centred * centred, dims, keepdim=True) / count + EPSILON)
    return centred * scale, mean, scale


def norm_backward(ops, gradient, unit, scale, dims):
    """`gradient` is that of `unit`, the normalized values."""
    count = math.prod(unit.size(dim) for dim in dims)
    first, second = (ops.sum(x, dims, keepdim=True) / count for x in (gradient, gradient * unit))
    return (gradient - first - unit * second) * scale


def layer_norm(ops, x, gain, shift):
    unit, mean, scale = normalized(ops, x, [1])
    return [unit * gain + shift, mean, scale]


def layer_norm_backward(ops, gradient, x, gain, shift, out, mean, scale):
    unit = (x - mean) * scale
    dx = norm_backward(ops, gradient * gain, unit, scale, [1])
    return [dx, ops.sum(gradient * unit, [0]), ops.sum(gradient * 1.0, [0])]


def norm_chain(ops, x, residual, bias, gain, shift):
    return layer_norm(ops, gelu(ops, x, bias)[0] + residual, gain, shift)[:1]


def torch_norm_chain(x, residual, bias, gain, shift):
    return F.layer_norm(F.gelu(x + bias, approximate="tanh") + residual, gain.shape, gain, shift)


def rms_norm(ops, x, gain):
    scale = ops.rsqrt(ops.sum(x * x, [1], keepdim=True) / x.size(1) + EPSILON)
    return [x * scale * gain, scale]


def rms_norm_backward(ops, gradient, x, gain, out, scale):
    unit, gained = x * scale, gradient * gain
    dx = (gained - unit * (ops.sum(gained * unit, [1], keepdim=True) / x.size(1))) * scale
    return [dx, ops.sum(gradient * unit, [0])]


def dropout_norm(p, ops, x, residual, gain, shift):
    kept = ops.lt(ops.rand_like(x * 1.0), 1 - p)
    h = ops.cast(ops.where(kept, x * (1 / (1 - p)), 0.0) + residual, x.dtype())
    return [*layer_norm(ops, h, gain, shift), h, kept]


def dropout_norm_backward(p, ops, gradient, x, residual, gain, shift, out, mean, scale, h, kept):
    dh, *others = layer_norm_backward(ops, gradient, h, gain, shift, out, mean, scale)
    return [ops.where(kept, dh * (1 / (1 - p)), 0.0), dh, *others]


def torch_dropout_norm(p, x, residual, gain, shift):
    return F.layer_norm(F.dropout(x, p) + residual, gain.shape, gain, shift)


def in_groups(ops, x):
    return ops.reshape(x, [x.size(0), GROUPS, CHANNELS // GROUPS, x.size(2)])


def by_channel(ops, x):
    return ops.reshape(x, [GROUPS, CHANNELS // GROUPS, 1])


def group_norm(ops, x, gain, shift):
    unit, mean, scale = normalized(ops, in_groups(ops, x), [2, 3])
    return [ops.reshape(unit * by_channel(ops, gain) + by_channel(ops, shift), x.shape()), mean, scale]


def group_norm_backward(ops, gradient, x, gain, shift, out, mean, scale):
    gradient, unit = in_groups(ops, gradient), (in_groups(ops, x) - mean) * scale
    dx = norm_backward(ops, gradient * by_channel(ops, gain), unit, scale, [2, 3])
    totals = (ops.sum(terms, [0, 3]) for terms in (gradient * unit, gradient * 1.0))
    return [ops.reshape(dx, x.shape()), *(ops.reshape(total, [CHANNELS]) for total in totals)]


def embedding(ops, table, tokens):
    return [ops.embedding_fwd(tokens, table)]


def embedding_backward(ops, gradient, table, tokens, out):
    return [ops.index_put_accumulate(ops.full(table.shape(), 0, table.dtype()), tokens, gradient)]


def rotary(ops, x, angles):
    rows, heads = x.size(0), x.size(1)
    first, second = (ops.slice(x, [0, 0, at], [rows, heads, at + HEAD // 2]) for at in (0, HEAD // 2))
    cos, sin = ops.cos(angles), ops.sin(angles)
    return [ops.cat([first * cos - second * sin, second * cos + first * sin], 2)]


def torch_rotary(x, angles):
    (first, second), cos, sin = x.chunk(2, 2), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], 2)


def transposed_add(ops, x, y):
    return [x + ops.permute(y, [1, 0])]


def relative_error(result: Tensor, expected: Tensor) -> float:
    return ((result.double() - expected).norm() / expected.norm()).item()


@dataclass(frozen=True)
class Workload:
    eager: Callable[..., Tensor]
    operands: Sequence[Sequence[int] | Callable[[], Tensor]]  # the shape of a random float tensor, or what makes one
    forward: Callable
    backward: Callable | None = None
    checked_as: "Workload | None" = None  # for a random one, a twin with the same kernels and a known result

    def inputs(self, dtype: torch.dtype = torch.float32, device: str = "cpu") -> list[Tensor]:
        torch.manual_seed(0)
        with torch.device(device):
            return [x() if callable(x) else torch.randn(x, dtype=dtype) for x in self.operands]

    def forward_fusion(self, module, inputs: Sequence[Tensor], saves: bool = False):
        """`module` is meshfuser, or nvFuser's."""
        with module.FusionDefinition() as fd:
            tensors = [fd.from_pytorch(x) for x in inputs]
            out, *saved = self.forward(fd.ops, *tensors)
            for result in [fd.ops.cast(out, tensors[0].dtype()), *(saved if saves else ())]:
                fd.add_output(result)
        return fd

    def backward_fusion(self, module, inputs: Sequence[Tensor]):
        with module.FusionDefinition() as fd:
            tensors = [fd.from_pytorch(x) for x in inputs]
            for gradient in self.backward(fd.ops, *tensors):
                fd.add_output(fd.ops.cast(gradient, tensors[0].dtype()))
        return fd

    def defined(self, module, inputs: Sequence[Tensor], gradient: Tensor | None = None) -> Callable[[], list[Tensor]]:
        """Gives a call of the definitions. With the result's `gradient`, it also returns those of the inputs."""
        forward = self.forward_fusion(module, inputs, saves=gradient is not None)
        if gradient is None:
            return partial(forward.execute, inputs)
        backward = self.backward_fusion(module, [gradient, *inputs, *forward.execute(inputs)])

        def call() -> list[Tensor]:
            results = forward.execute(inputs)
            return [results[0], *backward.execute([gradient, *inputs, *results])]

        return call

    def check(self, results: Sequence[Tensor], inputs: Sequence[Tensor], gradient: Tensor | None = None) -> None:
        exact = [x.double() if x.is_floating_point() else x for x in inputs]
        for result, expected in zip(results, with_autograd(self.eager, exact, gradient)(), strict=True):
            error = relative_error(result, expected)
            assert error < (1e-4 if result.dtype is torch.float32 else 2e-2), f"relative error {error:.2g}"


def with_autograd(function: Callable, inputs: Sequence[Tensor], gradient: Tensor | None) -> Callable[[], list[Tensor]]:
    """Gives a call of a PyTorch function that returns what `Workload.defined` does."""
    inputs = [x.detach().requires_grad_(gradient is not None and x.is_floating_point()) for x in inputs]
    leaves = [x for x in inputs if x.requires_grad]

    def call() -> list[Tensor]:
        out = function(*inputs)
        return [out, *(torch.autograd.grad(out, leaves, gradient) if leaves else ())]

    return call


def workloads(rows: int, columns: int) -> dict[str, Workload]:
    """Each reads tensors of `rows` times `columns` elements. Both are multiples of 128."""
    matrix, row = (rows, columns), (columns,)

    def dropping(p: float, checked_as: Workload | None = None) -> Workload:
        eager, *definitions = (partial(f, p) for f in (torch_dropout_norm, dropout_norm, dropout_norm_backward))
        return Workload(eager, [matrix, matrix, row, row], *definitions, checked_as)

    def row_sums(shape: Sequence[int]) -> Workload:
        return Workload(lambda x: x.sum(1), [shape], lambda ops, x: [ops.sum(x, [1])])

    return {
        "row sums": row_sums(matrix),
        "sums of 4 long rows": row_sums((4, rows * columns // 4)),
        "column sums": Workload(lambda x: x.sum(0), [matrix], lambda ops, x: [ops.sum(x, [0])]),
        "transposed add": Workload(lambda x, y: x + y.T, [matrix, matrix[::-1]], transposed_add),
        "rotary": Workload(torch_rotary, [(rows, columns // HEAD, HEAD), (rows, 1, HEAD // 2)], rotary),
        "bias-GELU-residual-layernorm": Workload(torch_norm_chain, [matrix, matrix, row, row, row], norm_chain),
        "bias-GELU": Workload(lambda x, b: F.gelu(x + b, approximate="tanh"), [matrix, row], gelu, gelu_backward),
        "SwiGLU": Workload(lambda gate, up: F.silu(gate) * up, [matrix, matrix], swiglu, swiglu_backward),
        "softmax": Workload(lambda x: x.softmax(1), [matrix], softmax, softmax_backward),
        "masked softmax": Workload(
            lambda x, mask: torch.where(mask, x * HEAD**-0.5, -math.inf).softmax(1),
            [matrix, lambda: torch.rand(matrix) < 0.8],
            masked_softmax,
            masked_softmax_backward,
        ),
        "layer norm": Workload(
            lambda x, gain, shift: F.layer_norm(x, row, gain, shift),
            [matrix, row, row],
            layer_norm,
            layer_norm_backward,
        ),
        "RMS norm": Workload(
            lambda x, gain: F.rms_norm(x, row, gain, EPSILON), [matrix, row], rms_norm, rms_norm_backward
        ),
        "dropout-residual-layernorm": dropping(0.1, checked_as=dropping(1e-30)),
        "group norm": Workload(
            lambda x, gain, shift: F.group_norm(x, GROUPS, gain, shift),
            [(rows // CHANNELS, CHANNELS, columns), (CHANNELS,), (CHANNELS,)],
            group_norm,
            group_norm_backward,
        ),
        "embedding": Workload(
            lambda table, tokens: F.embedding(tokens, table),
            [matrix, lambda: torch.randint(rows, (rows,))],
            embedding,
            embedding_backward,
        ),
    }
