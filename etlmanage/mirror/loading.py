"""The increment that makes a table equal to its source."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

import sqlalchemy as sa

from etlmanage.errors import RowsRefused
from etlmanage.mirror import tables
from etlmanage.mirror.copies import Alteration, Copy
from etlmanage.mirror.feed import MirrorFeed
from etlmanage.mirror.hashes import Difference, HashFile
from etlmanage.mirror.originals import Original, original_of
from etlmanage.mirror.results import Mirrored
from etlmanage.mirror.source import MirrorReading, Work
from etlmanage.mirror.tables import ROW_HASH
from etlmanage.model.records import Cause
from etlmanage.model.rows_taken import RowsTaken, RowsTakenById
from etlmanage.runtime.attempts.attempt import Attempt
from etlmanage.runtime.moments import Checked, EditedRows, Moments
from etlmanage.servers import verbatim
from etlmanage.servers.snapshots import Totals
from etlmanage.targets.sql.destination import MEND_ROWS
from etlmanage.targets.sql.own.tables import Shape, commit_ddl
from etlmanage.targets.sql.write import SqlWrite
from etlmanage.values.rows.feeds import Feed
from etlmanage.writing.moments import Deletion

TotalsByHolder = Mapping[int | None, Totals]


def load(attempt: Attempt, on_rows: Callable[[int], None] = lambda rows: None) -> Mirrored:
    """Do the work of an open attempt. `on_rows` is told of each part that has been written."""
    assert isinstance(attempt.reading, MirrorReading) and attempt.reading.work
    assert isinstance(attempt.write, SqlWrite)
    work = attempt.reading.work
    sides = work.sides
    with (
        sides.read_source([work.table.origin], attempt.write.unguarded) as source,
        original_of(sides.source, source, work.table) as original,
    ):
        return _Load(attempt, work, original, on_rows).run()


def check_shrinking(run: Checked, work: Work, *, rows: int, rows_in_target: int) -> None:
    """Have the checks judge a source that has so many rows now.

    Rows that someone has added to the copy or taken from it are no loss of the source's.
    """
    before = min(work.ownership.on_record.rows, rows_in_target)
    deletion = Deletion(
        table=work.table.name,
        rows=max(before - rows, 0),
        total=before,
        max_share=work.max_share,
        is_list_empty=False,
        mirror=work.source,
    )
    run.run_checks(Moments.before_deleting, deletion)


def alter_apart(work: Work) -> None:
    """Commit, apart from any load, the DDL that needs no reload.

    That is before an atomic job's transaction, or after a load where DDL cannot be part of one.
    """
    sides = work.sides
    database = sides.target.database
    with (
        sides.read_source([work.table.origin]) as source,
        original_of(sides.source, source, work.table) as original,
    ):
        shape = original.shape(database)

    def alter(connection: sa.Connection) -> None:
        copy = Copy(connection, work.table, sides.source.server.name)
        alteration = copy.alteration(shape, work.ownership)
        if alteration.reloads:
            return
        copy.alter(alteration)
        if not database.server.target.has_transactional_ddl:
            copy.execute(copy.completion(shape))

    commit_ddl(database, alter)


class _Load:
    def __init__(
        self, attempt: Attempt, work: Work, original: Original, on_rows: Callable[[int], None]
    ) -> None:
        assert isinstance(attempt.write, SqlWrite)
        self._attempt = attempt
        self._write = attempt.write
        self._work = work
        self._original = original
        self._on_rows = on_rows
        self._database = work.sides.target.database
        self._shape: Shape = original.shape(self._database)
        self._ddl: list[str] = []
        self._inserted = 0
        self._deleted = 0
        self._in_parts = False
        self._is_new = False
        self._reloads = attempt.record.cause is Cause.AFRESH

    def run(self) -> Mirrored:
        attempt = self._attempt
        alteration = self._prepare()
        with self._write.unguarded() as connection:
            copy = self._copy(connection)
            before = copy.totals_by_holder() if copy.exists else {}
            if before:
                copy.require_no_cascade()
            if copy.exists and _sum_of(before).rows < self._work.ownership.on_record.rows:
                copy.require_no_hidden_rows()
            if alteration:
                self._alter(copy, alteration)
        holders = attempt.run.ledger.read(tables.holders_on_record, self._work.source, before)
        holders.pop(attempt.record.id, None)
        is_first_load = not holders and set(before) <= {attempt.record.id}
        self._in_parts = is_first_load and not self._reloads and not attempt.commits.are_deferred

        after = None if self._reloads or not before else self._apply_difference(before, holders)
        if after is None:
            after = self._reload(before)
        self._complete()
        self._note(holders, before, after)
        return Mirrored(
            rows=_sum_of(after).rows,
            inserted=self._inserted,
            deleted=self._deleted,
            ddl=self._ddl,
            is_new=self._is_new,
        )

    def _copy(self, connection: sa.Connection) -> Copy:
        return Copy(connection, self._work.table, self._work.sides.source.server.name)

    # DDL.

    def _prepare(self) -> Alteration | None:
        """Commit the DDL that can go ahead of the rows. Returns any that goes with them."""
        work = self._work
        is_writing = self._write.was_used or work.sides.has_shared_transaction
        with work.sides.read_target(self._write.unguarded if is_writing else None) as target:
            alteration = self._copy(target.connection).alteration(self._shape, work.ownership)
        self._reloads = self._reloads or alteration.reloads
        if self._reloads:
            self._check_shrinking(self._original.count(), work.ownership.on_record.rows)
        if not alteration.is_needed:
            return None
        if self._database.server.target.has_transactional_ddl and (
            is_writing or alteration.reloads
        ):
            return alteration
        return commit_ddl(self._database, self._alter_ahead)

    def _alter_ahead(self, connection: sa.Connection) -> Alteration | None:
        """Alter the table as it is by now. Returns the DDL instead if it goes with the rows.

        No receipt keeps a run that was taken over from committing here, and a reload loses values.
        """
        copy = self._copy(connection)
        alteration = copy.alteration(self._shape, self._work.ownership)
        if alteration.reloads:
            self._reloads = True
            if self._database.server.target.has_transactional_ddl:
                return alteration
            ledger = self._attempt.run.ledger
            ledger.commit("keep_alive", ledger.keep_alive)
        self._alter(copy, alteration)
        return None

    def _alter(self, copy: Copy, alteration: Alteration) -> None:
        self._is_new = not copy.exists
        copy.alter(alteration)
        self._note_ddl(copy, alteration.statements)

    def _complete(self) -> None:
        if not self._database.server.target.has_transactional_ddl:
            return
        with self._write.unguarded() as connection:
            copy = self._copy(connection)
            statements = copy.completion(self._shape)
            try:
                copy.execute(statements)
            except sa.exc.IntegrityError as error:
                feed = MirrorFeed(self._original, self._shape, None)
                raise RowsRefused(
                    f"{copy.name} cannot have its source's primary key "
                    f"({self._database.reason(error)}). {feed.way_out()}"
                ) from None
            self._note_ddl(copy, statements)

    def _note_ddl(self, copy: Copy, statements: Sequence[str]) -> None:
        self._ddl += [verbatim.for_people(copy.connection.dialect, sql) for sql in statements]

    # Rows.

    def _apply_difference(
        self, before: TotalsByHolder, holders: Mapping[int, tables.Holder]
    ) -> TotalsByHolder | None:
        """Delete and insert the rows that differ. Returns what the table then has.

        None means that it is still not equal to its source, as with `random()` in a query.
        """
        rows_before = _sum_of(before).rows
        wanted = self._original.hashes()
        self._check_shrinking(len(wanted), rows_before)
        with self._write.unguarded() as connection, self._copy(connection).hashes() as present:
            difference = Difference(wanted, present)
        with difference:
            if not difference.rows_kept:
                return None
            if difference.rows_kept < rows_before:
                deleted = self._delete(difference.gone)
                if deleted != rows_before - difference.rows_kept:
                    return None
            if difference.new:
                self._insert(difference.new)
        after = self._totals_by_holder()
        on_record: Mapping[int | None, int] = {id: holder.rows for id, holder in holders.items()}
        has_strays = any(
            totals.rows > on_record.get(id, 0)
            for id, totals in after.items()
            if id != self._attempt.record.id
        )
        return after if _sum_of(after) == wanted.totals and not has_strays else None

    def _reload(self, before: TotalsByHolder) -> TotalsByHolder:
        """Replace all rows by those of one read."""
        if before:
            with self._write.unguarded() as connection:
                connection.exec_driver_sql(f"DELETE FROM {self._copy(connection).definition.name}")
            self._count_deleted(_sum_of(before).rows + self._inserted - self._deleted)
        self._insert(None)
        no_edits = EditedRows(rows=0, names=())
        self._attempt.run.run_checks(Moments.after_comparing, self._work.source, no_edits)
        return self._totals_by_holder()

    def _delete(self, hashes: HashFile) -> int:
        values = Feed(hashes, key=(ROW_HASH,))
        deleted = self._write.delete_by_column(self._work.table.name, ROW_HASH, values)
        self._count_deleted(deleted)
        return deleted

    def _insert(self, hashes: HashFile | None) -> None:
        attempt = self._attempt
        feed = MirrorFeed(self._original, self._shape, hashes, in_parts=self._in_parts)
        with closing(feed), self._work.sides.hanging_up_on_error(self._original.snapshot):
            while not feed.is_done:
                try:
                    rows = attempt.put(str(self._work.table.name), feed, None)
                except RowsRefused as refusal:
                    if not str(refusal).endswith(MEND_ROWS):
                        raise
                    facts = str(refusal).removesuffix(MEND_ROWS)
                    raise RowsRefused(facts + self._way_out(refusal, feed)) from refusal.__cause__
                attempt.pending.add({"input": rows})
                self._inserted += rows
                self._on_rows(rows)
                if self._in_parts and rows and not feed.is_done:
                    attempt.checkpoint(attempt.commits.total("output"))

    def _way_out(self, refusal: RowsRefused, feed: MirrorFeed) -> str:
        cause = getattr(refusal.__cause__, "orig", refusal.__cause__)
        if cause is None or self._database.server.broken_constraint(cause) is None:
            return feed.way_out()
        return f"If you have added that constraint to the copy, drop it. Or else: {feed.way_out()}"

    def _totals_by_holder(self) -> TotalsByHolder:
        with self._write.unguarded() as connection:
            return self._copy(connection).totals_by_holder()

    def _check_shrinking(self, rows: int, rows_in_target: int) -> None:
        check_shrinking(self._attempt.run, self._work, rows=rows, rows_in_target=rows_in_target)

    # The record.

    def _count_deleted(self, rows: int) -> None:
        self._deleted += rows
        self._attempt.pending.add({"deleted": rows})

    def _note(
        self, holders: Mapping[int, tables.Holder], before: TotalsByHolder, after: TotalsByHolder
    ) -> None:
        """Note whose rows are not as on record, whoever has changed them, so consumers follow."""
        taken = []
        for id, holder in sorted(holders.items()):
            rows_before = before.get(id, Totals()).rows
            rows_after = after.get(id, Totals()).rows
            if not holder.rows == rows_before == rows_after:
                taken.append((id, RowsTaken(holder.generation, rows=holder.rows - rows_after)))
        writer = self._attempt.writer
        own_rows = after.get(self._attempt.record.id, Totals()).rows
        writer.note(
            taken=writer.evidence.taken.plus(RowsTakenById(taken)),
            target_rows={str(self._work.table.name).lower(): own_rows},
        )


def _sum_of(by_holder: TotalsByHolder) -> Totals:
    rows = sum(totals.rows for totals in by_holder.values())
    return Totals(rows=rows, hash_sum=sum(totals.hash_sum for totals in by_holder.values()))
