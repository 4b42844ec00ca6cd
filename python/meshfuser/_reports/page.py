"""A plan as one self-contained page: which rank holds which part, and the order of the steps."""

import itertools
from collections.abc import Sequence
from html import escape

from meshfuser._core import Cut, Val
from meshfuser._reports.names import by_pattern

MAX_RANKS = 16  # the later ones are left grey
MAX_RUNS = 24
_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 2em auto; max-width: 72em; padding: 0 1em; color: #222 }
code, li, pre { font: 12px ui-monospace, monospace; overflow-wrap: anywhere; white-space: pre-wrap }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(15em, 1fr)); gap: 1em }
figure { margin: 0 } figcaption { overflow-wrap: anywhere }
svg { width: 100%; height: 5em; background: #ddd }
.key span { display: inline-block; padding: .1em .6em; margin: 0 .3em .3em 0 }
.strip { display: flex; flex-wrap: wrap; gap: 2px } .strip a { width: 10px; height: 22px }
.kernel { background: #9cc7ee } .library { background: #d4d4d4 } .collective { background: #f6a95b }
li { margin: 1px 0; padding: 1px 4px } li:target { outline: 2px solid #222 }
"""


def _colour(position: int) -> str:
    return f"hsl({position * 137.5 % 360:.0f} 60% 68%)"


def _picture(val: Val) -> str:
    """Its sharded axes, or else its last two. Of ranks that hold the same part, the first is drawn."""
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


def page(title: str, summary: str, inputs: Sequence[Val], steps: Sequence[tuple[str, str]]) -> str:
    """A step is its kind, which is "kernel", "library" or "collective", and its text."""
    ranks = next((val.layout.mesh.ranks for val in inputs if val.layout.mesh), [0])
    key = "".join(
        f'<span style="background:{_colour(i)}">rank {rank}</span>' for i, rank in enumerate(ranks[:MAX_RANKS])
    )
    key += f"and {len(ranks) - MAX_RANKS} more, in grey" * (len(ranks) > MAX_RANKS)
    cards = "".join(
        f"<figure>{_picture(val)}<figcaption>{escape(name)}<br><code>{escape(val.type)}</code></figcaption></figure>"
        for name, val in by_pattern([val for val in inputs if not val.is_scalar]).items()
    )
    kinds = "".join(
        f'<span class="{x}">{x}: {sum(kind == x for kind, _ in steps)}</span>'
        for x in ("kernel", "library", "collective")
    )
    strip = "".join(
        f'<a class="{kind}" href="#s{i}" title="{escape(text)}"></a>' for i, (kind, text) in enumerate(steps)
    )
    items = "".join(f'<li id="s{i}" class="{kind}">{escape(text)}</li>' for i, (kind, text) in enumerate(steps))
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(title)}</title><style>{_STYLE}</style>
<h1>{escape(title)}</h1><pre>{escape(summary)}</pre>
<h2>Which rank holds which part</h2><p class="key">{key}</p><div class="cards">{cards}</div>
<h2>Steps, in order</h2><p class="key">{kinds}</p><div class="strip">{strip}</div><ol>{items}</ol></html>
"""
