"""One Delta table: its rows and its receipts, as of one version, and commits that build on that."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from deltalake import (
    CommitProperties,
    DeltaTable,
    PostCommitHookProperties,
    QueryBuilder,
    Transaction,
    write_deltalake,
)
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError

from etlmanage.errors import Locked, RowsRefused
from etlmanage.model.limits import MAX_INTEGER
from etlmanage.model.records import Receipt
from etlmanage.system import faults
from etlmanage.targets.delta.columns import ID, Columns
from etlmanage.targets.delta.receipts import Filed, ReceiptFiles, app_id
from etlmanage.targets.delta.rewrites import MENDED, History, Rewrite, true_receipt
from etlmanage.targets.delta.spool import Spool
from etlmanage.targets.delta.store import Store

log = logging.getLogger("etlmanage")

ADDS_COLUMNS = "etlmanage.addColumns"
"""The property of a table that etlmanage has made."""
_NEVER_EXPIRES = 7_258_118_400_000
"""The year 2200 in Unix ms, as a transaction's `lastUpdated`. Where a table has the property
delta.setTransactionRetentionDuration, Spark drops transactions with an old one, or with none."""
_TRIES = 100
_VERSIONS_PER_HANDLE = 20
"""A `DeltaTable` gets slower with each version that it follows, until it is opened anew."""


@dataclass(frozen=True)
class Change:
    """What one commit does."""

    receipts: list[tuple[Receipt, int | None, Filed | None]]
    """Each with its number of rows, and the one that it replaces."""
    rows: Spool | None = None
    clears: int | None = None
    """The increment whose earlier rows go."""
    notes: Mapping[str, Any] = field(default_factory=dict)


class Table:
    """A handle on one version of a table. For one thread.

    Delta refuses a commit if another with the same app id has come after the version that it
    builds on. So nothing may move the handle between reading a receipt and replacing it.
    """

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name, self.uri = store, name, f"{store.root}/{name}"
        self.files = ReceiptFiles(store, name)
        self._delta: DeltaTable | None = None
        self._history: History | None = None
        self._opened_at, self._has_committed = 0, False

    @property
    def mended(self) -> int:
        """It changes when a restore or an overwrite has set receipts back."""
        return self._history.mended if self._history else 0

    @property
    def exists(self) -> bool:
        return self._delta is not None

    def refresh(self) -> Table:
        """Move to the latest version, whose receipts are first made to agree with its rows."""
        for _ in self._tries():
            self._load()
            if not self._delta or not self._history:
                break
            rewrites = self._history.rewrites(self._delta.version())
            if not rewrites or self._mend(rewrites):
                break
        return self

    def filed(self, id: int, delta: DeltaTable | None = None) -> Filed | None:
        delta = delta or self._delta
        token = delta.transaction_version(app_id(id)) if delta else None
        return None if token is None else self.files.read(id, token)

    def set_back(self) -> Iterator[Receipt]:
        """Those that a restore or an overwrite has undone, until they are taken up again."""
        for id, epoch in self.files.set_back():
            if (found := self.filed(id)) and found.receipt.epoch <= epoch:
                yield found.receipt
            else:
                self.files.forget_set_back(id, epoch)

    def save_history(self) -> None:
        if self._history:
            with suppress(OSError):  # it only saves time
                self._history.save()

    def columns(self) -> Columns:
        if not self._delta:
            self._load()
        if not self._delta:
            return Columns(self._name, pa.schema([(ID, pa.int64())]), may_add=True)
        may_add = self._delta.metadata().configuration.get(ADDS_COLUMNS) == "true"
        schema, parts = (
            pa.schema(self._delta.schema().to_arrow()),
            self._delta.metadata().partition_columns,
        )
        return Columns(self._name, schema, parts, may_add=may_add)

    def rows_by_increment(self, low: int, high: int) -> dict[int, int]:
        if not self._delta or not (id := self.columns().id_name):
            return {}
        query = f'SELECT "{id}", count(*) FROM t WHERE "{id}" BETWEEN {low} AND {high} GROUP BY 1'
        found = self.select(query).read_all()
        return dict(zip(*(one.to_pylist() for one in found.columns), strict=True))

    def has_foreign_rows(self) -> bool:
        if not self._delta:
            return False
        if not (id := self.columns().id_name):
            return len(self.select("SELECT 1 FROM t LIMIT 1").read_all()) > 0
        ids = self.select(f'SELECT DISTINCT "{id}" FROM t').read_all().column(0).to_pylist()
        return not set(ids) <= set(self.files.ids())

    def select(self, query: str) -> Any:
        """A stream of record batches. The query calls the table `t`."""
        assert self._delta
        return pa.RecordBatchReader.from_stream(
            QueryBuilder().register("t", self._delta).execute(query)
        )

    def change(self, name: str, plan: Callable[[], Change | None]) -> None:
        """Commit what `plan` makes of the latest version. After a conflict it is asked again."""
        for _ in self._tries():
            self.refresh()
            if not self._delta:
                self._create()
            elif (change := plan()) is None or self._commit(name, change):
                return

    def _tries(self) -> Iterator[None]:
        for number in range(_TRIES):
            yield
            time.sleep(random.random() * min(0.01 * number**2, 1))
        raise Locked(
            f"Other writers got ahead of {_TRIES} tries to commit to {self.uri}. Use fewer "
            "workers, or run again when the table is less busy."
        )

    def _load(self) -> None:
        if self._delta:
            self._delta.update_incremental()
            version = self._delta.version()
            if version - self._opened_at >= _VERSIONS_PER_HANDLE:
                self._delta = DeltaTable(self.uri, version)
                self._opened_at, self._has_committed = version, False
            return
        with suppress(TableNotFoundError):
            delta = DeltaTable(self.uri)
            history = History(self._store, self._name, str(delta.metadata().id), delta.version())
            if history.checked < 0 and next(self.files.ids(), None) is None:
                history.checked = delta.version()  # no receipt is older
            self._delta, self._history, self._opened_at = delta, history, delta.version()

    def _create(self) -> None:
        """Without the script's columns, which come with its first rows: a takeover has none."""
        # Each look at a receipt reads the log back to the last checkpoint.
        properties = {ADDS_COLUMNS: "true", "delta.checkpointInterval": "10"}
        try:
            with faults.around("target table"):
                DeltaTable.create(
                    self.uri,
                    pa.schema([(ID, pa.int64())]),
                    configuration=properties,
                    raise_if_key_not_exists=False,
                    commit_properties=CommitProperties(max_commit_retries=0),
                )
        except DeltaError:
            if not DeltaTable.is_deltatable(self.uri):  # or another writer was first
                raise

    def _commit(self, name: str, change: Change) -> bool:
        """False after a conflict."""
        delta, history = self._delta, self._history
        assert delta and history
        version, columns = delta.version(), self.columns()
        schema = columns.schema_for(change.rows.schemas() if change.rows else [])
        with faults.around("target receipt files"):
            tokens = {one[0].increment_id: self.files.write(*one) for one in change.receipts}
        properties = CommitProperties(
            app_transactions=[
                Transaction(app_id(id), token, _NEVER_EXPIRES) for id, token in tokens.items()
            ],
            custom_metadata=dict(change.notes) or None,
            max_commit_retries=0 if change.notes else None,  # notes speak of the version before
        )
        # Looking for expired log files reads the whole log's folder, so a handle does it once.
        upkeep = PostCommitHookProperties(
            cleanup_expired_logs=False if self._has_committed else None
        )
        refused: list[RowsRefused] = []

        def batches() -> Iterator[Any]:
            try:
                yield from (columns.complete(one, schema) for one in change.rows or ())
            except RowsRefused as error:  # deltalake would pass on only its text
                refused.append(error)
                raise

        how: Any = {"mode": "append"}
        if change.clears is not None:
            how = {"mode": "overwrite", "predicate": f'"{columns.id_name}" = {change.clears}'}
        try:
            with faults.around(f"target {name}"):
                write_deltalake(
                    delta,
                    pa.RecordBatchReader.from_batches(schema, batches()),
                    schema_mode="merge" if columns.lacks(schema) else None,
                    commit_properties=properties,
                    post_commithook_properties=upkeep,
                    **how,
                )
        except Exception as error:
            if refused:
                raise refused[0] from None
            self._delta = None
            self._load()
            # The commit may have arrived, and only its answer or the upkeep after it have failed.
            found = (self.filed(id) for id in list(tokens)[:1])
            if any(one and one.token == tokens[one.receipt.increment_id] for one in found):
                return True
            if isinstance(error, CommitFailedError) and self._has_moved_on(version):
                return False
            raise
        self._has_committed = True
        if delta.version() == version + 1:
            history.checked = version + 1
            history.mended = int(change.notes.get(MENDED, history.mended))
        self.save_history()
        return True

    def _has_moved_on(self, version: int) -> bool:
        return self._delta is None or self._delta.version() != version

    def _mend(self, rewrites: list[Rewrite]) -> bool:
        assert self._delta
        restored, changed = self._as_of(rewrites[0]), []
        rows = self.rows_by_increment(0, MAX_INTEGER)
        for id in self.files.ids():
            if not (now := self.filed(id)):
                continue
            then, has = self.filed(id, restored), rows.get(id, 0)
            if restored and len(rewrites) == 1 and then == now:
                continue  # whatever it lacks, the restore has not taken
            if (true := true_receipt(now, then, has)) != now.receipt:
                self.files.note_set_back(true)
                changed.append((true, None if now.rows is None else has, now))
        mended = self._delta.version() + 1 if changed else self.mended
        if not self._commit("mending", Change([*changed], notes={MENDED: str(mended)})):
            return False
        if changed:
            log.warning(
                "%s was restored or overwritten, and no longer holds what %s of its increments had "
                "left there. etlmanage reconcile has them loaded again.",
                *(self.uri, f"{len(changed):,}"),
            )
        return self._history is not None and self._history.checked == self._delta.version()

    def _as_of(self, rewrite: Rewrite) -> DeltaTable | None:
        if rewrite.to is None:
            return None
        try:
            delta = DeltaTable(self.uri)
            delta.load_as_version(rewrite.to)
        except DeltaError:  # the log no longer reaches back, so the counts must do
            return None
        return delta
