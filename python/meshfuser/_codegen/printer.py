"""Prints a loop nest as C++. Both targets get the same text; their headers give it its meaning.

Every number is an argument, so other sizes and constants reuse the binary, and no text of the user's
reaches the source.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from meshfuser._codegen.tiling import C_TYPE, Sweep, Tiling, sweeps
from meshfuser._core import DataType, PatchKind, Val
from meshfuser._dtypes import widened
from meshfuser._loops.nest import Axis, Form, Index, Nest, Node, Store, points
from meshfuser._loops.products import Multiplication, product_of

# An argument: a number, or what to take from a value at run time.
Word = int | tuple[Val, PatchKind]
_PATCH = {DataType.Float: PatchKind.float32, DataType.Double: PatchKind.float64}


class Printer:
    def __init__(self, nest: Nest, tiling: Tiling, is_aligned: Callable[[Val, Index], bool]) -> None:
        self.words: list[Word] = []
        self._nest, self._tiling, self._is_aligned = nest, tiling, is_aligned
        self._dependence, self._passes = nest.dependence(), nest.passes()
        self._names: dict[Node | Axis, str] = {axis: f"i{n}" for n, axis in enumerate(nest.axes)}
        self._names.update((node, f"v{n}") for n, node in enumerate(nest.nodes))
        self._declared: dict[object, str] = {}
        self._preamble: list[str] = []
        self._lines: list[str] = []
        self._depth = 1

    def body(self) -> str:
        """The statements of the kernel. Fills `words`."""
        nest = self._nest
        self._define([node for node in nest.nodes if not self._dependence[node]])
        product = product_of(nest)
        self._line(self._multiplier(product.detail) if product else "MF_TEAM;")
        tasks = self._number("tasks", self._tiling.iterations(nest.parallel))
        with self._loop("tasks", f"Index(0), {tasks}", nest.parallel):
            plan = sweeps(nest, self._tiling.slots > 0, self._tiling.keeps_loads)
            kept = list(dict.fromkeys(node for sweep in plan for node in sweep.reuses))
            for node in kept:
                self._line(f"Vec<Register<{C_TYPE[node.dtype]}>, W> kept_{self._names[node]}[{self._tiling.slots}];")
            for number, sweep in enumerate(plan):
                self._row_work(number)
                self._sweep(number, sweep, kept)
            self._row_work(len(plan))
        return "\n".join([f"  {line}" for line in self._preamble] + self._lines)

    # Structure

    def _multiplier(self, product: Multiplication) -> str:
        matrices = [
            f"{{{self._pointer(x.val)} + {self._word(x.offset)}, {', '.join(map(self._word, x.strides))}}}"
            for x in (product.left, product.right)
        ]
        sizes = map(self._word, (product.rows, product.depth))
        return f"Multiplier team{{{', '.join(['first_task', 'last_task', *matrices, *sizes])}}};"

    def _is_per_point(self, axes: Sequence[Axis] | frozenset[Axis]) -> bool:
        return any(axis in axes for axis in self._nest.reduced)

    def _row_work(self, number: int) -> None:
        """What is the same for a whole row, and is known after `number` sweeps."""
        nodes = [node for node in self._nest.nodes if self._passes[node] == number and self._dependence[node]]
        self._define([node for node in nodes if not self._is_per_point(self._dependence[node])])
        for store in self._nest.stores:
            if self._passes[store.node] == number and not self._is_per_point(store.index.axes):
                self._line(f"if (team.leads()) {self._store(store)}")

    def _sweep(self, number: int, sweep: Sweep, kept: Sequence[Node]) -> None:
        nest, names = self._nest, self._names
        reductions = [n for n in nest.nodes if n.form is Form.REDUCE and self._passes[n] == number + 1]
        for node in reductions:
            lanes = f"Vec<Register<{C_TYPE[node.dtype]}>, W>"
            self._line(f"Accumulator<{node.detail.title()}, {lanes}> sum_{names[node]};")
        count = self._tiling.iterations(nest.reduced)
        bounds = f"Index(0), {self._number('steps', count)}"
        if nest.chunk:
            steps, share = self._number("steps", count), self._number("share", -(-count // nest.chunk.extent))
            first = f"{names[nest.chunk]} * {share}"
            bounds = f"{first}, {first} + {share} < {steps} ? {first} + {share} : {steps}"
        with self._loop("steps", bounds, nest.reduced):
            for node in sweep.reuses:
                self._line(f"const auto {names[node]} = kept_{names[node]}[slot];")
            self._define(sweep.computes)
            for node in sweep.computes:
                if node in kept:
                    self._line(f"kept_{names[node]}[slot] = {names[node]};")
            for node in reductions:
                value = names[node.operands[0]]
                if self._tiling.vector in nest.reduced:
                    value = f"padded<{node.detail.title()}>({value}, live)"
                self._line(f"sum_{names[node]}.add({value});")
            for store in nest.stores:
                if self._passes[store.node] == number and self._is_per_point(store.index.axes):
                    self._line(self._store(store))
                elif number == 0 and self._is_per_point(store.index.axes):
                    self._line(f"will_write({self._pointer(store.val)} + ({self._start(store.index)}));")

    @contextmanager
    def _loop(self, method: str, bounds: str, axes: Sequence[Axis]) -> Iterator[None]:
        *outer, inner = axes
        is_vector = inner is self._tiling.vector
        options = ["W" if is_vector else "1", str(not outer).lower()]
        options += [str(self._tiling.slots)] if method == "steps" else []
        parameters = (
            f"Index slot, Index outer, Index {self._names[inner]}, {'MF_LIVE live' if is_vector else 'AllLanes'}"
        )
        call = f"team.template {method}<{', '.join(options)}>({bounds}, {self._extent(inner)}"
        self._line(f"{call}, [&]({parameters}) MF_LAMBDA {{")
        self._depth += 1
        for axis in reversed(outer[1:]):
            self._line(f"const Index {self._names[axis]} = outer % {self._extent(axis)};")
            self._line(f"outer /= {self._extent(axis)};")
        if outer:
            self._line(f"const Index {self._names[outer[0]]} = outer;")
        yield
        self._depth -= 1
        self._line("});")

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    # Expressions

    def _define(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._line(f"const auto {self._names[node]} = {self._value(node)};")
            if node.form is Form.LOAD and self._is_streamed(node.index):
                self._line(f"will_read_on({self._pointer(node.detail)} + ({self._start(node.index)}));")

    def _is_streamed(self, index: Index) -> bool:
        """Whether the innermost loop walks along it, and no outer one comes back."""
        nest, vector = self._nest, self._tiling.vector
        is_innermost = vector is (nest.reduced or nest.parallel)[-1]
        return is_innermost and index.step(vector) == 1 and points(index.axes) == points(nest.axes)

    def _value(self, node: Node) -> str:
        c_type, operands = C_TYPE[node.dtype], [self._names[operand] for operand in node.operands]
        match node.form:
            case Form.CONSTANT:
                return f"scalar<{c_type}, W>({self._word(node.detail)})"
            case Form.ARGUMENT:
                how = _PATCH.get(widened(node.dtype), PatchKind.integer)
                return f"scalar<{c_type}, W>({self._word((node.detail, how))})"
            case Form.POSITION:
                start = f"splat<Vec<{c_type}, W>>({self._start(node.index)})"
                return " + ".join([start, *self._lane_offsets(node.index, c_type)])
            case Form.LOAD:
                return f"load<{c_type}, W>({', '.join([self._access(node.detail, node.index), *operands])})"
            case Form.APPLY:
                return f"to<{c_type}>({node.detail.format(*operands)})"
            case Form.PRODUCT:
                return "team.template product<W>()"
            case Form.REDUCE:
                across_lanes = str(self._tiling.vector in self._nest.reduced).lower()
                return f"team.template total<{across_lanes}>(sum_{self._names[node]})"

    def _store(self, store: Store) -> str:
        access = self._access(store.val, store.index)
        node = store.node
        if node.detail == "{0}" and node.operands[0].dtype is widened(node.dtype):
            node = node.operands[0]  # the store rounds it
        return f"store<{C_TYPE[store.val.dtype]}, W>({access}, {self._names[node]});"

    def _access(self, val: Val, index: Index) -> str:
        """The address, pattern and live lanes of a load or a store."""
        step = index.step(self._tiling.vector)
        if any(self._varies(node) for node in index.nodes):
            pattern = " + ".join(self._lane_offsets(index, "Index")) + ", live"
        elif step == 1 and self._is_aligned(val, index):
            pattern = "Contiguous{}, live"
        elif step:
            pattern = f"{self._step(index, self._tiling.vector)}, live"
        else:
            pattern = "Uniform{}, AllLanes{}"
        return f"{self._pointer(val)} + ({self._start(index)}), {pattern}"

    def _varies(self, node: Node) -> bool:
        return self._tiling.vector in self._dependence[node]

    def _start(self, index: Index) -> str:
        """The part of `index` that is the same in every lane, taken at the first."""
        terms = [self._number((index, None), index.offset)] if index.offset else []
        for atom, step in sorted(index.terms, key=lambda term: self._names[term[0]]):
            if isinstance(atom, Axis) or not self._varies(atom):
                name = self._names[atom] if isinstance(atom, Axis) else f"Index({self._names[atom]}[0])"
                terms.append(name if step == 1 else f"{name} * {self._step(index, atom)}")
        return " + ".join(terms) or "0"

    def _lane_offsets(self, index: Index, c_type: str) -> list[str]:
        vectors = {atom: f"convert<{c_type}>({self._names[atom]})" for atom in index.nodes if self._varies(atom)}
        terms = [f"{text} * {c_type}({self._step(index, atom)})" for atom, text in vectors.items()]
        if index.step(self._tiling.vector):
            terms.append(f"lane_numbers<Vec<{c_type}, W>>() * {c_type}({self._step(index, self._tiling.vector)})")
        return terms

    # Arguments

    def _word(self, word: Word) -> str:
        self.words.append(word)
        return f"args[{len(self.words) - 1}]"

    def _number(self, key: object, value: int) -> str:
        if key not in self._declared:
            self._declared[key] = f"n{len(self._declared)}"
            self._preamble.append(f"const Index {self._declared[key]} = {self._word(value)};")
        return self._declared[key]

    def _extent(self, axis: Axis) -> str:
        return self._number(axis, axis.extent)

    def _step(self, index: Index, atom: Axis | Node) -> str:
        step = dict(index.terms)[atom]
        return "Index(1)" if step == 1 else self._number((index, atom), step)

    def _pointer(self, val: Val) -> str:
        if val not in self._declared:
            name = self._declared[val] = f"p{len(self._declared)}"
            written = any(store.val is val for store in self._nest.stores)
            element = f"{'' if written else 'const '}Memory<{C_TYPE[val.dtype]}>"
            word = self._word((val, PatchKind.address))
            self._preamble.append(f"auto* __restrict__ {name} = pointer<{element}>({word});")
        return self._declared[val]
