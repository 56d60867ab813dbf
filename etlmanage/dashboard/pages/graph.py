"""The graph of jobs: all of them, those in trouble, or one with what is linked to it."""

from __future__ import annotations

from collections import Counter

from etlmanage.dashboard import limits
from etlmanage.dashboard.drawing.graph import Layout, Link, connected_groups, lay_out, related
from etlmanage.dashboard.pages import Page
from etlmanage.dashboard.reader import Reader
from etlmanage.errors import NotFound
from etlmanage.ledger import ids
from etlmanage.model.frozen import frozen
from etlmanage.monitor.graph import STATES, Edge, Node

_TROUBLE = ("broken", "late", "blocked")


@frozen
class Group:
    """Jobs that are linked to each other or, without `edges`, all that have no link."""

    nodes: list[Node]
    """Worst first."""
    edges: list[Edge]
    layout: Layout | None
    """None if there are no edges, or too many."""

    @property
    def tally(self) -> list[tuple[str, int]]:
        return list(Counter(node.state for node in self.nodes).items())


def graph_page(reader: Reader, chosen: str, *, only_problems: bool) -> Page:
    """`chosen` is the name of a job, or empty. A retired job is shown only if another needs it."""
    graph = reader.graph()
    retired = {node.job for node in graph.nodes if node.state == "retired"}
    edges = [
        edge
        for edge in graph.edges
        if edge.consumer not in retired and edge.consumer != edge.producer
    ]
    all_names = {node.job for node in graph.nodes}
    in_use = (all_names - retired) | {edge.producer for edge in edges}
    troubled = {node.job for node in graph.nodes if node.state in _TROUBLE}
    if not chosen:
        shown = troubled if only_problems else in_use
    elif chosen in all_names:
        shown = related([chosen], _links(edges))
    else:
        raise NotFound(f"There is no job named {chosen!r}. The overview lists them all.")
    groups = _groups(
        [node for node in graph.nodes if node.job in shown],
        [edge for edge in edges if edge.producer in shown and edge.consumer in shown],
    )
    return {
        "now": reader.read(lambda connection, _: ids.clock(connection)),
        "groups": groups,
        "total": len(in_use),
        "troubled": troubled,
        "blocked": {node.job for node in graph.nodes if node.blocked_by},
    }


def _groups(nodes: list[Node], edges: list[Edge]) -> list[Group]:
    """Split the jobs into what is drawn together. The group with the worst job comes first."""
    by_name = {node.job: node for node in nodes}
    groups = []
    unlinked = []
    for names in connected_groups(list(by_name), _links(edges)):
        if len(names) == 1:
            unlinked.append(by_name[names[0]])
            continue
        members = set(names)
        own_edges = [edge for edge in edges if edge.consumer in members]
        # In order of name and not of state, so that no job moves when its state changes.
        layout = lay_out(names, _links(own_edges)) if len(own_edges) <= limits.LINKS else None
        own_nodes = _worst_first([by_name[name] for name in names])
        groups.append(Group(nodes=own_nodes, edges=own_edges, layout=layout))
    if unlinked:
        groups.append(Group(nodes=_worst_first(unlinked), edges=[], layout=None))
    return sorted(groups, key=lambda group: STATES.index(group.nodes[0].state))


def _worst_first(nodes: list[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: STATES.index(node.state))


def _links(edges: list[Edge]) -> list[Link]:
    return [(edge.producer, edge.consumer) for edge in edges]
