"""Rewrites each op as a local op between reshardings, and unrolls stream loops.

Propagation gives every tensor a layout, but an op may be unable to work on those as they are. So each op gets a `Work`,
its operands are moved to the layouts which that needs, and its results are moved to their own:

    before                        after
    a: [3, 9] = input             a: [3, 9] = input
    w: [4, 9@x] = input           w: [4, 9@x] = input
    y: [3, 4] = linear(a, w)      r0: [3, 9@x] = local_slice(a)
                                  r1: [3, 4] sum(x) = linear(r0, w)
                                  y: [3, 4] = all_reduce(r1)
"""

from collections.abc import Sequence
from dataclasses import replace

from meshfuser._core import Cut, Expr, Fusion, Layout, Val, Window
from meshfuser._ir.call import PlannedCall
from meshfuser._ir.factors import Factor
from meshfuser._ir.op import Application, static
from meshfuser._ops.functions import add
from meshfuser._ops.indexing import TakeAlongAxis
from meshfuser._ops.ordering import COMBINE, Candidates, Scan, Topk
from meshfuser._ops.placing import Place
from meshfuser._ops.reductions import Reduction
from meshfuser._ops.views import Broadcast, Permute, Set
from meshfuser._sharding.bind import Bound
from meshfuser._sharding.dtensor_forms import nearest_form
from meshfuser._sharding.emitter import Emitter
from meshfuser._sharding.experts import without_needless_sums
from meshfuser._sharding.joint import Joint
from meshfuser._sharding.overlap import communicates
from meshfuser._sharding.partials import carry_partials
from meshfuser._sharding.propagate import cuts, divisions
from meshfuser._sharding.reshard import Join, partial_axes
from meshfuser._sharding.streams import Chunking, chunked_ops
from meshfuser._sharding.work import Work, adds_bias_later, choose_work, layout_of


class _Decomposer:
    def __init__(self, bound: Bound) -> None:
        self.bound, self.graph = bound, Emitter()
        self.chunkings = chunked_ops(bound)
        works = {expr: self._choose(expr) for expr in bound.fusion.live_exprs()}
        works = without_needless_sums(bound, works)
        self.works, self.partial = carry_partials(bound, works, excluded=set(self.chunkings))
        # A value of the bound graph as it was computed or passed in; in its own layout; and chunk by chunk.
        self.raw: dict[Val, Val] = {}
        self.twins: dict[Val, Val] = {}
        self.chunks: dict[Val, dict[Window, Val]] = {}
        self.annotated: list[Val] = []  # those that lie as the user said
        self._gathered: list[Val] = []
        self._calls: dict[Fusion, PlannedCall] = {}  # by the bound body
        for val in bound.fusion.inputs:
            self.raw[val] = self.graph.like(val, layout=bound.arrivals.get(val, val.layout))
            self.graph.fusion.add_input(self.raw[val])

    def _choose(self, expr: Expr) -> Work:
        """Chooses an op's work. In a ring each rank is at another chunk, so the op must need no collective."""
        chunking = self.chunkings.get(expr)
        if chunking and (ring := chunking.window.ring) is not None:
            work = choose_work(self.bound, expr, follow_result=isinstance(expr.call.op, Set))
            results_stay = all(work.result(i) == val.layout for i, val in enumerate(expr.outputs))
            if -ring <= work.mesh.ndim and results_stay and not work.communicates:
                return work
            self.chunkings[expr] = chunking.in_order()
        return choose_work(self.bound, expr)

    # Values

    def whole(self, val: Val) -> Val:
        if val.value is not None:
            return self.graph.like(val)
        if val not in self.twins and val in self.chunks:
            self.twins[val] = self.graph.emit(Join(), list(self.chunks[val].values()), val.layout)
        elif val not in self.twins:
            self.twins[val] = self.graph.moved(self.raw[val], val.layout)
        return self.twins[val]

    def unreduced(self, val: Val) -> Val:
        return self.raw[val] if val in self.partial else self.whole(val)

    def operand(self, val: Val, layout: Layout) -> Val:
        window = layout.window
        if partial_axes(layout):
            return self.graph.moved(self.unreduced(val), layout)
        expr = val.definition
        if self.bound.is_from_torch and expr and isinstance(expr.call.op, Permute) and layout != val.layout:
            # Moving its source instead lets a tensor and its transpose share one collective.
            dims = expr.call.op.dims
            source = layout_of(layout.mesh, {axis: cut.on(dims[cut.dim]) for axis, cut in cuts(layout).items()})
            return self.graph.emit(expr.call.op, [self.operand(expr.inputs[0], source)], layout, like=val)
        if window is not None and window in self.chunks.get(val, ()) and _reaches(val, layout):
            return self.graph.moved(self.chunks[val][window], layout)
        return self.graph.moved(self.whole(val), layout)

    def _forget_gathered_inputs(self, expr: Expr) -> None:
        """Drops the gathered copies of earlier inputs when an op gathers others, which bounds FSDP's memory."""
        work = self.works[expr]
        inputs = [(val, work.operand(port)) for port, val in enumerate(expr.inputs) if not val.definition]
        gathered = [val for val, needed in inputs if cuts(val.layout).keys() - cuts(needed).keys()]
        if gathered:
            for val in self._gathered:
                if val not in gathered:
                    self.graph.copies.pop(self.whole(val), None)
            self._gathered = gathered

    # Ops

    def apply(self, expr: Expr, windows: Sequence[Window | None]) -> list[Val]:
        """Emits an op, and gives its results in their own layouts. `windows` go with the operands, then the results."""
        graph, work, call, inputs = self.graph, self.works[expr], expr.call, expr.inputs
        op, count = call.op, len(inputs)
        graph.origin = call.origin
        dtype = None
        bias = op.addend(count) if adds_bias_later(expr, work) else None
        ports = [port for port in range(count) if port != bias]
        operands = [self.operand(inputs[port], work.operand(port).within(windows[port])) for port in ports]
        if bias is not None:
            stretched = {(port, dim) for port, dim in call.factors.stretched if port != bias}
            call = replace(
                call, factors=replace(call.factors, operands=call.factors.operands[:bias], stretched=stretched)
            )
        if work.reduces and isinstance(op, Reduction) and op.accumulator is not op.dtype:
            # Partial results stay wide: they may overflow a small float although their total does not.
            operands = [graph.cast(operands[0], op.dtype)]
            dtype = op.accumulator
            call = replace(call, op=replace(op, dtype=dtype))
        if axes := work.joint_axes:
            cause = next(p.cause for p in work.divisions[axes[0]].operands if isinstance(p, Cut))
            call = Application(Joint(op, axes, cause), op.joint_factors(call.factors), call.origin)

        raws = [
            graph.like(val, dtype=dtype, layout=work.result(i).within(windows[count + i]))
            for i, val in enumerate(expr.outputs)
        ]
        carried = [axis for axis, division in work.divisions.items() if division.carries]
        if carried and isinstance(op, Topk):
            self._among_candidates(op, operands[0], raws, carried.pop())
        else:
            graph.fusion.add_expr(call, operands, raws)
        results = []
        for val, raw in zip(expr.outputs, raws, strict=True):
            self.raw[val] = result = raw
            for axis in carried:
                result = self._with_earlier_totals(op, operands[0], raw, axis)
            complete = result if not partial_axes(raw.layout) and val not in self.bound.fixed else None
            moved = graph.moved(result, val.layout.within(raw.layout.window))
            result = graph.cast(moved, val.dtype)
            if val in self.bound.fixed:
                self.annotated.append(moved)
            if bias is not None:
                result = graph.combined(add, result, self._aligned_bias(expr, bias, result.layout, windows[bias]))
            if complete and complete is not result:
                graph.copies.setdefault(result, {})[complete.layout] = complete
            if result is not raw:
                raw.name, result.name = result.name, val.name
            results.append(result)
        return results

    def call(self, expr: Expr) -> None:
        body, graph = self.bound.bodies[expr], self.graph
        if body.fusion not in self._calls:
            sharded, annotated = decompose(body)
            has_collectives = any(map(communicates, sharded.live_exprs()))
            written = tuple(sharded.inputs.index(alias) for alias in sharded.aliases if alias)
            title = expr.call.op.title
            self._calls[body.fusion] = PlannedCall(sharded, title, has_collectives, tuple(annotated), written)
        op = self._calls[body.fusion]
        graph.origin = expr.call.origin
        operands = [graph.moved(self.whole(x), y.layout) for x, y in zip(expr.inputs, op.body.inputs, strict=True)]
        results = [graph.like(val, layout=val.layout) for val in expr.outputs]
        graph.fusion.add_expr(replace(expr.call, op=op), operands, results)
        self.raw.update(zip(expr.outputs, results, strict=True))

    def place(self, expr: Expr) -> None:
        op, (x,), (val,) = expr.call.op, expr.inputs, expr.outputs
        self.graph.origin = expr.call.origin
        source = self.unreduced(x)
        layout = op.layout
        if layout is None:
            layout = nearest_form(x.shape, source.layout if op.keeps_partial or self.bound.is_explicit else x.layout)
        source = self.graph.moved(source, layout)
        self.raw[val] = self.graph.emit(op, [source], op.result_layout or layout, like=val)
        self.raw[val].name = val.name
        if op.is_written:
            self.annotated.append(self.raw[val])

    def _aligned_bias(self, expr: Expr, port: int, layout: Layout, window: Window | None) -> Val:
        """Gives a matmul's bias, ready to be added to a result that has `layout`."""
        factors, count = expr.call.factors, len(expr.inputs)
        needed = Work(layout.mesh, divisions(expr, count, expr.outputs[0])).operand(port)
        bias = self.operand(expr.inputs[port], needed.within(window))
        aligned = self.graph.apply(Broadcast(tuple(f not in factors.operands[port] for f in factors.axes(count))), bias)
        placements = {axis: layout.at(axis) for axis in cuts(needed)}
        aligned.layout = layout_of(layout.mesh, placements).within(layout.window if window else None)
        return aligned

    def _among_candidates(self, op: Topk, x: Val, results: Sequence[Val], axis: int) -> None:
        """Emits a top-k along a sharded axis: each rank finds its own best k, and all choose among those."""
        graph, shape = self.graph, x.shape
        values, indices = results
        shape[op.dim] = static(op.k) * x.layout.mesh.shape[axis]
        own = x.layout.placing(axis, Cut(op.dim, [], static(op.k), cuts(x.layout)[axis].cause))
        found = [graph.like(val, shape=shape, layout=own, name=graph.new_name()) for val in results]
        graph.fusion.add_expr(Application(Candidates(op), op.factors(x), graph.origin), [x], found)
        best, places = (graph.moved(val, values.layout) for val in found)
        order = graph.like(indices, layout=indices.layout, name=graph.new_name())
        lookup = TakeAlongAxis(op.dim)
        graph.fusion.add_expr(Application(op, op.factors(best), graph.origin), [best], [values, order])
        graph.fusion.add_expr(
            Application(lookup, lookup.factors(places, order), graph.origin), [places, order], [indices]
        )

    def _with_earlier_totals(self, op: Scan, x: Val, scanned: Val, axis: int) -> Val:
        """Completes a scan along a sharded axis, by combining each rank's own with the totals of the ranks before it.

        For a cumsum of [1, 2 | 3, 4], the ranks have [1, 3 | 3, 7]. They gather the totals [3, 7], whose exclusive scan
        is [0, 3], and add that to get [1, 3 | 6, 10].
        """
        graph, shape = self.graph, x.shape
        shape[op.dim] = x.layout.mesh.shape[axis]
        one_each = x.layout.placing(axis, Cut(op.dim, [], 1, cuts(x.layout)[axis].cause))
        all_of_them = layout_of(x.layout.mesh, {a: c for a, c in cuts(x.layout).items() if a != axis})
        all_of_them = all_of_them.within(x.layout.window)
        totals = graph.moved(graph.emit(replace(op, part="total"), [x], one_each, shape=shape), all_of_them)
        mine = graph.moved(graph.emit(replace(op, part="exclusive"), [totals], all_of_them), one_each)
        flags = [flag or dim == op.dim for dim, flag in enumerate(x.broadcast)]
        offset = graph.tensor(x.dtype, map(Factor, shape, flags))
        offset.layout = one_each
        graph.fusion.add_expr(Application(Set(copies=False), Set().factors(mine)), [mine], [offset])
        return graph.combined(COMBINE[op.operator], scanned, offset)

    # Order

    def unroll(self, loop: list[Expr]) -> None:
        """Emits a loop's ops chunk by chunk, so that a later stage can start before an earlier one has finished."""
        for step in range(self.chunkings[loop[0]].window.parts if loop else 0):
            for expr in loop:
                windows = [window and window.at(step) for window in self.chunkings[expr].ports]
                for val, chunk in zip(expr.outputs, self.apply(expr, windows), strict=True):
                    assert chunk.layout.window is not None
                    chunk.name = f"{val.name}#{step}"
                    self.chunks.setdefault(val, {})[chunk.layout.window] = chunk

    def run(self) -> None:
        loop: list[Expr] = []
        made: dict[Val, Window | None] = {}  # the loop's results

        def continues(expr: Expr, chunking: Chunking | None) -> bool:
            reads = [(port, val) for port, val in enumerate(expr.inputs) if val in made]
            if chunking is None:
                return not reads
            needs = [(val, self.works[expr].operand(port).within(chunking.ports[port])) for port, val in reads]
            same_count = chunking.window.parts == self.chunkings[loop[0]].window.parts
            return same_count and all(made[val] == layout.window and _reaches(val, layout) for val, layout in needs)

        for expr in self.works:
            chunking = self.chunkings.get(expr)
            if loop and not continues(expr, chunking):
                self.unroll(loop)
                loop, made = [], {}
            if chunking:
                loop.append(expr)
                made.update(zip(expr.outputs, chunking.ports[len(expr.inputs) :], strict=True))
            elif expr in self.bound.bodies:
                self.call(expr)
            elif isinstance(expr.call.op, Place):
                self.place(expr)
            else:
                self._forget_gathered_inputs(expr)
                results = self.apply(expr, [None] * (len(expr.inputs) + len(expr.outputs)))
                self.twins.update(zip(expr.outputs, results, strict=True))
        self.unroll(loop)

    def _may_return(self, memory: Val, val: Val, for_dtensors: bool) -> bool:
        """Tells whether the input `memory` can stand for the output `val`, which an annotation may place otherwise."""
        if for_dtensors and nearest_form(val.shape, memory.layout) != memory.layout:
            return False
        return memory.layout == val.layout or val not in self.bound.fixed or not val.definition

    def add_outputs(self, for_dtensors: bool) -> None:
        """Adds the outputs, which the caller reads after the inputs have been overwritten.

        So a value that is written into an input, and that input itself, are both returned as the input's memory.
        """
        fusion, graph = self.bound.fusion, self.graph
        aliases, targets = fusion.aliases, set(fusion.aliases)
        written = {alias: self.raw[alias] for alias in aliases if alias}
        written |= {val: self.raw[alias] for val, alias in zip(fusion.outputs, aliases, strict=True) if alias}
        for val, alias, order in zip(fusion.outputs, aliases, self.bound.orders, strict=True):
            if val.definition and isinstance(val.definition.call.op, Place):
                graph.fusion.add_output(self.raw[val], alias and self.raw[alias])
                continue
            own = nearest_form(val.shape, val.layout) if for_dtensors else val.layout
            layout = self.raw[alias].layout if alias else own
            if partial_axes(layout):
                raise RuntimeError(f"{val} cannot be written into {alias}, which is Partial. Redistribute that first")
            if not alias and val in written and self._may_return(written[val], val, for_dtensors):
                graph.fusion.add_output(written[val])
                continue
            result = graph.moved(self.whole(val), layout)
            if val in targets or order is not None:
                result = graph.emit(Set(order, copies=val in targets), [result], layout)
            graph.fusion.add_output(result, self.raw[alias] if alias else None)


def _reaches(val: Val, layout: Layout) -> bool:
    """Tells whether a chunk of `val` can be brought to `layout` by itself. A ring's chunk cannot be moved."""
    return layout.window is None or layout.window.ring is None or layout.within(None) == val.layout


def decompose(bound: Bound, for_dtensors: bool = False) -> tuple[Fusion, list[Val]]:
    """Gives the sharded graph, and those of its values whose layouts the user chose.

    In it, layouts differ only across a Reshard or a Join: every other op needs just its rank's shards.
    """
    decomposer = _Decomposer(bound)
    decomposer.run()
    decomposer.add_outputs(for_dtensors)
    return decomposer.graph.fusion, decomposer.annotated


def layouts_by_name(bound: Bound) -> dict[str, Layout]:
    """Gives the layout that each value would have as it is computed, which may be partial."""
    decomposer = _Decomposer(bound)
    return {
        val.name: bound.arrivals.get(val) or (work.result(0) if val in decomposer.partial else val.layout)
        for expr, work in decomposer.works.items()
        for val in expr.outputs
    }
