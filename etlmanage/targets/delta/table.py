"""One Delta table: its rows and its receipts, as of one version, and commits that build on that."""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import field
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
from etlmanage.model.frozen import frozen
from etlmanage.model.limits import MAX_INTEGER
from etlmanage.model.records import Receipt
from etlmanage.system import faults
from etlmanage.targets.delta.columns import ID_ONLY, Columns
from etlmanage.targets.delta.receipts import NewReceipt, ReceiptFiles, StoredReceipt, app_id
from etlmanage.targets.delta.restores import REPAIRED, History, Rewrite, repaired_receipt
from etlmanage.targets.delta.spool import Spool
from etlmanage.targets.delta.store import Store
from etlmanage.values.types import ColumnType

log = logging.getLogger("etlmanage")

ADDS_COLUMNS = "etlmanage.addColumns"
"""The property of a table that etlmanage has made."""
_NEVER_EXPIRES = 7_258_118_400_000
"""The year 2200 in Unix ms, as a transaction's `lastUpdated`. Where a table has the property
delta.setTransactionRetentionDuration, Spark drops transactions with an old one, or with none."""
_TRIES = 100
_VERSIONS_PER_HANDLE = 20
"""A `DeltaTable` gets slower with each version that it follows, until it is opened anew."""


@frozen
class Change:
    """What one commit does."""

    receipts: list[NewReceipt]
    rows: Spool | None = None
    cleared_id: int | None = None
    """The increment whose earlier rows go."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What the commit's entry in the log says besides."""


class Table:
    """A handle on one version of a table. For one thread.

    Delta refuses a commit if another with the same app id has come after the version that it
    builds on. So nothing may move the handle between reading a receipt and replacing it.
    """

    def __init__(self, store: Store, name: str) -> None:
        self.uri = f"{store.root}/{name}"
        self.files = ReceiptFiles(store, name)
        self._store = store
        self._name = name
        self._delta: DeltaTable | None = None
        self._history: History | None = None
        self._opened_at_version = 0
        self._handle_has_committed = False

    @property
    def exists(self) -> bool:
        return self._delta is not None

    @property
    def repaired_version(self) -> int:
        """A number that changes when a restore or an overwrite has set receipts back."""
        return self._history.repaired_version if self._history else 0

    # Following the table's log.

    def refresh(self) -> Table:
        """Move to the latest version, whose receipts are first made to agree with its rows."""
        for _ in self._tries():
            self._load_latest()
            if not self._delta or not self._history:
                break
            rewrites = self._history.unrepaired_rewrites(self._delta.version())
            if not rewrites or self._repair_receipts(rewrites):
                break
        return self

    def save_history(self) -> None:
        if self._history:
            with suppress(OSError):  # it only saves time
                self._history.save()

    def _load_latest(self) -> None:
        if not self._delta:
            with suppress(TableNotFoundError):
                self._open()
            return
        self._delta.update_incremental()
        version = self._delta.version()
        if version - self._opened_at_version >= _VERSIONS_PER_HANDLE:
            self._delta = DeltaTable(self.uri, version)
            self._opened_at_version = version
            self._handle_has_committed = False

    def _open(self) -> None:
        delta = DeltaTable(self.uri)
        version = delta.version()
        table_id = str(delta.metadata().id)
        history = History(self._store, self._name, table_id=table_id, version=version)
        if history.checked_version < 0 and next(self.files.ids(), None) is None:
            history.checked_version = version  # no receipt is older
        self._delta = delta
        self._history = history
        self._opened_at_version = version

    # Receipts.

    def stored_receipt(self, id: int, as_of: DeltaTable | None = None) -> StoredReceipt | None:
        """Read the increment's receipt, in the handle's version or in that of `as_of`."""
        delta = as_of or self._delta
        token = delta.transaction_version(app_id(id)) if delta else None
        return None if token is None else self.files.read(id, token)

    def stored_receipts(self, ids: Iterable[int]) -> Iterator[StoredReceipt]:
        """Read the receipts of those increments that have one, each when it is asked for."""
        for id in ids:
            if stored := self.stored_receipt(id):
                yield stored

    def receipts(self, ids: Iterable[int]) -> Iterator[Receipt]:
        return (stored.receipt for stored in self.stored_receipts(ids))

    def set_back_receipts(self) -> Iterator[Receipt]:
        """Yield the receipts that a restore or an overwrite has undone, until the next attempt."""
        for id, epoch in self.files.set_back():
            stored = self.stored_receipt(id)
            if stored and stored.receipt.epoch <= epoch:
                yield stored.receipt
            else:
                self.files.forget_set_back(id, epoch)

    # Rows.

    def columns(self) -> Columns:
        if not self._delta:
            self._load_latest()
        if not self._delta:
            return Columns(self._name, ID_ONLY, may_add=True)
        metadata = self._delta.metadata()
        may_add = metadata.configuration.get(ADDS_COLUMNS) == "true"
        schema = pa.schema(self._delta.schema().to_arrow())
        return Columns(self._name, schema, metadata.partition_columns, may_add=may_add)

    def rows_by_increment(self, low: int, high: int) -> dict[int, int]:
        id_name = self.columns().id_name if self._delta else None
        if not id_name:
            return {}
        holder = f'"{id_name}"'
        query = (
            f"SELECT {holder}, count(*) FROM t WHERE {holder} BETWEEN {low} AND {high} GROUP BY 1"
        )
        ids, counts = self.select(query).read_all().columns
        return dict(zip(ids.to_pylist(), counts.to_pylist(), strict=True))

    def has_foreign_rows(self) -> bool:
        if not self._delta:
            return False
        id_name = self.columns().id_name
        if not id_name:
            return len(self.select("SELECT 1 FROM t LIMIT 1").read_all()) > 0
        holders = self.select(f'SELECT DISTINCT "{id_name}" FROM t').read_all().column(0)
        return not set(holders.to_pylist()) <= set(self.files.ids())

    def select(self, query: str) -> Any:
        """Run a query, which calls the table `t`. Returns a stream of record batches."""
        assert self._delta
        return pa.RecordBatchReader.from_stream(
            QueryBuilder().register("t", self._delta).execute(query)
        )

    # Committing.

    def change(self, crash_point: str, plan: Callable[[], Change | None]) -> None:
        """Commit what `plan` makes of the latest version. After a conflict it is asked again."""
        for _ in self._tries():
            self.refresh()
            if not self._delta:
                self._create()
                continue
            change = plan()
            if change is None or self._commit(crash_point, change):
                return

    def widen(self, source_types: Mapping[str, ColumnType]) -> None:
        """Give the columns types that also hold the source's numbers, by writing all rows anew."""
        for _ in self._tries():
            schema = self.refresh().columns().widened(source_types)
            if schema is None or self._rewrite(schema):
                return

    def _rewrite(self, schema: Any) -> bool:
        """Commit the same rows under that schema. False after a conflict."""
        delta = self._delta
        assert delta
        version = delta.version()
        batches = (batch.cast(schema) for batch in self.select("SELECT * FROM t"))
        # The note says that the receipts still hold, as they would not after another overwrite.
        notes = {REPAIRED: str(self.repaired_version)}
        try:
            with faults.around("target ddl"):
                write_deltalake(
                    delta,
                    pa.RecordBatchReader.from_batches(schema, batches),
                    mode="overwrite",
                    schema_mode="overwrite",
                    commit_properties=CommitProperties(custom_metadata=notes, max_commit_retries=0),
                )
        except CommitFailedError:
            self._load_latest()
            if not self._has_moved_on(version):
                raise
            return False
        return True

    def _tries(self) -> Iterator[None]:
        """Yield once for each try, with ever longer pauses. Raises Locked when none is left."""
        for number in range(_TRIES):
            yield
            longest_pause = min(0.01 * number**2, 1)
            time.sleep(random.random() * longest_pause)
        raise Locked(
            f"Other writers got ahead of {_TRIES} tries to commit to {self.uri}. Use fewer "
            "workers, or run again when the table is less busy."
        )

    def _create(self) -> None:
        """Create the table. The script's columns come with its first rows: a takeover has none."""
        # Each read of a receipt reads the log back to the last checkpoint.
        properties = {ADDS_COLUMNS: "true", "delta.checkpointInterval": "10"}
        try:
            with faults.around("target table"):
                DeltaTable.create(
                    self.uri,
                    ID_ONLY,
                    configuration=properties,
                    raise_if_key_not_exists=False,
                    commit_properties=CommitProperties(max_commit_retries=0),
                )
        except DeltaError:
            if not DeltaTable.is_deltatable(self.uri):  # or another writer was first
                raise

    def _commit(self, crash_point: str, change: Change) -> bool:
        """Write the receipts' files, and commit them with the rows. False after a conflict."""
        delta = self._delta
        history = self._history
        assert delta and history
        version = delta.version()
        columns = self.columns()
        schema = columns.schema_for(change.rows.schemas() if change.rows else [])
        with faults.around("target receipt files"):
            tokens = {new.receipt.increment_id: self.files.write(new) for new in change.receipts}
        options = self._write_options(change, columns, tokens)
        rows = _RowStream(change.rows or (), columns, schema)
        try:
            with faults.around(f"target {crash_point}"):
                schema_mode: Any = "merge" if columns.lacks_any_of(schema) else None
                write_deltalake(delta, rows.reader(), schema_mode=schema_mode, **options)
        except Exception as error:
            if rows.refusal:
                raise rows.refusal from None
            self._delta = None
            self._load_latest()
            # The commit may have arrived, and only its answer or the upkeep after it have failed.
            if self._has_arrived(tokens):
                return True
            if isinstance(error, CommitFailedError) and self._has_moved_on(version):
                return False
            raise
        self._handle_has_committed = True
        if delta.version() == version + 1:  # no other commit, and so no rewrite, came between
            history.checked_version = version + 1
            history.repaired_version = int(change.notes.get(REPAIRED, history.repaired_version))
        self.save_history()
        return True

    def _write_options(
        self, change: Change, columns: Columns, tokens: dict[int, int]
    ) -> dict[str, Any]:
        """Return the arguments by which `write_deltalake` commits the tokens, and clears."""
        properties = CommitProperties(
            app_transactions=[
                Transaction(app_id(id), token, _NEVER_EXPIRES) for id, token in tokens.items()
            ],
            custom_metadata=dict(change.notes) or None,
            max_commit_retries=0 if change.notes else None,  # notes speak of the version before
        )
        # Looking for expired log files reads the whole log's folder, so a handle does it once.
        upkeep = PostCommitHookProperties(
            cleanup_expired_logs=False if self._handle_has_committed else None
        )
        options = {
            "mode": "append",
            "commit_properties": properties,
            "post_commithook_properties": upkeep,
        }
        if change.cleared_id is not None:
            options["mode"] = "overwrite"
            options["predicate"] = f'"{columns.id_name}" = {change.cleared_id}'
        return options

    def _has_arrived(self, tokens: dict[int, int]) -> bool:
        """Whether the commit with these tokens is in the table. They arrive together."""
        if not tokens:
            return False
        id, token = next(iter(tokens.items()))
        stored = self.stored_receipt(id)
        return stored is not None and stored.token == token

    def _has_moved_on(self, version: int) -> bool:
        return self._delta is None or self._delta.version() != version

    # After a restore or an overwrite.

    def _repair_receipts(self, rewrites: list[Rewrite]) -> bool:
        """Make the receipts say what the table holds. False if another commit came between."""
        assert self._delta
        repairs = self._plan_repairs(rewrites)
        repaired_version = self._delta.version() + 1 if repairs else self.repaired_version
        change = Change(receipts=repairs, notes={REPAIRED: str(repaired_version)})
        if not self._commit("mending", change):
            return False
        if repairs:
            log.warning(
                "%s was restored or overwritten, and no longer holds what %s of its increments had "
                "left there. etlmanage reconcile has them loaded again.",
                self.uri,
                f"{len(repairs):,}",
            )
        return self._history is not None and self._history.checked_version == self._delta.version()

    def _plan_repairs(self, rewrites: list[Rewrite]) -> list[NewReceipt]:
        """Work out the receipts that must change, and note each of them as set back."""
        restored_version = self._restored_version(rewrites[0])
        is_single_restore = restored_version is not None and len(rewrites) == 1
        rows_by_id = self.rows_by_increment(0, MAX_INTEGER)
        repairs = []
        for id in self.files.ids():
            current = self.stored_receipt(id)
            if current is None:
                continue
            # Without a restored version this is the current receipt, which stays if its count fits.
            restored = self.stored_receipt(id, as_of=restored_version)
            if is_single_restore and restored == current:
                continue  # whatever it lacks, the restore has not taken
            rows = rows_by_id.get(id, 0)
            repaired = repaired_receipt(current.receipt, restored, rows)
            if repaired != current.receipt:
                self.files.note_set_back(repaired)
                known_rows = None if current.rows is None else rows
                repairs.append(NewReceipt(receipt=repaired, rows=known_rows, replaces=current))
        return repairs

    def _restored_version(self, rewrite: Rewrite) -> DeltaTable | None:
        """Open the version that a restore went back to, if that is known."""
        if rewrite.restored_to is None:
            return None
        try:
            delta = DeltaTable(self.uri)
            delta.load_as_version(rewrite.restored_to)
        except DeltaError:  # the log no longer reaches back, so the counts must do
            return None
        return delta


class _RowStream:
    """The rows of a commit, brought into its schema while deltalake reads them."""

    def __init__(self, batches: Iterable[Any], columns: Columns, schema: Any) -> None:
        self._batches = batches
        self._columns = columns
        self._schema = schema
        self.refusal: RowsRefused | None = None
        """Kept here if it is raised, because deltalake passes on only its text."""

    def reader(self) -> Any:
        return pa.RecordBatchReader.from_batches(self._schema, self._conformed_batches())

    def _conformed_batches(self) -> Iterator[Any]:
        try:
            for batch in self._batches:
                yield self._columns.conformed(batch, self._schema)
        except RowsRefused as refusal:
            self.refusal = refusal
            raise
