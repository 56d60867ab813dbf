"""Laying out a run, the runs inside it and their increments as bars on one time axis. No I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from etlmanage.dashboard.wording import piece
from etlmanage.ledger.rows import Values
from etlmanage.model.frozen import frozen


@frozen
class Bar:
    """`left` and `width` are percentages of the axis."""

    kind: str
    row: Values
    label: str
    path: str
    """The label with the steps above it, for use outside the tree."""
    state: str
    depth: int
    left: float
    width: float


@dataclass(frozen=True)
class Timeline:
    """Each bar is followed by its own parts, in order of start."""

    bars: list[Bar]
    seconds: float

    @property
    def failed(self) -> list[Bar]:
        """The parts that failed or died, from the end of the timeline back."""
        return [bar for bar in self.bars[:0:-1] if bar.state in ("failed", "dead")]


def timeline(
    run: Values, below: Sequence[Values], increments: Sequence[Values], now: datetime
) -> Timeline:
    """What is still running reaches to `now`. What died unnoticed has no known length."""

    def end(row: Values) -> datetime:
        return now if _state(row) == "running" else row["ended_at"] or start(row)

    def start(row: Values) -> datetime:
        when: datetime = row["started_at"] or row["ended_at"] or run["started_at"]
        return when

    everything = [run, *below, *increments]
    zero = min(map(start, everything))
    seconds = max((max(map(end, everything)) - zero).total_seconds(), 0.001)
    parts, mapped = _parts(run, below, increments)

    def bar(kind: str, row: Values, label: str, path: str, depth: int) -> Bar:
        left, right = ((at(row) - zero).total_seconds() / seconds * 100 for at in (start, end))
        left = min(left, 99.4)  # the briefest stays visible
        width = max(right - left, 0.6)
        return Bar(
            kind=kind,
            row=row,
            label=label,
            path=path,
            state=_state(row),
            depth=depth,
            left=left,
            width=width,
        )

    def tree(row: Values, above: str, depth: int) -> Iterator[Bar]:
        name = row["job"] + (f": {piece(mapped[row['id']])}" if row["id"] in mapped else "")
        path = name.removeprefix(f"{run['job']}/")
        yield bar("instance", row, name.removeprefix(above), path, depth)
        for kind, one in sorted(parts[row["id"]], key=lambda part: (start(part[1]), part[1]["id"])):
            if kind == "instance":
                yield from tree(one, f"{row['job']}/", depth + 1)
            else:
                label = _label(one, parts[row["id"]])
                yield bar(kind, one, label, f"{path}: {label}" if depth else label, depth + 1)

    return Timeline(list(tree(run, "", 0)), seconds)


def _parts(
    run: Values, below: Sequence[Values], increments: Sequence[Values]
) -> tuple[dict[int, list[tuple[str, Values]]], dict[int, Values]]:
    """By instance: its steps and increments; and for a step of `map`, the increment that it is."""
    steps = {one["id"]: one for one in below}
    parts: dict[int, list[tuple[str, Values]]] = defaultdict(list)
    mapped = {}
    for one in below:  # its parent may have been cut off
        parts[one["parent_id"] if one["parent_id"] in steps else run["id"]].append(
            ("instance", one)
        )
    for one in increments:
        step = steps.get(one["instance_id"])
        if step and step["job_id"] != one["job_id"]:
            mapped[step["id"]] = one
        else:
            parts[one["instance_id"]].append(("increment", one))
    return parts, mapped


def _label(increment: Values, beside: list[tuple[str, Values]]) -> str:
    """With its source, if the same run has another."""
    others = (one for kind, one in beside if kind == "increment")
    several = any(one["source_id"] != increment["source_id"] for one in others)
    return f"{increment['source']}: " * several + piece(increment)


def _state(row: Values) -> str:
    return str(row.get("state", row["status"]))
