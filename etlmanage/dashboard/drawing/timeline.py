"""Laying out a run, the runs inside it and their increments as bars on one time axis. No I/O."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from etlmanage.dashboard.wording import piece
from etlmanage.ledger.rows import Values
from etlmanage.model.frozen import frozen

# In percent of the axis, so that the briefest bar stays visible.
_LEAST_WIDTH = 0.6
_LATEST_LEFT = 99.4

_Part = tuple[str, Values]
"""Something inside a run: its kind, "instance" or "increment", and its row."""


@frozen
class Bar:
    """A run, step or increment. `left` and `width` are percentages of the axis."""

    kind: str
    row: Values
    label: str
    path: str
    """The label with the steps above it, for use outside the tree."""
    state: str
    depth: int
    left: float
    width: float


@frozen
class Timeline:
    """Each bar is followed by its own parts, in order of start."""

    bars: list[Bar]
    seconds: float

    @property
    def failed(self) -> list[Bar]:
        """The parts that failed, died or were refused, from the end of the timeline back."""
        parts = self.bars[1:]
        return [bar for bar in reversed(parts) if bar.state in ("failed", "dead", "refused")]


def timeline(
    run: Values, below: Sequence[Values], increments: Sequence[Values], now: datetime
) -> Timeline:
    """Lay out a run with the runs `below` it, and the increments of them all."""
    layout = _Layout(run, below, increments, now)
    return Timeline(bars=list(layout.bars_of(run, prefix="", depth=0)), seconds=layout.seconds)


class _Layout:
    def __init__(
        self, run: Values, below: Sequence[Values], increments: Sequence[Values], now: datetime
    ) -> None:
        self._root = run
        self._now = now
        rows = [run, *below, *increments]
        self._axis_start = min(map(self._start, rows))
        axis_end = max(map(self._end, rows))
        self.seconds = max((axis_end - self._axis_start).total_seconds(), 0.001)

        self._parts: dict[int, list[_Part]] = defaultdict(list)
        """By run, its steps and increments."""
        self._mapped: dict[int, Values] = {}
        """For each step of a `map`, the increment that it works on. The two share a bar."""
        steps = {step["id"]: step for step in below}
        for step in below:
            # Its parent may have been cut off.
            parent_id = step["parent_id"] if step["parent_id"] in steps else run["id"]
            self._parts[parent_id].append(("instance", step))
        for increment in increments:
            worker = steps.get(increment["instance_id"])
            if worker and worker["job_id"] != increment["job_id"]:
                self._mapped[worker["id"]] = increment
            else:
                self._parts[increment["instance_id"]].append(("increment", increment))

    def bars_of(self, run: Values, *, prefix: str, depth: int) -> Iterator[Bar]:
        """A run's bar, and then those of its parts. `prefix` is left out of its label."""
        name = run["job"]
        if run["id"] in self._mapped:
            name += f": {piece(self._mapped[run['id']])}"
        path = name.removeprefix(f"{self._root['job']}/")
        yield self._bar("instance", run, label=name.removeprefix(prefix), path=path, depth=depth)
        parts = self._parts[run["id"]]
        for kind, row in sorted(parts, key=self._order):
            if kind == "instance":
                yield from self.bars_of(row, prefix=f"{run['job']}/", depth=depth + 1)
            else:
                label = _label(row, parts)
                full_label = f"{path}: {label}" if depth else label
                yield self._bar(kind, row, label=label, path=full_label, depth=depth + 1)

    def _order(self, part: _Part) -> tuple[datetime, int]:
        _, row = part
        return self._start(row), row["id"]

    def _bar(self, kind: str, row: Values, *, label: str, path: str, depth: int) -> Bar:
        left = min(self._percent(self._start(row)), _LATEST_LEFT)
        right = self._percent(self._end(row))
        return Bar(
            kind=kind,
            row=row,
            label=label,
            path=path,
            state=_state(row),
            depth=depth,
            left=left,
            width=max(right - left, _LEAST_WIDTH),
        )

    def _percent(self, when: datetime) -> float:
        return (when - self._axis_start).total_seconds() / self.seconds * 100

    def _start(self, row: Values) -> datetime:
        when: datetime = row["started_at"] or row["ended_at"] or self._root["started_at"]
        return when

    def _end(self, row: Values) -> datetime:
        """What is still running reaches to now. What died unnoticed has no known length."""
        if _state(row) == "running":
            return self._now
        return row["ended_at"] or self._start(row)


def _label(increment: Values, siblings: list[_Part]) -> str:
    """An increment's piece, after the name of its source if the same run has another source."""
    has_other_source = any(
        kind == "increment" and row["source_id"] != increment["source_id"] for kind, row in siblings
    )
    if has_other_source:
        return f"{increment['source']}: {piece(increment)}"
    return piece(increment)


def _state(row: Values) -> str:
    return str(row.get("state", row["status"]))
