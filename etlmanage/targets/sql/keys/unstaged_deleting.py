"""`delete_missing()` where the server has no scratch tables: with the table's keys in memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import sqlalchemy as sa

from etlmanage.model.batches import batches
from etlmanage.servers.portable.inserts import CallbackTable, Row
from etlmanage.servers.portable.keys import Key
from etlmanage.targets.base_write import DeletionChooser, Written
from etlmanage.targets.sql.foreign_keys import ForeignKeys
from etlmanage.targets.sql.keys.holders import with_generations, without_generations
from etlmanage.targets.sql.keys.unstaged_table import UnstagedTable
from etlmanage.targets.sql.tables import RowFilter
from etlmanage.values.rows.feeds import Feed

_HolderByKey = dict[Key, int | None]


def choose_missing(
    table: UnstagedTable, present: Feed, declared: sa.Table | None, choose: DeletionChooser
) -> dict[int, list[Key]]:
    """Find the keys of the rows that are to be deleted, by their holder."""
    with table.destination.load.unguarded():
        missing: _HolderByKey = dict(table.rows.scan())
    for counts in _rows_by_holder(missing.values()):
        choose.note_rows(counts)

    for key in choose.new_keys:
        missing.pop(key, None)
    present_keys = _remove_present(table, missing, present, declared)

    chosen: set[int] = set()
    for counts in _rows_by_holder(missing.values()):
        chosen.update(choose.choose_holders(counts, has_new_keys=True))
    choose.confirm(is_list_empty=present_keys == 0)

    keys_by_holder: dict[int, list[Key]] = {}
    for key, holder in missing.items():
        if holder in chosen:
            keys_by_holder.setdefault(holder, []).append(key)
    return keys_by_holder


def delete_chosen(
    connection: sa.Connection, table: UnstagedTable, keys_by_holder: dict[int, list[Key]]
) -> Written:
    """Delete the rows with these keys. A row that another increment has taken meanwhile stays."""
    clause = table.destination.table
    foreign_keys = ForeignKeys(connection, [table.name])
    deleted: Counter[int] = Counter()
    taken: Counter[int] = Counter()  # with the rows that foreign keys take along
    for holder, keys in keys_by_holder.items():
        for batch in batches(keys, table.rows.most_keys):
            chosen = _rows_with_keys(table, batch, holder)
            taken.update(foreign_keys.count_taken_along(table.name, chosen))
            result = connection.execute(sa.delete(clause).where(chosen.condition(clause)))
            if result.rowcount:
                deleted[holder] += result.rowcount
    taken.update(deleted)
    return Written(
        rows=deleted.total(), taken=with_generations(connection, without_generations(taken))
    )


def _remove_present(
    table: UnstagedTable, missing: _HolderByKey, present: Feed, declared: sa.Table | None
) -> int:
    """Take the keys of the feed out of `missing`. Returns how many it had without a NULL."""
    count = 0

    def remove(columns: list[str], rows: list[Row]) -> None:
        nonlocal count
        keys = [key for key in table.keys_of(columns, rows) if None not in key]
        count += len(keys)
        # Only a key that is not spelled as a stored one needs the server's judgement.
        unmatched = []
        for key in keys:
            if missing.pop(key, None) is None:
                unmatched.append(key)
        for batch in batches(unmatched, table.rows.most_keys):
            for stored in table.rows.find(batch):
                if stored:
                    missing.pop(stored.key, None)

    for part in table.destination.parts(present, declared, only=table.key):
        part.send(CallbackTable(table.name.name, remove), {})
    return count


def _rows_by_holder(holders: Iterable[int | None]) -> Iterator[dict[int, int]]:
    """Count how often each holder occurs, and give the counts in batches of rising ids."""
    rows = Counter(id for id in holders if id is not None)
    return map(dict, batches(sorted(rows.items())))


def _rows_with_keys(table: UnstagedTable, keys: list[Key], holder: int) -> RowFilter:
    id_name = table.destination.id_name

    def condition(rows: sa.FromClause) -> sa.ColumnElement[bool]:
        return table.rows.among(keys, rows) & (rows.c[id_name] == holder)

    return RowFilter(condition=condition, columns=[*table.key, id_name])
