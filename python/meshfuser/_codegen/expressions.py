"""Prints the values, loads and stores of a loop nest, and gathers the arguments that they need.

Every number is an argument, so other sizes and constants reuse the binary, and no text of the user's
reaches the source.
"""

from collections.abc import Callable

from meshfuser._base.dtypes import widened
from meshfuser._codegen.tiling import C_TYPE, Tiling, one_lane_nodes
from meshfuser._core import DataType, PatchKind, Val
from meshfuser._loops.builder import CHOICE
from meshfuser._loops.nest import Axis, Form, Index, Nest, Node, Store

# An argument: a number, or what to take from a value at run time.
Word = int | tuple[Val, PatchKind]
Alignment = Callable[[Val, Index, Tiling], bool]
_PATCH = {DataType.Float: PatchKind.float32, DataType.Double: PatchKind.float64}


def lanes_type(node: Node) -> str:
    return f"Vec<Register<{C_TYPE[node.dtype]}>, W>"


class Expressions:
    """Gives C++ text. The `preamble` and the `pointers` declare what the text names, and `words` are their values."""

    def __init__(self, nest: Nest, tiling: Tiling, is_aligned: Alignment) -> None:
        self.words: list[Word] = []
        self.preamble: list[str] = []
        self.pointers: dict[str, str] = {}  # the value for each declaration
        self.names: dict[Node | Axis, str] = {axis: f"i{n}" for n, axis in enumerate(nest.axes)}
        self.names.update((node, f"v{n}") for n, node in enumerate(nest.nodes))
        self._nest, self._is_aligned, self._dependence = nest, is_aligned, nest.dependence()
        self._declared: dict[object, str] = {}
        self.vectorize(tiling)

    def vectorize(self, tiling: Tiling) -> None:
        """Lays the lanes along this tiling's vector axis, for all that is printed from here on."""
        self.tiling, self._one_lane = tiling, one_lane_nodes(self._nest, tiling.vector)

    def value(self, node: Node) -> str:
        c_type, operands = C_TYPE[node.dtype], [self.names[operand] for operand in node.operands]
        match node.form:
            case Form.CONSTANT:
                return f"scalar<{c_type}, W>({self.word(node.detail)})"
            case Form.ARGUMENT:
                how = _PATCH.get(widened(node.dtype), PatchKind.integer)
                return f"scalar<{c_type}, W>({self.word((node.detail, how))})"
            case Form.POSITION:
                start = f"splat<Vec<{c_type}, W>>({self._start(node.index)})"
                return " + ".join([start, *self._lane_offsets(node.index, c_type)])
            case Form.LOAD:
                guards = [self.names[x] if self._varies(x) else f"bool({self.names[x]}[0])" for x in node.operands]
                return f"load<{c_type}, W>({', '.join([self._access(node.detail, node.index), *guards])})"
            case Form.APPLY if node in self._one_lane:
                lane = node.detail.format(*(f"first_lane({operand})" for operand in operands))
                return f"splat<{lanes_type(node)}>(to<{c_type}>({lane})[0])"
            case Form.APPLY if node.detail == CHOICE and all(x.dtype is node.dtype for x in node.operands[1:]):
                return node.detail.format(*operands)  # it needs no rounding
            case Form.APPLY:
                return f"to<{c_type}>({node.detail.format(*operands)})"
            case Form.MATMUL:
                return "team.template product<W>()"
            case Form.REDUCE:
                across_lanes = str(self.tiling.vector in self._nest.reduced).lower()
                return f"team.template total<{across_lanes}>(sum_{self.names[node]})"
            case Form.COLUMN:
                return f"column_{self.names[node]}[slot]"

    def store(self, store: Store) -> str:
        access = self._access(store.val, store.index)
        node, c_type = store.node, C_TYPE[store.val.dtype]
        if node.detail == "{0}" and node.operands[0].dtype is widened(node.dtype):
            return f"store<{c_type}, W>({access}, {self.names[node.operands[0]]});"  # the store rounds it
        return f"store<{c_type}, W, true>({access}, {self.names[node]});"

    def _access(self, val: Val, index: Index) -> str:
        """Prints the address, the pattern and the live lanes of a load or a store."""
        step = index.step(self.tiling.vector)
        if any(self._varies(node) for node in index.nodes):
            pattern = " + ".join(self._lane_offsets(index, "Index")) + ", live"
        elif step == 1 and self._is_aligned(val, index, self.tiling):
            pattern = "Contiguous{}, live"
        elif step:
            pattern = f"{self.step(index, self.tiling.vector)}, live"
        else:
            pattern = "Uniform{}, AllLanes{}"
        return f"{self.address(val, index)}, {pattern}"

    def address(self, val: Val, index: Index) -> str:
        return f"{self.pointer(val)} + ({self._start(index)})"

    def _varies(self, node: Node) -> bool:
        return self.tiling.vector in self._dependence[node]

    def _start(self, index: Index) -> str:
        """Prints the part of `index` that is the same in every lane, taken at the first."""
        terms = [self.number((index, None), index.offset)] if index.offset else []
        for atom, step in sorted(index.terms, key=lambda term: self.names[term[0]]):
            if isinstance(atom, Axis) or not self._varies(atom):
                name = self.names[atom] if isinstance(atom, Axis) else f"Index({self.names[atom]}[0])"
                terms.append(name if step == 1 else f"{name} * {self.step(index, atom)}")
        return " + ".join(terms) or "0"

    def _lane_offsets(self, index: Index, c_type: str) -> list[str]:
        vectors = {atom: f"convert<{c_type}>({self.names[atom]})" for atom in index.nodes if self._varies(atom)}
        terms = [f"{text} * {c_type}({self.step(index, atom)})" for atom, text in vectors.items()]
        if index.step(self.tiling.vector):
            terms.append(f"lane_numbers<Vec<{c_type}, W>>() * {c_type}({self.step(index, self.tiling.vector)})")
        return terms

    def word(self, word: Word) -> str:
        self.words.append(word)
        return f"args[{len(self.words) - 1}]"

    def number(self, key: object, value: int) -> str:
        if key not in self._declared:
            self._declared[key] = f"n{len(self._declared)}"
            self.preamble.append(f"const Index {self._declared[key]} = {self.word(value)};")
        return self._declared[key]

    def extent(self, axis: Axis) -> str:
        return self.number(axis, axis.extent)

    def step(self, index: Index, atom: Axis | Node) -> str:
        step = dict(index.terms)[atom]
        return "Index(1)" if step == 1 else self.number((index, atom), step)

    def pointer(self, val: Val) -> str:
        if val not in self._declared:
            name = self._declared[val] = f"p{len(self._declared)}"
            written = any(store.val is val for store in self._nest.stores)
            element = f"{'' if written else 'const '}Memory<{C_TYPE[val.dtype]}>"
            self.pointers[f"{element}* __restrict__ {name}"] = (
                f"pointer<{element}>({self.word((val, PatchKind.address))})"
            )
        return self._declared[val]
