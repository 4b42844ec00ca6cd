"""Draws a plan as one self-contained page: which rank holds which part, memory over time, and the steps."""

import itertools
from collections.abc import Mapping, Sequence
from html import escape

from meshfuser._core import Cut, Val
from meshfuser._reports.figures import bytes_text
from meshfuser._reports.names import by_pattern, folded
from meshfuser._runtime.instructions import Segment

MAX_RANKS = 16  # the later ones are left grey
MAX_RUNS = 24
_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 2em auto; max-width: 72em; padding: 0 1em; color: #222 }
code, li, pre { font: 12px ui-monospace, monospace; overflow-wrap: anywhere; white-space: pre-wrap }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(15em, 1fr)); gap: 1em }
figure { margin: 0 } figcaption { overflow-wrap: anywhere }
svg { width: 100%; height: 5em; background: #ddd }
.key span { display: inline-block; padding: .1em .6em; margin: 0 .3em .3em 0 }
.memory { height: 12em; background: #f6f6f6 } .memory rect:hover { fill: #222 }
.kernel { background: #9cc7ee; fill: #6aaae3 } .library { background: #d4d4d4; fill: #aaa }
.collective { background: #f6a95b; fill: #f08c28 } .call { background: #c9e5c0 }
ol { list-style: none; padding: 0 } li { margin: 1px 0; padding: 1px 4px } .fold { font-style: italic }
"""


def _colour(position: int) -> str:
    return f"hsl({position * 137.5 % 360:.0f} 60% 68%)"


def _picture(val: Val) -> str:
    """Draws who holds which part of a tensor, on two axes: its sharded ones, and otherwise its last.

    Of ranks that hold the same part, the first is drawn.
    """
    layout, shape = val.layout, val.shape
    sharded = {p.dim for p in layout.placements if isinstance(p, Cut)}
    dims = sorted([*sharded, *(dim for dim in reversed(range(len(shape))) if dim not in sharded)][:2])
    if not sharded:
        return '<svg role="img"><text x="50%" y="55%" text-anchor="middle">whole on each rank</text></svg>'
    boxes: dict[tuple[tuple[float, float], ...], str] = {}
    for position, rank in enumerate(layout.mesh.ranks[:MAX_RANKS]):
        region = layout.region(shape, rank)
        sides = [
            [(100 * b / shape[dim], 100 * (e - b) / shape[dim]) for b, e in region[dim][:MAX_RUNS]] for dim in dims
        ]
        for (y, height), (x, width) in itertools.product(*[[(0.0, 100.0)]] * (2 - len(dims)), *sides):
            place = f'x="{x:.2f}%" y="{y:.2f}%" width="{width:.2f}%" height="{height:.2f}%"'
            title = f"<title>rank {rank}: {layout.local_shape(shape, rank)}</title>"
            boxes.setdefault(((y, height), (x, width)), f'<rect {place} fill="{_colour(position)}">{title}</rect>')
    return f'<svg role="img">{"".join(boxes.values())}</svg>'


def _breakable(name: str) -> str:
    return escape(name).replace(".", ".<wbr>")


def _kind(step: Segment) -> str:
    return "collective" if step.is_collective else "kernel" if step.is_generated else "library"


def _memory(steps: Sequence[tuple[Segment, int]]) -> str:
    """Draws a bar for each step, as high as the memory that is then held."""
    kinds = [_kind(step) for step, _ in steps]
    key = "".join(f'<span class="{x}">{x}: {kinds.count(x):,}</span>' for x in ("kernel", "library", "collective"))
    peak = max((held for _, held in steps), default=0)
    bars = []
    for position, (step, held) in enumerate(steps):
        height = 2 + 98 * held / max(peak, 1)
        title = escape(", ".join(filter(None, [bytes_text(held), step.title, step.origin])))
        place = f'x="{position}" y="{100 - height:.1f}" width="1" height="{height:.1f}"'
        bars.append(f'<rect class="{kinds[position]}" {place}><title>{title}</title></rect>')
    size = f'viewBox="0 0 {max(len(steps), 1)} 100" preserveAspectRatio="none" shape-rendering="crispEdges"'
    return (
        f"<p>Each bar is one step. Besides its inputs, this rank holds at most <b>{bytes_text(peak)}</b>.</p>"
        f'<p class="key">{key}</p><svg class="memory" role="img" {size}>{"".join(bars)}</svg>'
    )


def _listed(title: str, steps: Sequence[tuple[str, str]]) -> str:
    shown = (steps[x] if isinstance(x, int) else ("fold", str(x)) for x in folded([text for _, text in steps]))
    items = "".join(f'<li class="{kind}">{escape(text)}</li>' for kind, text in shown)
    return f"<h2>{escape(title[0].upper() + title[1:])}</h2><ol>{items}</ol>"


def page(
    title: str,
    summary: str,
    inputs: Sequence[Val],
    memory: Sequence[tuple[Segment, int]],
    programs: Mapping[str, Sequence[tuple[str, str]]],
) -> str:
    """Gives a plan's HTML. Each step in `programs` is a kind and a text.

    The kinds are "kernel", "library", "collective" and "call".
    """
    ranks = next((val.layout.mesh.ranks for val in inputs if val.layout.mesh), [0])
    key = "".join(
        f'<span style="background:{_colour(i)}">rank {rank}</span>' for i, rank in enumerate(ranks[:MAX_RANKS])
    )
    if len(ranks) > MAX_RANKS:
        key += f"and {len(ranks) - MAX_RANKS} more, in grey"
    cards = "".join(
        f"<figure>{_picture(val)}<figcaption>{_breakable(name)}<br><code>{escape(val.type)}</code></figcaption></figure>"
        for name, val in by_pattern([val for val in inputs if not val.is_scalar]).items()
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(title)}</title><style>{_STYLE}</style>
<h1>{escape(title)}</h1><pre>{escape(summary)}</pre>
<h2>Which rank holds which part</h2><p class="key">{key}</p><div class="cards">{cards}</div>
<h2>Memory over time</h2>{_memory(memory)}
{"".join(itertools.starmap(_listed, programs.items()))}</html>
"""
