"""Laying jobs out as a graph that flows from left to right. Graphviz finds the places.

It is given only numbers, so no text of a user reaches it. Lengths are in pixels.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from functools import lru_cache

from etlmanage.model.frozen import frozen

HEIGHT = 60
"""Of a job's box."""

_PER_INCH = 72  # Graphviz takes inches, and gives points
_OPTIONS = {
    "rankdir": "LR",
    "nodesep": 12 / _PER_INCH,
    "ranksep": 80 / _PER_INCH,
    # Bounds on its search for a better layout, which could else take minutes.
    "nslimit": 2,
    "nslimit1": 2,
    "mclimit": 0.5,
}
_MARGIN = 4
_ONE_AT_A_TIME = threading.Lock()  # Graphviz has global state

Link = tuple[str, str]
"""The name of a job, and that of one that depends on it."""


@frozen
class Box:
    x: int
    y: int
    width: int
    height: int = HEIGHT


@frozen
class Layout:
    width: int
    height: int
    boxes: dict[str, Box]
    """By the job's name."""
    paths: list[str]
    """In SVG's notation, and in the order in which the links were given."""


def reachable(start: Iterable[str], links: Iterable[Link]) -> set[str]:
    """These jobs, and all to which links lead from them."""
    following = defaultdict(set)
    for source, target in links:
        following[source].add(target)
    found: set[str] = set()
    level = set(start)
    while level:
        found |= level
        level = {target for name in level for target in following[name]} - found
    return found


def related(names: Collection[str], links: Collection[Link]) -> set[str]:
    """These jobs, with all that they depend on and all that depend on them."""
    return reachable(names, links) | reachable(names, _reversed(links))


def connected_groups(names: Sequence[str], links: Collection[Link]) -> list[list[str]]:
    """Split jobs into groups between which there is no link, keeping their order."""
    both_ways = [*links, *_reversed(links)]
    first_of_group: dict[str, str] = {}
    groups = defaultdict(list)
    for name in names:
        if name not in first_of_group:
            first_of_group.update(dict.fromkeys(reachable([name], both_ways), name))
        groups[first_of_group[name]].append(name)
    return list(groups.values())


def _reversed(links: Iterable[Link]) -> list[Link]:
    return [(target, source) for source, target in links]


def lay_out(names: Sequence[str], links: Sequence[Link]) -> Layout:
    """Place a box for each job, and a path for each link."""
    numbers = {name: number for number, name in enumerate(names)}
    widths = tuple(map(_width, names))
    pairs = tuple((numbers[source], numbers[target]) for source, target in links)
    bounds, centres, curves = _run_graphviz(widths, pairs)
    left, bottom, right, top = map(float, bounds.split(","))

    def point(text: str) -> tuple[int, int]:
        """Graphviz counts upwards, and SVG downwards."""
        x, y = map(float, text.split(","))
        return round(x - left) + _MARGIN, round(top - y) + _MARGIN

    def box(centre: str, width: int) -> Box:
        x, y = point(centre)
        return Box(x=x - width // 2, y=y - HEIGHT // 2, width=width)

    def path(curve: str) -> str:
        start, *rest = (f"{x},{y}" for x, y in map(point, curve.split()))
        return f"M{start} C{' '.join(rest)}"

    return Layout(
        width=round(right - left) + 2 * _MARGIN,
        height=round(top - bottom) + 2 * _MARGIN,
        boxes=dict(zip(names, map(box, centres, widths), strict=True)),
        paths=list(map(path, curves)),
    )


def _width(name: str) -> int:
    """About what a box needs. The style sheet cuts a longer name short."""
    return min(max(50 + 8 * len(name), 184), 340)


@lru_cache(maxsize=256)  # states change often, and the shape seldom
def _run_graphviz(
    widths: tuple[int, ...], links: tuple[tuple[int, int], ...]
) -> tuple[str, list[str], list[str]]:
    """Return the drawing's bounds, the boxes' centres and the links' curves, as text."""
    import pygraphviz  # here, so that the other pages work without its compiled libraries

    with _ONE_AT_A_TIME, closing(pygraphviz.AGraph(directed=True, strict=False)) as graph:
        graph.graph_attr.update(_OPTIONS)
        graph.node_attr.update(shape="box", label="", fixedsize=True, height=HEIGHT / _PER_INCH)
        graph.edge_attr.update(arrowhead="none", tailport="e", headport="w")
        for number, width in enumerate(widths):
            graph.add_node(number, width=width / _PER_INCH)
        for number, (source, target) in enumerate(links):
            graph.add_edge(source, target, key=number)
        graph.layout("dot")
        nodes = [graph.get_node(number) for number in range(len(widths))]
        edges = [graph.get_edge(*link, key=number) for number, link in enumerate(links)]
        return (
            graph.graph_attr["bb"],
            [node.attr["pos"] for node in nodes],
            [edge.attr["pos"] for edge in edges],
        )
