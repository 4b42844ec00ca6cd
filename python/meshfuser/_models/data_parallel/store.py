"""Holds the parameters of a data-parallel model for this rank's programs, and averages their gradients."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh

from meshfuser._base import _torch
from meshfuser._core import mesh_axis_name
from meshfuser._frontends.pytorch.backward import gradient_edges
from meshfuser._frontends.pytorch.stores import Entry
from meshfuser._lowering.fetching import Bounds, Deliver, StoreOp
from meshfuser._models.data_parallel import experts, transfers
from meshfuser._models.data_parallel.axes import Axes
from meshfuser._models.data_parallel.members import Member, bucket_of, layers, state_of
from meshfuser._models.data_parallel.votes import Kind, Request, Session
from meshfuser._models.spec import shard_of, spec_of
from meshfuser._ops.grouped import GroupedProduct
from meshfuser._reports.plan import Collective

STORES = weakref.WeakSet["Store"]()


class _Interceptor:
    """Takes a parameter's gradient from autograd, just before that would add this rank's own to `.grad`."""

    def __init__(self, store: "Store", number: int, node: Any) -> None:
        self._store, self._number = weakref.ref(store), number  # the store holds the node, which holds this
        self._parameter = weakref.ref(node.variable)
        self._hooks: dict[int, Callable[[Tensor], None]] = {}
        node.register_prehook(self._before)
        node.register_hook(self._after)

    def _users_hooks(self) -> dict[int, Callable[[Tensor], None]]:
        parameter = self._parameter()
        return {} if parameter is None else _torch.accumulation_hooks(parameter)

    def _before(self, gradients: tuple[Tensor | None]) -> tuple[None] | None:
        if (store := self._store()) is None:
            return None
        if gradients[0] is not None:
            store.receive(self._number, gradients[0])
        # Autograd would run them now, but the store does once the gradient is there.
        self._hooks = dict(self._users_hooks())
        self._users_hooks().clear()
        return (None,)

    def _after(self, *gradients: object) -> None:
        self._users_hooks().update(self._hooks)


class Store:
    def __init__(self, axes: Axes, replica_mesh: DeviceMesh) -> None:
        self._axes, self._replica_mesh = axes, replica_mesh
        self._group = axes.group(axes.data)
        self._members: list[Member] = []
        self._numbers: dict[int, int] = {}  # by the parameter's id
        self._buckets: dict[str, int] = {}
        self._accumulators: dict[int, Any] = {}  # by number, autograd's node that adds to `.grad`
        self._session: Session | None = None
        self._ending: Callable[[], object] | None = None  # a weak reference to what ends the running backward
        self._gathers: dict[tuple[int, ...], tuple[Iterator[None], dict[int, Tensor]]] = {}
        self._reductions: list[tuple[Iterator[None], tuple[int, ...]]] = []
        self._offered: dict[int, Any] = {}  # the gradients or the rows that this rank's request is about
        self._deferred: list[experts.Rows | None] = []  # by ticket
        self._left: dict[int, Tensor] = {}  # those that autograd must see
        self._changed: set[int] = set()  # the parameters whose gradients this backward has added to
        self._unsynced: set[int] = set()
        self._is_in_no_sync = self._was_in_no_sync = False
        self.axis_names: Mapping[str, str] = {
            mesh_axis_name(i): axes.name(a) for i, a in enumerate(axes.others, -len(axes.others))
        }
        self.data_axis_names = tuple(map(axes.name, axes.data))
        STORES.add(self)

    # Parameters

    def refresh(self, model: nn.Module) -> None:
        """Takes in a model's parameters that are new or have changed."""
        paths = None
        for name, x in model.named_parameters():
            if not isinstance(x, nn.Parameter):  # `functional_call` has put it there
                continue
            number = self._numbers.setdefault(id(x), len(self._members))
            if number == len(self._members):
                paths = layers(model) if paths is None else paths
                bucket = self._buckets.setdefault(bucket_of(name, paths), len(self._buckets))
                self._members.append(Member(name, x, number, bucket, self._axes, self._replica_mesh))
            elif (old := self._members[number]).state != state_of(x):
                self._members[number] = Member(name, x, number, old.bucket, self._axes, self._replica_mesh)
        self._hook_accumulators()

    def _hook_accumulators(self) -> None:
        """Intercepts the autograd node that adds to each trained parameter's `.grad`.

        A parameter keeps that node for as long as the node is held, unless the parameter is converted.
        """
        trained = [x for x in self._members if x.parameter.requires_grad]
        with torch.inference_mode(False):
            edges = gradient_edges([x.parameter for x in trained])
        for x, edge in zip(trained, edges, strict=True):
            if self._accumulators.get(x.number) is not edge.node:
                self._accumulators[x.number] = edge.node
                _Interceptor(self, x.number, edge.node)

    def entry(self, x: Tensor) -> Entry | None:
        number = self._numbers.get(id(x))
        return None if number is None else self._members[number].entry

    def member_in(self, x: Tensor) -> Member | None:
        """Finds the parameter whose memory a sharded tensor has."""
        memory = _torch.storage_id(shard_of(x))
        return next((m for m in self._members if m.spec and _torch.storage_id(shard_of(m.parameter)) == memory), None)

    @property
    def gathers(self) -> bool:
        """Tells whether a forward needs the other replicas."""
        return any(x.cut_axes for x in self._members)

    def collectives(self, op: StoreOp) -> list[Collective]:
        found = []
        routed = op.routed if isinstance(op, Deliver) else ()
        for parcel in transfers.parcels(self._members[number] for number in op.numbers if number not in routed):
            first, size = parcel[0], sum(x.working_bytes for x in parcel)
            title = first.name if len(parcel) == 1 else f"{first.name} and {len(parcel) - 1} more"
            steps = [("all_gather", first.cut_axes)]
            if isinstance(op, Deliver):
                steps = [("reduce_scatter", first.cut_axes), ("all_reduce", first.replicated_axes)]
            for kind, axes in (step for step in steps if step[1]):
                found.append(Collective(kind, title, tuple(map(self._axes.name, axes)), size, "data_parallel"))
        return found

    # Sessions

    def _open(self, doing: str) -> Session:
        self._session = Session(self._group, f"{doing} a model of {len(self._members)} parameters", self._serve)
        return self._session

    def _close(self) -> None:
        """Ends the session, and completes the transfers in flight, which all ranks have started alike."""
        self._session = self._ending = None
        for transfer, _ in [*self._gathers.values(), *self._reductions]:
            while transfers.advance(transfer):
                pass
        self._gathers, self._reductions, self._offered = {}, [], {}
        self._left.clear()
        self._deferred.clear()

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._session and isinstance(error, Exception):
                self._session.fail(error)
                self._close()
            self._session = self._ending = None
            raise

    def _drop_failed_backward(self) -> None:
        if self._ending and self._ending() is None:
            self._close()

    @contextmanager
    def in_forward(self) -> Iterator[None]:
        """Goes around a call of the model. It ends when every replica's has."""
        self._drop_failed_backward()
        if torch.is_grad_enabled():
            self._was_in_no_sync = self._is_in_no_sync
        if self._session or not self.gathers:
            yield
            return
        with self._failing_together():
            session = self._open("calls")
            yield
            session.finish()
            self._close()

    @contextmanager
    def in_backward(self) -> Iterator[dict[int, Tensor]]:
        """Goes around work in a backward, whose end then waits for every replica's."""
        self._drop_failed_backward()
        if not self._session and (self._syncs or self.gathers):
            end = partial(self._end_backward, self._open("is in the backward of"))
            _torch.after_backward(end)
            self._ending = weakref.ref(end)
        with self._failing_together():
            yield self._left

    def expect_backward(self, outputs: Iterable[Tensor]) -> None:
        """Starts the session of a backward as soon as that reaches an output, and not within a reentrant part of it."""

        def start(gradients: object) -> None:
            with self.in_backward():
                pass

        for node in {x.grad_fn for x in outputs if x.grad_fn}:
            node.register_prehook(start)

    def _end_backward(self, session: Session) -> None:
        with self._failing_together():
            if self._syncs:
                self._offer({}, [n for n in sorted(self._unsynced) if self._members[n].parameter.grad is not None])
                self._unsynced.clear()
            session.finish()
            self._close()
        changed, self._changed = self._changed, set()
        self._run_hooks(sorted(changed))

    def _run_hooks(self, numbers: Iterable[int]) -> None:
        for x in (self._members[number].parameter for number in numbers):
            for hook in list(_torch.accumulation_hooks(x).values()):
                hook(x)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._is_in_no_sync = self._is_in_no_sync, True
        try:
            yield
        finally:
            self._is_in_no_sync = before

    @property
    def _syncs(self) -> bool:
        """Tells whether this backward averages replicated gradients. As under DDP, its forward counts too.

        They stay unaveraged only if both the forward and the backward run within `no_sync`.
        """
        return not (self._is_in_no_sync and self._was_in_no_sync)

    def _serve(self, request: Request, is_mine: bool) -> None:
        members = [self._members[number] for number in request.numbers]
        if request.kind == Kind.ROUTE:
            (member,) = members
            product = experts.product(member, request.details, self._offered[member.number] if is_mine else None)
            if is_mine:
                self._offered[member.number] = product
            return
        if request.kind == Kind.GATHER:
            results: dict[int, Tensor] = {}
            transfers.advance(transfer := transfers.gather(members, results))
            if is_mine:
                self._gathers[request.numbers] = transfer, results
            else:
                transfers.advance(transfer)
            return
        for transfer, numbers in self._reductions:
            if not set(numbers).isdisjoint(request.numbers):
                while transfers.advance(transfer):
                    pass
        syncs = request.kind == Kind.REDUCE
        reduction = transfers.reduce(members, self._offered if is_mine else {}, request.details, syncs)
        self._reductions.append((reduction, request.numbers))
        self._reductions = [pair for pair in self._reductions if transfers.advance(pair[0])]
        self._changed.update(request.numbers)
        if syncs:
            self._unsynced.difference_update(request.numbers)
        else:
            self._unsynced.update(x.number for x in members if x.replicated_axes)

    # What programs ask for

    def prefetch(self, numbers: tuple[int, ...]) -> None:
        assert self._session is not None
        if numbers not in self._gathers:
            self._session.ask(Request(Kind.GATHER, numbers))

    def fetch(self, numbers: tuple[int, ...]) -> list[Tensor]:
        self.prefetch(numbers)
        transfer, results = self._gathers.pop(numbers)
        transfers.advance(transfer)
        return [results.pop(number) for number in numbers]

    def route(self, op: GroupedProduct, rows: Tensor, number: int, bounds: Bounds) -> Tensor:
        assert self._session is not None
        self._offered = {number: experts.Rows([rows], bounds)}
        self._session.ask(Request(Kind.ROUTE, (number,), experts.product_details(op, rows)))
        return self._offered.pop(number)

    def defer(self, left: Tensor, right: Tensor, bounds: Bounds) -> int:
        self._deferred.append(experts.Rows([left, right], bounds))
        return len(self._deferred) - 1

    def deliver(self, numbers: tuple[int, ...], gradients: Sequence[Tensor], routed: Collection[int]) -> None:
        taken = {}
        for number, given in zip(numbers, gradients, strict=True):
            node, gradient = self._accumulators.get(number), cast(Any, given)
            if number in routed:
                gradient, self._deferred[int(given)] = self._deferred[int(given)], None
            if node and _torch.will_accumulate(node) and not _torch.gradient_hooks(self._members[number].parameter):
                taken[number] = gradient
            else:
                self._left[number] = gradient.summed() if number in routed else gradient.clone()
        self._offer(taken, list(taken), tuple(number for number in taken if number in routed))

    def receive(self, number: int, gradient: Any) -> None:
        """Takes a gradient that has come through autograd."""
        member = self._members[number]
        if gradient.requires_grad:
            raise RuntimeError(
                f"backward(create_graph=True) cannot keep the graph of {member.name}'s gradient, which data "
                "parallelism averages. Use torch.autograd.grad for the inner derivative"
            )
        with self.in_backward():
            spec = spec_of(gradient)
            if spec is not None and spec == member.working:
                gradient = shard_of(gradient)
            else:
                whole = gradient.full_tensor() if spec else gradient
                gradient = member.working.part_of(whole) if member.working else whole
            self._offer({number: gradient}, [number])

    def _offer(self, gradients: dict[int, Any], numbers: list[int], routed: tuple[int, ...] = ()) -> None:
        kept = [] if self._syncs else [number for number in numbers if not self._members[number].cut_axes]
        for number in kept:
            self._members[number].accumulate(gradients[number].clone(memory_format=torch.contiguous_format))
        self._unsynced.update(kept)
        self._run_hooks(kept)
        if sent := tuple(number for number in numbers if number not in kept):
            assert self._session is not None
            self._offered = gradients
            self._session.ask(Request(Kind.REDUCE if self._syncs else Kind.REDUCE_WITHOUT_SYNC, sent, routed))
            self._offered = {}
