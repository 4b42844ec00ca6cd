"""Prints a loop nest as C++. Both targets get the same text; their headers give it its meaning."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from meshfuser._base.symbols import may_reach
from meshfuser._codegen.expressions import Alignment, Expressions, lanes_type
from meshfuser._codegen.tiling import C_TYPE, Sweep, Tiling, dealt, group_size, sweeps
from meshfuser._codegen.transposes import Transposition
from meshfuser._core import Val
from meshfuser._loops.matmuls import MatmulProblem, matmul_of
from meshfuser._loops.nest import Axis, Form, Index, Nest, Node, Store, points, reachable

Prefetch = tuple[str, str]  # the function that asks for it, and the address


class Printer:
    def __init__(self, nest: Nest, tiling: Tiling, is_aligned: Alignment) -> None:
        self._nest, self._tiling = nest, tiling
        self._text = Expressions(nest, tiling, is_aligned)
        self.words, self.pointers, self._names = self._text.words, self._text.pointers, self._text.names
        self._dependence, self._passes = nest.dependence(), nest.passes()
        self._lines: list[str] = []
        self._depth = 1
        self._labels = dict(self._names)  # in a group, a value's name is its label with a subscript
        self._grouped: Axis | None = None  # in a group, the axis along which its vectors lie

    def body(self) -> str:
        """Gives the statements of the kernel, and fills `words` and `pointers`."""
        nest, tiling = self._nest, self._tiling
        self._define(node for node in nest.nodes if not self._dependence[node])
        matmul = matmul_of(nest)
        self._line(self._multiplier(matmul.detail) if matmul else "MF_TEAM;")
        axes = tiling.task_axes(nest)
        self._names.update((axis, f"task{n}") for n, axis in enumerate(axes) if axis not in nest.axes)
        bounds = f"Index(0), {self._text.number('tasks', tiling.iterations(axes))}"
        work = [] if nest.reduced else [node for node in nest.nodes if self._dependence[node]]
        with self._loop("tasks", bounds, axes, work):
            if tiling.transposition:
                self._tile(tiling.transposition, *axes[-2:])
            elif nest.band:
                self._band(nest.band)
            else:
                self._row()
        return "\n".join([f"  {line}" for line in self._text.preamble] + self._lines)

    def _multiplier(self, matmul: MatmulProblem) -> str:
        text = self._text
        matrices = [
            f"{{{text.pointer(x.val)} + {text.word(x.offset)}, {', '.join(map(text.word, x.strides))}}}"
            for x in (matmul.left, matmul.right)
        ]
        if matmul.bits:
            pitch = matmul.right.strides[matmul.is_along_depth]
            matrices[1] = f"{{{text.pointer(matmul.right.val)} + {text.word(matmul.right.offset)}, {text.word(pitch)}}}"
        sizes = map(text.word, (matmul.rows, matmul.depth))
        return f"MF_MULTIPLIER({', '.join([*matrices, *sizes])});"

    # Rows

    def _row(self) -> None:
        plan = sweeps(self._nest, self._tiling.keeps, self._tiling.keeps_loads)
        kept = list(dict.fromkeys(node for sweep in plan for node in sweep.reuses))
        for node in kept:
            self._line(f"{lanes_type(node)} kept_{self._labels[node]}[{self._tiling.slots}];")
        for number, (sweep, prefetches) in enumerate(zip(plan, self._prefetches(plan), strict=True)):
            self._row_work(number)
            self._sweep(number, sweep, kept, prefetches)
        self._row_work(len(plan))

    def _prefetches(self, plan: Sequence[Sweep]) -> list[list[Prefetch]]:
        """Gives each sweep's prefetches. Memory would otherwise idle in the sweeps that only compute."""
        nest, text = self._nest, self._text
        written = [store for store in nest.stores if self._is_streamed(store.index)]
        if self._tiling.looks_ahead and len(plan) > 1:
            streams = [("will_read", load.detail, load.index) for load in nest.loads() if self._is_streamed(load.index)]
            streams += [("will_write", store.val, store.index) for store in written]
            in_next_row = [(f, f"{text.address(val, i)} + {text.step(i, nest.parallel[-1])}") for f, val, i in streams]
            return dealt(in_next_row, plan)
        prefetches = [self._reading_on(sweep.computes) for sweep in plan]
        for store in written:
            if self._passes[store.node]:
                prefetches[0].append(("will_write", text.address(store.val, store.index)))
        return prefetches

    def _reading_on(self, nodes: Iterable[Node]) -> list[Prefetch]:
        streamed = [node for node in nodes if node.form is Form.LOAD and self._is_streamed(node.index)]
        return [("will_read_on", self._text.address(node.detail, node.index)) for node in streamed]

    def _prefetch(self, prefetches: Iterable[Prefetch]) -> None:
        for function, address in prefetches:
            guard = f"if (starts_line({address}, u * W)) " if self._grouped else ""
            self._do(f"{guard}{function}({address});")

    def _is_per_point(self, axes: Sequence[Axis] | frozenset[Axis]) -> bool:
        return any(axis in axes for axis in self._nest.reduced)

    def _row_work(self, number: int) -> None:
        """Prints what is the same for a whole row, and is known after `number` sweeps."""
        nodes = [node for node in self._nest.nodes if self._passes[node] == number and self._dependence[node]]
        nodes = [node for node in nodes if not self._is_per_point(self._dependence[node])]
        self._define(nodes)
        self._prefetch(self._reading_on(nodes))
        for store in self._nest.stores:
            if self._passes[store.node] == number and not self._is_per_point(store.index.axes):
                self._do(f"if (team.leads()) {self._text.store(store)}")

    def _sweep(self, number: int, sweep: Sweep, kept: Sequence[Node], prefetches: Sequence[Prefetch]) -> None:
        nest, names = self._nest, self._names
        reductions = [n for n in nest.nodes if n.form is Form.REDUCE and self._passes[n] == number + 1]
        for node in reductions:
            self._line(f"Accumulator<{node.detail.title()}, {lanes_type(node)}, {len(reductions)}> sum_{names[node]};")
        with self._steps(sweep.computes):
            self._prefetch(prefetches)
            for node in sweep.reuses:
                slot = "first_slot" if self._grouped and self._grouped not in self._dependence[node] else "slot"
                self._assign(node, f"kept_{self._labels[node]}[{slot}]")
            self._define(sweep.computes)
            for node in sweep.computes:
                if node in kept:
                    self._do(f"kept_{self._labels[node]}[slot] = {names[node]};")
            for node in reductions:
                value = names[node.operands[0]]
                if self._tiling.vector in nest.reduced:
                    value = f"padded<{node.detail.title()}>({value}, live)"
                self._do(f"sum_{names[node]}.add({value}{', u == 0' if self._grouped else ''});")
            for store in nest.stores:
                if self._is_per_point(store.index.axes) and self._passes[store.node] == number:
                    self._store_in_sweep(store)

    def _store_in_sweep(self, store: Store) -> None:
        node = store.node
        if node.form is Form.COLUMN:
            total = self._text.value(node)
            self._do(f"{total} = {node.detail.title()}::combine({total}, {self._names[node.operands[0]]});")
        else:
            self._do(self._text.store(store))

    def _band(self, band: Axis) -> None:
        nest = self._nest
        partials = [store for store in nest.stores if store.node.form is Form.COLUMN]
        columns = [store.node for store in partials]
        for node in columns:
            self._line(f"{lanes_type(node)} column_{self._names[node]}[{self._tiling.slots}];")
        with self._steps():
            for node in columns:
                self._line(f"{self._text.value(node)} = {node.detail.title()}::identity<{lanes_type(node)}>();")
        with self._loop("rows", self._share("rows", points(nest.parallel), band), nest.parallel):
            self._row()
        with self._steps():
            self._define(columns)
            for store in partials:
                self._line(self._text.store(store))

    # Tiles

    def _tile(self, walk: Transposition, second_tile: Axis, first_tile: Axis) -> None:
        names, side = self._names, self._tiling.side
        for node in walk.staged:
            self._line(f"MF_SHARED Tile<Register<{C_TYPE[node.dtype]}>, W, {side}> tile_{names[node]};")
        first, second = (walk.first, first_tile), (walk.second, second_tile)
        with self._walk(second, first):
            self._tile_work(walk, reachable([*walk.staged, *(store.node for store in walk.early)]), walk.early)
            for node in walk.staged:
                self._line(f"tile_{names[node]}.put(spot, {names[node]});")
        self._line("team.wait();")
        with self._walk(first, second):
            for node in walk.staged:
                self._line(f"const auto {names[node]} = tile_{names[node]}.get(spot, live);")
            needed = reachable((store.node for store in walk.late), walk.staged.__contains__)
            self._tile_work(walk, [node for node in needed if node not in walk.staged], walk.late)

    def _tile_work(self, walk: Transposition, nodes: Sequence[Node], stores: Sequence[Store]) -> None:
        """Prints one walk's work, with prefetches for the next tile, whose rows are too short for the hardware's."""

        def in_next_tile(val: Val, index: Index) -> str:
            return f"{self._text.address(val, index)} + i64({self._text.step(index, walk.first)}) * {self._tiling.side}"

        self._define(node for node in nodes if self._dependence[node])
        for node in nodes:
            if node.form is Form.LOAD and node.index.step(walk.first) and node.index.step(walk.second):
                self._line(f"will_read({in_next_tile(node.detail, node.index)});")
        for store in stores:
            self._line(self._text.store(store))
            self._line(f"will_write({in_next_tile(store.val, store.index)});")

    @contextmanager
    def _walk(self, rows: tuple[Axis, Axis], columns: tuple[Axis, Axis]) -> Iterator[None]:
        """Prints a loop over a tile. Each pair is an axis of the nest, and the axis that counts the tiles along it."""
        names, side = self._names, self._tiling.side
        self._text.vectorize(replace(self._tiling, vector=columns[0]))
        bounds = ", ".join(f"{names[tile]} * {side}, {self._text.extent(axis)}" for axis, tile in (rows, columns))
        parameters = f"Spot spot, Index {names[rows[0]]}, Index {names[columns[0]]}, MF_LIVE live"
        with self._lambda(f"tile<W, {side}>({bounds}", parameters):
            yield

    # Loops and lines

    def _share(self, name: str, count: int, part: Axis) -> str:
        """Gives the bounds of the iterations, out of `count`, that fall to one position along `part`."""
        total, share = self._text.number(name, count), self._text.number("share", -(-count // part.extent))
        first = f"{self._names[part]} * {share}"
        return f"{first}, {first} + {share} < {total} ? {first} + {share} : {total}"

    @contextmanager
    def _steps(self, work: Sequence[Node] = ()) -> Iterator[None]:
        nest, count = self._nest, self._tiling.iterations(self._nest.reduced)
        whole = f"Index(0), {self._text.number('steps', count)}"
        bounds = self._share("steps", count, nest.chunk) if nest.chunk else whole
        with self._loop("steps", bounds, nest.reduced, work):
            yield

    @contextmanager
    def _loop(self, method: str, bounds: str, axes: Sequence[Axis], work: Sequence[Node] = ()) -> Iterator[None]:
        """Prints a loop over `axes`. An innermost one is told its `work`, which it may do for a group of vectors."""
        *outer, inner = axes
        names, extent = self._names, self._text.extent
        is_vector = inner is self._tiling.vector
        options = ["W" if is_vector else "1", str(not outer).lower()]
        options += [str(self._tiling.slots)] if method == "steps" else []
        call = f"{method}<{', '.join(options)}>({bounds}, {extent(inner)}"
        parameters = f"Index slot, Index outer, Index {names[inner]}, {'MF_LIVE live' if is_vector else 'AllLanes'}"
        varying = [node for node in work if inner in self._dependence[node]]
        size = group_size(varying) if self._tiling.groups else 1
        with self._groups(call, size, inner) if size > 1 else self._lambda(call, parameters):
            for axis in reversed(outer[1:]):
                self._line(f"const Index {names[axis]} = outer % {extent(axis)};")
                self._line(f"outer /= {extent(axis)};")
            if outer:
                self._line(f"const Index {names[outer[0]]} = outer;")
            yield

    @contextmanager
    def _groups(self, call: str, size: int, inner: Axis) -> Iterator[None]:
        parameters = "Index first_slot, Index outer, Index first_lane_at, auto live, auto group"
        with self._lambda(call, parameters, wrapper=f"in_groups<{size}>"):
            self._grouped = inner
            yield
            self._grouped = None
            self._names.update(self._labels)

    @contextmanager
    def _lambda(self, call: str, parameters: str, wrapper: str = "") -> Iterator[None]:
        before, after = (f"{wrapper}(", ")") if wrapper else ("", "")
        self._line(f"team.template {call}, {before}[&]({parameters}) MF_LAMBDA {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._line(f"}}{after});")

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def _do(self, *statements: str) -> None:
        each = f"MF_EACH({self._names[self._grouped]}) " if self._grouped else ""
        for statement in statements:
            self._line(each + statement)

    def _assign(self, node: Node, value: str) -> None:
        """Prints a node's definition. The vectors of a group share the values that do not change along it."""
        label = self._labels[node]
        if self._grouped in self._dependence[node]:
            self._names[node] = f"{label}[u]"
            self._line(f"{lanes_type(node)} {label}[group.kSize];")
            self._do(f"{label}[u] = {value};")
        else:
            self._line(f"const auto {label} = {value};")

    def _define(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._assign(node, self._text.value(node))

    def _is_streamed(self, index: Index) -> bool:
        """Tells whether the innermost loop walks along `index`, no outer one comes back, and no load moves it."""
        nest, vector = self._nest, self._tiling.vector
        is_innermost = vector is (nest.reduced or nest.parallel)[-1] and not self._tiling.transposition
        walked = [
            axis for axis in (*nest.parallel, *nest.reduced) if may_reach(axis.extent, 2) and axis is not nest.chunk
        ]
        is_read_once = all(index.step(axis) for axis in walked)
        return is_innermost and index.step(vector) == 1 and is_read_once and not index.nodes
