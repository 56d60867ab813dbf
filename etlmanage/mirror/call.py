"""One call of `job.mirror`: its checks, the look at each table, and the loads that follow."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from sqlalchemy import Connection

from etlmanage.db import Database
from etlmanage.errors import AlreadyRunning, EtlManageError, SourceError, Superseded, UsageError
from etlmanage.ledger import former_names, increments, sources
from etlmanage.mirror import loading, tables, verifying
from etlmanage.mirror.choosing import Chooser, Request
from etlmanage.mirror.copies import Ownership
from etlmanage.mirror.exclusions import stored_columns
from etlmanage.mirror.inputs import Inputs
from etlmanage.mirror.looking import Look, look_at
from etlmanage.mirror.results import Mirrored, Unwatched, Watcher
from etlmanage.mirror.sides import Sides
from etlmanage.mirror.source import MirrorReading, MirrorSource, Work
from etlmanage.mirror.tables import Holdings, MirroredTable
from etlmanage.model.encoding import digest
from etlmanage.model.limits import checked_name, storable
from etlmanage.model.places import Places
from etlmanage.model.records import IncrementRecord, Piece, SourceKind, SourceRecord
from etlmanage.runtime.attempts.attempt import Attempt
from etlmanage.runtime.attempts.claims import Claim
from etlmanage.runtime.moments import EditedRows, Moments
from etlmanage.runtime.run import Run
from etlmanage.runtime.steps.calls import Steps
from etlmanage.runtime.steps.task import Outcome
from etlmanage.secrets.error_text import work_failed
from etlmanage.servers.snapshots import Relation
from etlmanage.targets.sql.own.records import Owner

log = logging.getLogger("etlmanage")


class MirrorCall:
    """Making it checks that the run may mirror, and `run` does the work."""

    def __init__(
        self,
        run: Run,
        source: Database,
        request: Request,
        *,
        max_share: float,
        executor: Executor | None = None,
        workers: int | None = None,
        watcher: Watcher | None = None,
    ) -> None:
        run.require_running("mirror()")
        run.check()
        _refuse_unsafe_place(run)
        self._run = run
        self._ledger = run.ledger
        self._request = request
        self._max_share = max_share
        self._watcher = watcher or Unwatched()
        self._sides = Sides(source, run.output.target)
        self._inputs = Inputs(run, self._sides)
        self._steps = Steps(run, executor, workers)
        self._steps.check_executor(request.named.values())
        self._is_spread = not self._sides.is_atomic and bool(executor or (workers or 1) > 1)
        self._open: dict[int | None, list[IncrementRecord]] = {}
        """By source, the increments that earlier runs have left open, oldest first."""
        self._results: dict[str, Mirrored] = {}
        self._failures: dict[str, BaseException] = {}

    def run(self) -> dict[str, Mirrored]:
        """Raises WorkFailed if a table has failed, once the others are done."""
        self._run.free_target("mirror()")
        works = self._begin()
        if self._is_spread:
            self._spread(works)
        elif self._sides.is_atomic:
            self._in_one_transaction(works)
        else:
            self._one_by_one(works)
        if self._failures:
            raise work_failed(self._failures)
        return dict(sorted(self._results.items()))

    # Before the first table.

    def _begin(self) -> list[Work]:
        run = self._run
        ledger = self._ledger
        all_sources = {record.name: record for record in ledger.read(sources.of_job, ledger.job.id)}
        known = {
            name: record for name, record in all_sources.items() if record.kind is SourceKind.MIRROR
        }
        choice = Chooser(self._request, self._sides, known).choose()
        for table in choice.tables:
            self._refuse_other_use(table, all_sources.get(table.source_name))
        self._watcher.begins([table.source_name for table in choice.tables])
        before = [known[table.source_name] for table in choice.tables if table.source_name in known]
        run.run_checks(Moments.before_mirroring, self._sides.source, before)
        records = self._put_on_record(choice.tables, known)
        for record in (*records, *choice.gone):
            run.use_source(record.name)
        for record in records:
            ledger.looks.begin(record.id)
        self._read_open()
        holdings = ledger.read(tables.holdings_on_record, ledger.job.id)

        for record in choice.gone:
            run.run_checks(Moments.after_looking, record, None)
            rows = holdings.get(record.id, Holdings()).rows
            self._done_with(record.name, Mirrored(rows=rows, is_gone=True))
        self._finish_left_increments(choice.gone)
        others = [record for record in known.values() if not run.uses_source(record.name)]
        if records and any(record.id in self._open for record in others):
            run.use_source(records[0].name, partial(self._finish_unless_used, others))

        owner = Owner.named(ledger.job.name, ledger.job.work_item)
        return [
            Work(
                sides=self._sides,
                table=table,
                source=record,
                ownership=Ownership(owner=owner, on_record=holdings.get(record.id, Holdings())),
                max_share=self._max_share,
            )
            for table, record in zip(choice.tables, records, strict=True)
        ]

    def _refuse_other_use(self, table: MirroredTable, record: SourceRecord | None) -> None:
        """Raise if the job has another source of that name, or fills the table in another way."""
        name = checked_name(table.source_name, "A table's name")
        if any(str(table.name).lower() == str(own).lower() for own in self._run.output.tables):
            raise UsageError(
                f"{name} is mirrored, so the job must not write to it. Take it out of tables= and "
                "keys= of job_instance."
            )
        if record and record.kind is not SourceKind.MIRROR:
            raise SourceError(
                f"{self._ledger.job.label} has a source {name!r} that is tracked by {record.kind}, "
                "so no mirror can have that name. Give the mirror a job or a target_schema of its "
                "own."
            )
        if record and self._run.uses_source(name):
            is_same = not _differs(record, self._facts(table))
            if self._sides.is_atomic or not is_same:
                raise UsageError(
                    f"This run has mirrored a table as {name} already. Give each call a "
                    "target_schema, or its tables other names."
                )

    def _facts(self, table: MirroredTable) -> dict[str, Any]:
        """What the ledger keeps about where a table comes from."""
        is_query = table.tracked_by is None
        return {
            "tracked_by": None if is_query else storable(str(table.tracked_by)),
            "row_filter": digest(str(table.origin)) if is_query else None,
            "address": self._sides.source.name,
        }

    def _put_on_record(
        self, chosen: list[MirroredTable], known: dict[str, SourceRecord]
    ) -> list[SourceRecord]:
        """Return each table's source, and first make those that are new or have changed."""
        job_id = self._ledger.job.id
        place = self._sides.source.place()
        changes = {}
        for table in chosen:
            record = known.get(table.source_name)
            places = Places.parse(record.places if record else None).with_place(place)
            origin = table.origin
            is_or_was_table = isinstance(origin, Relation) and (
                origin.is_table or tables.was_table(record, origin)
            )
            facts = {
                **self._facts(table),
                "places": str(places),
                "was_table": is_or_was_table,
                "columns_seen": stored_columns(table),
            }
            if record is None or _differs(record, facts):
                changes[table.source_name] = facts

        def open_sources(connection: Connection) -> list[SourceRecord]:
            for name, facts in changes.items():
                key = former_names.source_key(job_id, name)
                if name not in known and (renamed := former_names.rename_message(connection, key)):
                    raise SourceError(f"{renamed} Give the table that name in tables=.")
                record = sources.create(connection, job_id, name, SourceKind.MIRROR)
                sources.change(connection, record.id, **facts)
            return sources.of_job(connection, job_id)

        if changes:
            known = {record.name: record for record in self._ledger.write_if_alive(open_sources)}
        return [known[table.source_name] for table in chosen]

    def _read_open(self) -> None:
        job = self._ledger.job
        conditions = (increments.c.family_id == job.family_id, increments.OPEN)
        self._open = {}
        for record in self._ledger.read(increments.where, *conditions):
            if record.is_open:
                self._open.setdefault(record.source_id, []).append(record)

    def _finish_unless_used(self, records: list[SourceRecord]) -> None:
        self._read_open()
        unused = [record for record in records if not self._run.uses_source(record.name)]
        self._finish_left_increments(unused)

    def _finish_left_increments(self, records: list[SourceRecord]) -> None:
        """Finish, as they are, the failed increments of tables that are no longer mirrored."""
        for source in records:
            for record in self._open.pop(source.id, []):
                self._run.free_target("mirror()")
                if record.attempts and (
                    claim := self._run.claims.again(source, record.id, record.piece)
                ):
                    with Attempt(self._run, claim, MirrorReading()):
                        pass

    # The three ways through the tables.

    def _one_by_one(self, works: list[Work]) -> None:
        for work in works:
            self._run.check()
            name = work.source.name
            self._watcher.works_on(name)
            with self._noting_failure(work):
                self._limit_as_of(work)
                look = look_at(work, must_load=work.source.id in self._open)
                if self._needs_load(work, look):
                    while claim := self._next_claim(work):
                        with Attempt(self._run, claim, MirrorReading(work)) as attempt:
                            result = loading.load(attempt, partial(self._watcher.works_on, name))
                        self._note_load(work, result)
                if work.source.verify is not None:
                    self._note_verified(work, verifying.compare_values(work))
                self._finish(work)

    def _in_one_transaction(self, works: list[Work]) -> None:
        sides = self._sides
        has_transactional_ddl = sides.target.database.server.target.has_transactional_ddl
        if not (sides.has_shared_transaction and has_transactional_ddl):
            for work in works:
                # A query may read a table that is yet to be made. Any other error comes again.
                with suppress(EtlManageError):
                    loading.alter_apart(work)
        with sides.one_snapshot([work.table.origin for work in works]):
            self._one_by_one(works)

    def _spread(self, works: list[Work]) -> None:
        """Look at all tables on the workers, and then load those that have changed."""
        for work in works:
            with self._noting_failure(work):
                self._limit_as_of(work)
        works = [work for work in works if work.source.name not in self._failures]
        looks = [partial(look_at, work, must_load=work.source.id in self._open) for work in works]
        changed = []
        for place, outcome in self._steps.call_each(looks):
            with self._noting_failure(works[place]):
                if self._needs_load(works[place], _result_of(outcome)):
                    changed.append(works[place])

        while changed:
            self._load_on_workers(changed)
            changed = list(filter(self._has_work_left, changed))

        done = [work for work in works if work.source.name not in self._failures]
        to_verify = [work for work in done if work.source.verify is not None]
        comparisons = [partial(verifying.compare_values, work) for work in to_verify]
        for place, outcome in self._steps.call_each(comparisons):
            with self._noting_failure(to_verify[place]):
                self._note_verified(to_verify[place], _result_of(outcome))
        for work in done:
            if work.source.name not in self._failures:
                self._finish(work)

    def _has_work_left(self, work: Work) -> bool:
        """A broken pool leaves tables untried, and a restore may leave several increments open."""
        if work.source.name in self._failures:
            return False
        return work.source.name not in self._results or bool(self._open.get(work.source.id))

    def _load_on_workers(self, works: list[Work]) -> None:
        def claims() -> Iterator[tuple[MirrorSource, Claim]]:
            for work in works:
                self._watcher.works_on(work.source.name)
                claim = None
                with self._noting_failure(work):
                    claim = self._next_claim(work)
                if claim:
                    yield MirrorSource(work), claim

        def note_outcome(source: MirrorSource, outcome: Outcome) -> None:
            with self._noting_failure(source.work):
                # A worker that has died after its commit has left no result.
                self._note_load(source.work, _result_of(outcome) or Mirrored(rows=0))

        self._steps.load_each(loading.load, claims(), note_outcome)

    # One table.

    def _limit_as_of(self, work: Work) -> None:
        if self._sides.are_same:
            as_of = self._inputs.look(work.table, work.source.id)
            MirrorSource(work).limit_as_of(self._run, as_of)
        else:
            self._inputs.record(work.source.id, set())  # it may have read the target before

    def _needs_load(self, work: Work, look: Look) -> bool:
        """Have the checks judge what was seen, and say whether the table is to be loaded."""
        self._run.run_checks(Moments.after_looking, work.source, look.dropped_columns)
        if look.rows is not None:
            loading.check_shrinking(
                self._run, work, rows=look.rows, rows_in_target=look.rows_in_target
            )
        if not look.has_changed:
            self._results[work.source.name] = Mirrored(rows=look.rows_in_target)
        return look.has_changed

    def _next_claim(self, work: Work) -> Claim | None:
        """Claim the table's oldest open increment or else, unless it was just loaded, a new one."""
        claims = self._run.claims
        source = work.source
        waiting = self._open.get(source.id, [])
        while waiting:
            record = waiting.pop(0)
            if claim := claims.again(source, record.id, record.piece):
                return claim
        if source.name in self._results:
            return None
        claim = claims.new(source, Piece(item_key=source.name), MirrorSource(work).reserve)
        if claim is None:
            raise AlreadyRunning(f"Another run is mirroring {source.name}. Wait for it to end.")
        return claim

    def _note_load(self, work: Work, result: Mirrored) -> None:
        name = work.source.name
        if earlier := self._results.get(name):
            result = Mirrored(
                rows=result.rows,
                inserted=earlier.inserted + result.inserted,
                deleted=earlier.deleted + result.deleted,
                ddl=[*earlier.ddl, *result.ddl],
                is_new=earlier.is_new,
            )
        self._results[name] = result
        has_transactional_ddl = self._sides.target.database.server.target.has_transactional_ddl
        if not has_transactional_ddl and not self._sides.is_atomic:  # it may lack a new key
            loading.alter_apart(work)

    def _note_verified(self, work: Work, edited: EditedRows) -> None:
        self._run.run_checks(Moments.after_comparing, work.source, edited)
        self._ledger.write_if_alive(verifying.note_verified, work.source)

    def _finish(self, work: Work) -> None:
        looks = self._ledger.looks
        looks.finish(work.source.id, as_of_run=looks.job_run_id)
        self._done_with(work.source.name, self._results[work.source.name])

    def _done_with(self, name: str, outcome: Mirrored | BaseException) -> None:
        if isinstance(outcome, Mirrored):
            self._results[name] = outcome
            self._run.failures.pop(name, None)  # of an earlier call in this run
        self._watcher.is_done_with(name, outcome)

    @contextmanager
    def _noting_failure(self, work: Work) -> Iterator[None]:
        """Let the other tables go on after an error in this block. The run fails in the end."""
        name = work.source.name
        try:
            yield
        except Superseded:
            raise
        except Exception as error:
            self._run.check_alive()  # a stop or a takeover may be behind the error
            self._failures[name] = error
            if error not in self._run.failures.values():  # as an increment's error is
                self._run.note_failure(name, error)
            self._done_with(name, error)


def _refuse_unsafe_place(run: Run) -> None:
    if run.spec.start.concurrent and not run.is_step:
        raise UsageError(
            "A mirror's increments are about whole tables, so two runs cannot share them. Leave "
            "out concurrent=True, and pass workers= or executor= to mirror()."
        )
    if attempt := run.attempts.innermost():
        raise UsageError(
            f"mirror() makes increments of its own, so it cannot be part of {attempt}. Call it "
            "before or after the loop."
        )


def _differs(record: SourceRecord, facts: dict[str, Any]) -> bool:
    return any(getattr(record, name) != value for name, value in facts.items())


def _result_of(outcome: Outcome) -> Any:
    if outcome.error is not None:
        raise outcome.error
    return outcome.result
