"""A fused step as generated code."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from meshfuser._base.symbols import maximum, may_reach
from meshfuser._codegen.expressions import Word
from meshfuser._codegen.printer import Printer
from meshfuser._codegen.tiling import Buffers, Target, Tiling, arranged
from meshfuser._core import DataType, Val, kernel_header
from meshfuser._ir.factors import Factor
from meshfuser._ir.graph import Graph
from meshfuser._loops.chunks import chunked
from meshfuser._loops.columns import Workspace, banded, has_columns
from meshfuser._loops.matmuls import MatmulProblem, matmul_of, row_classes
from meshfuser._loops.nest import Form, Nest, coalesced, fastest, points
from meshfuser._loops.pieces import pieces
from meshfuser._lowering.steps import Step


@dataclass(frozen=True)
class Function:
    name: str  # a digest of the definition
    definition: str
    word_count: int


@dataclass(frozen=True)
class Launch(Function):
    """One generated function, and the arguments of one call to it."""

    words: Sequence[Word]
    tiling: Tiling
    tasks: int
    points: int
    applies: int = 1  # a symbol that is 0 for the sizes at which it is left out


@dataclass(frozen=True)
class Generated:
    """A kernel is one launch, unless it is cut into pieces, or its reductions are spread out through `workspaces`."""

    kind: str
    launches: Sequence[Launch]
    workspaces: Sequence[Val] = ()
    in_place: bool = False  # its result is its first operand


Kernels = Mapping[Step, Generated]


@cache
def prelude(headers: tuple[str, ...]) -> str:
    return "\n".join(map(kernel_header, headers))


def translation_unit(target: Target, functions: Iterable[Function]) -> str:
    """Gives self-contained source, with the target's headers and each function once."""
    definitions = {function.name: function.definition for function in functions}
    return "\n".join([prelude(tuple(target.headers)), *definitions.values()])


def function(declarations: Sequence[str], body: str, words: int) -> tuple[str, str, int]:
    """Gives the fields of a Function."""
    name = "kernel_" + hashlib.sha256(f"{declarations}{body}".encode()).hexdigest()[:24]
    lines = [f"namespace mf::in_{name} {{", *declarations, f"MF_KERNEL({name}, {words}) {{", body, "}", "}\n"]
    return name, "\n".join(lines), words


def _launch(nest: Nest, target: Target, buffers: Buffers, matmul_rows: int = 0) -> Launch:
    nest, vector = arranged(nest)
    tiling = replace(target.tile(nest, vector, buffers), matmul_rows=matmul_rows)
    printer = Printer(nest, tiling, partial(target.is_aligned, buffers=buffers))
    body = target.with_pointers(printer.body(), printer.pointers)
    declarations = [f"using Index = {tiling.index_type};", f"constexpr int W = {tiling.width};"]
    declarations += target.declarations(nest, tiling)
    tasks, work = tiling.iterations(tiling.task_axes(nest)), points(nest.axes)
    if matmul := matmul_of(nest):
        rows, columns = tiling.matmul_task
        tasks = -(-matmul.detail.rows // rows) * -(-vector.extent // columns)
        work *= -(-matmul.detail.depth // 4)
    return Launch(*function(declarations, body, len(printer.words)), printer.words, tiling, tasks, work)


def _kind(nest: Nest) -> str:
    """Names the kind of a kernel, in the words of nvFuser's SchedulerType."""
    if has_columns(nest):
        return "inner_outer_persistent"
    passes = nest.passes()
    if not any(node.form is Form.REDUCE for node in passes):
        return "pointwise"
    if all(passes[store.node] == 0 or set(store.index.axes) <= set(nest.parallel) for store in nest.stores):
        return "reduction"
    return "inner_persistent" if fastest(nest) in nest.reduced else "outer_persistent"


def _spread(nest: Nest, target: Target, buffers: Buffers, workspace: Workspace) -> list[Nest]:
    """Cuts a nest's reductions into as many tasks as the target wants."""
    if not any(node.form in (Form.REDUCE, Form.COLUMN) for node in nest.nodes):
        return [nest]
    ordered, vector = arranged(nest)
    tiling = target.tile(ordered, vector, buffers)
    if has_columns(nest):
        return banded(ordered, target.bands(ordered, tiling), workspace)
    chunks = maximum(target.chunks(ordered, tiling), 1)
    if not may_reach(chunks, 2):
        return [nest]
    parts = chunked(ordered if nest.parallel else nest, chunks, workspace, target.turns(ordered, tiling))
    return [part if part.reduced else coalesced(part) for part in parts]


def _matmul_launches(nest: Nest, problem: MatmulProblem, target: Target, buffers: Buffers) -> list[Launch]:
    """Gives a launch for each method that some number of rows would get."""
    launches: dict[str, Launch] = {}
    for rows in row_classes(problem):
        if target.multiplies(rows.problem):
            launch = _launch(nest, target, buffers, rows.problem.rows)
            earlier = launches[launch.name].applies if launch.name in launches else 0
            launches[launch.name] = replace(launch, applies=earlier + rows.applies)
    return list(launches.values())


def generate(nest: Nest, target: Target, buffers: Buffers) -> Generated:
    if matmul := matmul_of(nest):
        return Generated("matmul", _matmul_launches(nest, matmul.detail, target, buffers))
    scratch, workspaces = Graph(prefix="workspace"), []

    def workspace(dtype: DataType, size: int) -> Val:
        workspaces.append(scratch.tensor(dtype, [Factor(size)]))
        return workspaces[-1]

    wholes = [nest] if has_columns(nest) else pieces(nest)
    parts = [part for whole in wholes for part in _spread(whole, target, buffers, workspace)]
    return Generated(_kind(nest), [_launch(part, target, buffers) for part in parts], workspaces)
