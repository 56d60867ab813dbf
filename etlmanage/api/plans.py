"""The ways in which a job asks what is left to load."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from etlmanage.api.arguments import check_flags, work_item_of
from etlmanage.api.handle import Handle
from etlmanage.api.increment import (
    Consumption,
    CursorRead,
    File,
    Item,
    OffsetWindow,
    StampedRows,
    TimeWindow,
)
from etlmanage.api.plan import Plan
from etlmanage.db import DatabaseSpec
from etlmanage.model.times import Duration, Moment
from etlmanage.runtime.run import Run

if TYPE_CHECKING:
    from datetime import tzinfo

    from etlmanage.sources.base import Source
    from etlmanage.sources.columns import ColumnSpec
    from etlmanage.sources.windows.table.row_filter import FilterSpec


class Plans(Handle[Run]):
    """The methods of a job that give a plan.

    Each kind of source is imported when it is asked for, so that a script starts quickly.
    """

    def time_windows(
        self,
        name: str,
        *,
        start: Moment,
        end: Moment | None = None,
        size: Duration | None = None,
        whole: bool = False,
        lag: Duration | None = None,
        lookback: Duration | None = None,
        timezone: str | tzinfo | None = None,
        db: DatabaseSpec | None = None,
        column: ColumnSpec | None = None,
        unit: str | None = None,
        where: FilterSpec | None = None,
        recount: bool = True,
        replay_late: Duration | None = None,
    ) -> Plan[TimeWindow]:
        """Intervals `start <= x < end` from the mark to a clock minus `lag`, or to `end`.

        With `db` and `column` no window ends past a point where a row may still be committed.
        Raises SourceError where the source cannot show that, unless `lag` is given.
        A column of Unix time needs its `unit`: "s", "ms", "us" or "ns". `where` narrows the
        tracked table in `read()`, in `.where()` and in every count.

        Finished windows are counted again, unless `recount` is false. One that has grown is mended
        if it is a plain copy, or replayed if it was loaded within `replay_late`, or else reported.
        """
        from etlmanage.sources.windows.by_time import TimeWindows

        check_flags(recount=recount)
        source = TimeWindows(
            name,
            db=db,
            column=column,
            start=start,
            end=end,
            size=size,
            whole=whole,
            lag=lag,
            lookback=lookback,
            timezone=timezone,
            unit=unit,
            where=where,
            recount=recount,
            replay_late=replay_late,
        )
        return self._plan(source)

    def offset_windows(
        self,
        name: str,
        *,
        start: int,
        end: int | None = None,
        size: int | None = None,
        earliest: int | None = None,
        lag: Duration | None = None,
        db: DatabaseSpec | None = None,
        column: ColumnSpec | None = None,
        where: FilterSpec | None = None,
        recount: bool = True,
        replay_late: Duration | None = None,
    ) -> Plan[OffsetWindow]:
        """Intervals `start <= x < end` of ids or Kafka offsets.

        Raises SourceError if the source's end lies below the mark, or `earliest` above it.
        `where`, `recount` and `replay_late` are as for `time_windows`.
        """
        from etlmanage.sources.windows.by_offset import OffsetWindows

        check_flags(recount=recount)
        source = OffsetWindows(
            name,
            db=db,
            column=column,
            start=start,
            end=end,
            size=size,
            earliest=earliest,
            lag=lag,
            where=where,
            recount=recount,
            replay_late=replay_late,
        )
        return self._plan(source)

    def files(
        self,
        name: str,
        pattern: str | os.PathLike[str],
        *,
        settle: Duration = "5s",
        on_change: Literal["fail", "new", "replace"] = "fail",
    ) -> Plan[File]:
        """The files that match a glob pattern or an fsspec URL, known by path and content.

        Raises SourceError if a loaded file has other content now, unless `on_change` says what
        that means.
        """
        from etlmanage.sources.files.source import Files

        return self._plan(Files(name, pattern, settle=settle, on_change=on_change))

    def items(self, name: str, keys: Iterable[Any]) -> Plan[Item]:
        """One increment for each key that was never handed out before."""
        from etlmanage.sources.items import Items

        return self._plan(Items(name, keys))

    def upstream(
        self,
        job_name: str,
        *,
        source: str | None = None,
        work_item: object = None,
        start: int | None = None,
        follow_replays: bool = True,
        wait_for: Iterable[str] = (),
    ) -> Plan[Consumption]:
        """One increment for each finished increment of that job and its steps, from the id `start`.

        When one of those is replayed, is retracted or loses rows, the increment that took it is
        done again, unless `follow_replays` is false. With `wait_for`, each is offered only once
        those jobs have loaded the time window that it stems from.
        """
        from etlmanage.sources.upstream.source import Upstream

        check_flags(follow_replays=follow_replays)
        upstream = Upstream(
            job_name,
            source=source,
            work_item=work_item_of(work_item),
            start=start,
            follows=bool(follow_replays),
            wait_for=wait_for,
        )
        return self._plan(upstream)

    def unmarked_rows(self, name: str, *, column: ColumnSpec, size: int) -> Plan[StampedRows]:
        """Up to `size` target rows at a time whose `column` is NULL, stamped with the id."""
        from etlmanage.sources.unmarked import UnmarkedRows

        return self._plan(UnmarkedRows(name, column, size))

    def cursor(self, name: str, *, start: Any = None) -> Plan[CursorRead]:
        """One increment in each run, whose `position` begins as the last one's final checkpoint."""
        from etlmanage.sources.cursor import Cursor

        return self._plan(Cursor(name, start))

    def _plan(self, source: Source) -> Plan[Any]:
        from etlmanage.runtime.handout import Handout

        return Plan(Handout(self._inner, source))
