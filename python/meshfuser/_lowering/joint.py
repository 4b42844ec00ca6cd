"""Restates a joint op for one rank."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from meshfuser._core import Expr, Layout
from meshfuser._ir.op import Op
from meshfuser._ops.attention import Attending
from meshfuser._sharding.joint import Joint, sequence_sharing

Runs = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class LocalJoint(Op):
    """This rank's part in a joint op. The shapes and layouts are the global ones of its operands and results."""

    op: Op
    group: tuple[int, ...]
    rank: int
    shapes: tuple[tuple[int, ...], ...]
    layouts: tuple[Layout, ...]
    title: str
    sharing: tuple[Any, ...] = field(default=())  # for attention, the fields of its SequenceSharing
    communicates = True

    @property
    def name(self) -> str:
        return f"joint {self.op.name}"

    def attributes(self) -> dict[str, object]:
        return self.op.attributes() | {"group": self.group}

    def runs(self, port: int, dim: int) -> list[Runs]:
        """Gives the indices that each rank of the group holds, along one axis of an operand or a result."""
        shape = self.shapes[port]
        return [self.layouts[port].runs(shape, dim % len(shape), rank) for rank in self.group]


def local_joint(expr: Expr, shapes: Sequence[Sequence[int]], rank: int) -> LocalJoint:
    joint: Joint = expr.call.op
    vals = expr.inputs + expr.outputs
    return LocalJoint(
        joint.op.localized(expr, shapes, rank),
        tuple(sorted(vals[-1].layout.mesh.peers(rank, joint.axes))),
        rank,
        tuple(tuple(val.shape) for val in vals),
        tuple(val.layout for val in vals),
        f"the {joint.name} that gives {expr.outputs[0].name}",
        tuple(sequence_sharing(expr, rank)) if isinstance(joint.op, Attending) else (),
    )
