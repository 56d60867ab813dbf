"""Laying out a run, the runs inside it and its increments as bars on one time axis. No I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from etlmanage.dashboard.wording import piece
from etlmanage.ledger.rows import Values


@dataclass(frozen=True, kw_only=True)
class Bar:
    """`left` and `width` are percentages of the axis."""

    kind: str
    row: Values
    label: str
    state: str
    depth: int
    left: float
    width: float


@dataclass(frozen=True)
class Timeline:
    bars: list[Bar]
    seconds: float


def timeline(
    run: Values, below: Sequence[Values], increments: Sequence[Values], now: datetime
) -> Timeline:
    """What is still running reaches to `now`. What died unnoticed has no known length."""

    def end(row: Values) -> datetime:
        running = row.get("state", row["status"]) == "running"
        return now if running else row["ended_at"] or start(row)

    def start(row: Values) -> datetime:
        when: datetime = row["started_at"] or row["ended_at"] or run["started_at"]
        return when

    everything = [run, *below, *increments]
    zero = min(map(start, everything))
    seconds = max((max(map(end, everything)) - zero).total_seconds(), 0.001)
    children = defaultdict(list)
    for one in sorted(below, key=start):
        children[one["parent_id"]].append(one)

    def bar(kind: str, row: Values, label: str, state: str, depth: int) -> Bar:
        left, right = ((at(row) - zero).total_seconds() / seconds * 100 for at in (start, end))
        left = min(left, 99.4)  # the briefest stays visible
        width = max(right - left, 0.6)
        return Bar(
            kind=kind, row=row, label=label, state=state, depth=depth, left=left, width=width
        )

    def tree(row: Values, label: str, depth: int) -> Iterator[Bar]:
        yield bar("instance", row, label, row["status"], depth)
        for child in children[row["id"]]:
            yield from tree(child, child["job"].removeprefix(f"{row['job']}/"), depth + 1)

    pieces = (bar("increment", i, piece(i), i["state"], 1) for i in sorted(increments, key=start))
    return Timeline([*tree(run, run["job"], 0), *pieces], seconds)
