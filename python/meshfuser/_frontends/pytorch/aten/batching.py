"""The batch axes of the ATen ops that run as library calls. A call on shards of those axes gives shards of the results.

Each op has an equation, as in einsum, with one term for each tensor parameter of its schema and one for each result.

    ...    batch axes, which broadcast and are aligned from the right
    n      one batch axis. If no result has it, the results are sums over it
    _      one axis that the op needs whole
    *      any number of axes that the op needs whole

For example, "... _ _ -> ... _" says that each matrix of a stack gives one vector. A call whose tensors do not fit its
equation runs on gathered operands.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from meshfuser._base import _torch
from meshfuser._base.symbols import current
from meshfuser._frontends.pytorch.symints import ours
from meshfuser._ops.foreign import Labels

Arguments = Mapping[str, Any]  # by the names in the op's schema
Equation = str | Callable[[Arguments], str | None]
_WHOLE, _ALL_WHOLE, _BATCH = "_", "*", "..."
_NO_REDUCTION = 0  # ATen's code for the `reduction="none"` of a loss


@dataclass(frozen=True)
class Batching:
    """Describes the axes along which one call may be sharded."""

    labels: Sequence[Labels]  # of each operand, then of each result
    summed: tuple[Hashable, ...] = ()
    sizes: str | None = None  # an argument that repeats the first result's batch extents, at the same positions


# Equations that depend on the arguments


def _term(ndim: int, whole: Iterable[int] = (), without: Iterable[int] = ()) -> str:
    """Names each axis by its position, except for those that are needed `whole` or are left out."""
    whole, without = ({dim % max(ndim, 1) for dim in dims} for dims in (whole, without))
    return " ".join(_WHOLE if dim in whole else f"a{dim}" for dim in range(ndim) if dim not in without)


def _along(equation: str, argument: str = "dim") -> Equation:
    """In `equation`, {x} has the rank of `self` and needs the axes in `argument` whole, and {reduced} may lack them."""

    def filled(a: Arguments) -> str | None:
        ndim, dims = a["self"].ndim, a.get(argument)
        dims = [dims] if isinstance(dims, int) else dims
        if not dims:  # this means all axes
            return None
        return equation.format(x=_term(ndim, dims), reduced=_term(ndim, dims, () if a.get("keepdim") else dims))

    return filled


def _across(equation: str, argument: str) -> Equation:
    """In `equation`, {x} has the rank of the tensor in `argument`, and `dim` is its only batch axis."""

    def filled(a: Arguments) -> str:
        ndim = a[argument].ndim
        return equation.format(x=_term(ndim, [dim for dim in range(ndim) if dim != a["dim"] % ndim]))

    return filled


def _diagonal(equation: str, rank: Callable[[Arguments], int]) -> Equation:
    """In `equation`, {x} is a tensor of that `rank`, and {diagonal} is its diagonal."""

    def filled(a: Arguments) -> str:
        dims = a["dim1"], a["dim2"]
        return equation.format(x=_term(rank(a), dims), diagonal=f"{_term(rank(a), without=dims)} _")

    return filled


def _sided(equation: str) -> Equation:
    """In `equation`, {b} is a right-hand side. A matrix on its `left` treats its columns alike, and else its rows."""
    return lambda a: equation.format(b="... _ k" if a["left"] else "... k _")


def _unreduced(equation: str) -> Equation:
    return lambda a: equation if a["reduction"] == _NO_REDUCTION else None


def solves_for_vectors(matrices: Tensor, sides: Tensor) -> bool:
    """Tells how `linalg.solve` reads its right-hand side, which it decides by the shapes."""
    return sides.ndim == 1 or sides.shape == matrices.shape[:-1]


def _solve(a: Arguments) -> str:
    b = "... _" if solves_for_vectors(a["A"], a["B"]) else "... _ k" if a["left"] else "... k _"
    return f"... _ _, {b} -> {b}, ... _ _, ... _, ..."


def _unfold_backward(a: Arguments) -> str:
    x = _term(len(a["input_sizes"]), [a["dim"]])
    return f"{x} _ -> {x}"


def _searchsorted(a: Arguments) -> str:
    if a["sorted_sequence"].ndim == 1:
        return "_, ..., _ -> ..."
    rows = _term(a["sorted_sequence"].ndim - 1)
    return f"{rows} _, {rows} k, {rows} _ -> {rows} k"


def _convolution(a: Arguments) -> str:
    if a["groups"] > 1:
        return "n *, *, * -> n *"
    return f"n *, {'_ o *' if a['transposed'] else 'o *'}, o -> n o *"


def _convolution_backward(a: Arguments) -> str | None:
    """Gives an equation only for a call that asks for one gradient, since each is a sum over other axes."""
    x, y, weight = "n c *", "n o *", "c o *" if a["transposed"] else "o c *"
    if a["groups"] > 1:
        x, y, weight = "n *", "n *", "*"
    if list(a["output_mask"]) == [True, False, False]:
        return f"{y}, {x}, {weight} -> {x}, *, *"
    if list(a["output_mask"]) == [False, True, False]:
        return f"{y}, {x}, {weight} -> *, {weight}, *"
    return None


def _trilinear(a: Arguments) -> str:
    ndim = a["i1"].ndim + len(a["expand1"])
    operands = ", ".join(_term(ndim, without=a[name]) for name in ("expand1", "expand2", "expand3"))
    return f"{operands} -> {_term(ndim, without=a['sumdim'])}"


# The table

_TABLE: dict[str, tuple[Equation, str | None]] = {}


def _declare(names: str, equation: Equation, sizes: str | None = None) -> None:
    """Enters ops into the table. A name with no overload stands for each that has as many tensors as the equation."""
    _TABLE.update(dict.fromkeys(names.split(), (equation, sizes)))


# Pooling, padding and interpolation treat samples and channels alike, so an unbatched input fits too.
for _n, _resamplings in [
    (1, "upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d"),
    (2, "upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d"),
    (2, "_upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa"),
    (3, "upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d"),
]:
    _x = _BATCH + " _" * _n
    for _name in _resamplings.split():
        _declare(_name, f"{_x} -> {_x}")
        _declare(f"{_name}_backward", f"{_x} -> {_x}", sizes="input_size")
for _n in (1, 2, 3):
    _x = _BATCH + " _" * _n
    for _name in ("avg_pool", "_adaptive_avg_pool", "reflection_pad", "replication_pad"):
        _declare(f"{_name}{_n}d", f"{_x} -> {_x}")
        _declare(f"{_name}{_n}d_backward", f"{_x}, {_x} -> {_x}")
    for _name in (f"max_pool{_n}d_with_indices", f"adaptive_max_pool{_n}d"):
        _declare(_name, f"{_x} -> {_x}, {_x}")
        _declare(f"{_name}_backward", f"{_x}, {_x}, {_x} -> {_x}")
    _declare(f"fractional_max_pool{_n}d", f"{_x}, ... _ -> {_x}, {_x}")
    _declare(f"fractional_max_pool{_n}d_backward", f"{_x}, {_x}, {_x} -> {_x}")
    _declare(f"max_unpool{_n}d", f"{_x}, {_x} -> {_x}")

# Images
_declare("convolution", _convolution)
_declare("convolution_backward", _convolution_backward)
_declare("conv_tbc", "_ n _, _ _ o, o -> _ n o")
_declare("pixel_shuffle pixel_unshuffle", "... _ _ _ -> ... _ _ _")
_declare("channel_shuffle", "n _ ... -> n _ ...")
_declare("im2col", "... _ _ _ -> ... _ _")
_declare("col2im", "... _ _ -> ... _ _ _")
_declare("affine_grid_generator", "n _ _ -> n *", sizes="size")
_declare("grid_sampler_2d _grid_sampler_2d_cpu_fallback", "n c _ _, n h w _ -> n c h w")
_declare("grid_sampler_3d", "n c _ _ _, n d h w _ -> n c d h w")
_declare(
    "grid_sampler_2d_backward grid_sampler_3d_backward _grid_sampler_2d_cpu_fallback_backward",
    "n *, n *, n * -> n *, n *",
)

# Linear algebra
_declare("cholesky cholesky_inverse linalg_matrix_exp", "... _ _ -> ... _ _")
_declare("linalg_cholesky_ex linalg_inv_ex", "... _ _ -> ... _ _, ...")
_declare("_linalg_det", "... _ _ -> ..., ... _ _, ... _")
_declare("_linalg_slogdet", "... _ _ -> ..., ..., ... _ _, ... _")
_declare("linalg_eigvals _linalg_eigvals", "... _ _ -> ... _")
_declare("linalg_eig _linalg_eigh", "... _ _ -> ... _, ... _ _")
_declare("_linalg_svd", "... _ _ -> ... _ _, ... _, ... _ _")
_declare("linalg_qr", "... _ _ -> ... _ _, ... _ _")
_declare("geqrf", "... _ _ -> ... _ _, ... _")
_declare("linalg_lu", "... _ _ -> ... _ _, ... _ _, ... _ _")
_declare("linalg_lu_factor_ex linalg_ldl_factor_ex", "... _ _ -> ... _ _, ... _, ...")
_declare("lu_unpack", "... _ _, ... _ -> ... _ _, ... _ _, ... _ _")
_declare("linalg_householder_product", "... _ _, ... _ -> ... _ _")
_declare("linalg_pinv", "... _ _, ..., ... -> ... _ _")
_declare("_linalg_solve_ex", _solve)
_declare("linalg_solve_triangular", _sided("... _ _, {b} -> {b}"))
_declare("linalg_lu_solve ormqr", _sided("... _ _, ... _, {b} -> {b}"))
_declare("linalg_ldl_solve", "... _ _, ... _, ... _ k -> ... _ k")
_declare("cholesky_solve", "... _ k, ... _ _ -> ... _ k")
_declare("triangular_solve", "... _ k, ... _ _ -> ... _ k, ... _ _")
_declare("linalg_cross", _along("{x}, {x} -> {x}"))
_declare("_cdist_forward _euclidean_dist", "... p _, ... r _ -> ... p r")
_declare("_cdist_backward", "... p r, ... p _, ... r _, ... p r -> ... p _")
_declare("_trilinear", _trilinear)

# Ops along the axes that an argument names
_declare("_fft_c2c _fft_c2r _fft_r2c logcumsumexp _logcumsumexp", _along("{x} -> {x}"))
_declare("sort topk cummax cummin", _along("{x} -> {x}, {x}"))
_declare("kthvalue median nanmedian mode", _along("{x} -> {reduced}, {reduced}"))
_declare("norm linalg__powsum", _along("{x} -> {reduced}"))
_declare("scatter scatter_add scatter_reduce", _along("{x}, {x}, {x} -> {x}"))
_declare("scatter.value scatter.value_reduce", _along("{x}, {x} -> {x}"))
_declare("index_fill.int_Scalar", _along("{x}, * -> {x}"))
_declare("index_fill.int_Tensor", _along("{x}, *, * -> {x}"))
_declare("index_reduce", _along("{x}, *, {x} -> {x}"))
_declare("rot90", _along("{x} -> {x}", "dims"))
_declare("unfold", _along("{x} -> {x} _", "dimension"))
_declare("unfold_backward", _unfold_backward, sizes="input_sizes")
_declare("diagonal", _diagonal("{x} -> {diagonal}", lambda a: a["self"].ndim))
_declare("diagonal_scatter", _diagonal("{x}, {diagonal} -> {x}", lambda a: a["self"].ndim))
_declare("diag_embed", _diagonal("{diagonal} -> {x}", lambda a: a["self"].ndim + 1))
_declare("diagonal_backward", _diagonal("{diagonal} -> {x}", lambda a: len(a["input_sizes"])), sizes="input_sizes")
_declare("renorm", _across("{x} -> {x}", "self"))
_declare("_weight_norm_interface", _across("{x}, {x} -> {x}, {x}", "v"))
_declare("_weight_norm_interface_backward", _across("{x}, {x}, {x}, {x} -> {x}, {x}", "saved_v"))

# Lookups
_declare("searchsorted.Tensor", _searchsorted)
_declare("bucketize.Tensor isin.Tensor_Tensor", "..., * -> ...")
_declare("isin.Tensor_Scalar", "... -> ...")
_declare("take", "*, ... -> ...")

# Losses
_declare("soft_margin_loss", _unreduced("..., ... -> ..."))
_declare("soft_margin_loss_backward", _unreduced("..., ..., ... -> ..."))
_declare("multi_margin_loss", _unreduced("n _, n, _ -> n"))
_declare("multi_margin_loss_backward", _unreduced("n, n _, n, _ -> n _"))
_declare("multilabel_margin_loss_forward", _unreduced("n _, n _ -> n, n _"))
_declare("multilabel_margin_loss_backward", _unreduced("n, n _, n _, n _ -> n _"))

# Ops on single elements that lack torch's pointwise tag
_declare("complex polar floor_divide _prelu_kernel hardshrink_backward softshrink_backward", "..., ... -> ...")
_declare("_prelu_kernel_backward", "..., ..., ... -> ..., ...")
_declare("rrelu_with_noise_backward", "..., ..., ... -> ...")
_declare("view_as_real", "... -> ... _")
_declare("view_as_complex", "... _ -> ...")


# Reading an equation


def _spelled(term: Sequence[str], shape: Sequence[int]) -> Labels | None:
    """Gives each axis its label, or None if the rank does not fit. The labels under "..." are negative numbers."""
    has_run = _BATCH in term or _ALL_WHOLE in term
    count = len(shape) - len(term) + has_run
    if count < 0 or (count and not has_run):
        return None
    runs: dict[str, Iterable[Hashable]] = {_BATCH: range(-count, 0), _ALL_WHOLE: [None] * count, _WHOLE: [None]}
    return tuple(label for name in term for label in runs.get(name, [name]))


def _agreed(labels: Sequence[Labels], shapes: Sequence[Sequence[int]], operands: int) -> list[Labels]:
    """Keeps the labels that have one extent throughout. An axis that broadcasts is needed whole instead."""
    extents: dict[Hashable, list[int]] = {}
    for position, (names, shape) in enumerate(zip(labels, shapes, strict=True)):
        for label, extent in zip(names, shape, strict=True):
            found = extents.setdefault(label, [])
            # The results have the values that any symbols have now.
            if label is not None and extent not in (found if position < operands else map(current, found)):
                found.append(extent)
    for label, found in extents.items():
        if isinstance(label, int) and len(found) > 1 and 1 in found:
            found.remove(1)

    def kept(label: Hashable, extent: int) -> Hashable:
        return label if list(map(current, extents[label])) == [current(extent)] else None

    return [tuple(map(kept, names, shape)) for names, shape in zip(labels, shapes, strict=True)]


def batching(op: _torch.OpOverload, arguments: Arguments, order: Sequence[str], results: Any) -> Batching | None:
    """Looks a call up in the table. `order` names the arguments as they were passed, and `results` are on meta."""
    schema, name = _torch.schema(op), op.overloadpacket.__name__
    entry = _TABLE.get(op.__name__) or _TABLE.get(name)
    if entry is None or op.namespace != "aten" or schema.is_mutable:
        return None
    equation = entry[0] if isinstance(entry[0], str) else entry[0](arguments)
    if equation is None:
        return None
    inputs, outputs = ([term.split() for term in side.split(",")] for side in equation.split("->"))
    parameters = [x.name for x in schema.arguments if str(x.type) in ("Tensor", "Optional[Tensor]")]
    results = [results] if isinstance(results, Tensor) else results
    if len(inputs) != len(parameters) or len(outputs) != len(results):
        return None

    terms = dict(zip(parameters, inputs, strict=True))
    operands = [(terms[name], arguments[name].shape) for name in order if isinstance(arguments[name], Tensor)]
    # In place of a result that was not asked for, such as the vectors of an SVD, an op gives None or a tensor of [0].
    given = [(term, x.shape) for term, x in zip(outputs, results, strict=True) if x is not None]
    given = [([_WHOLE] if shape == (0,) else term, shape) for term, shape in given]
    labels = []
    for term, shape in operands + given:
        if (names := _spelled(term, shape)) is None:
            return None
        labels.append(names)

    labels = _agreed(labels, [ours(shape) for _, shape in operands + given], len(operands))
    in_operands = {label for names in labels[: len(operands)] for label in names}
    in_results = {label for names in labels[len(operands) :] for label in names}
    summed = {label for label in in_operands if isinstance(label, str) and not any(label in term for term in outputs)}
    kept = (in_operands & in_results) | summed
    labels = [tuple(label if label in kept else None for label in names) for names in labels]
    return Batching(labels, tuple(sorted(summed)), entry[1])
