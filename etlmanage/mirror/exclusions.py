"""The columns that must not leave the source, also when one of them is renamed."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from etlmanage.errors import DatabaseError, SourceError
from etlmanage.mirror.sides import Sides
from etlmanage.mirror.tables import MirroredTable, fits
from etlmanage.model.records import SourceRecord
from etlmanage.servers.snapshots import Relation


def with_exclusions(
    tables: Sequence[MirroredTable],
    patterns: Sequence[str],
    sides: Sides,
    known: Mapping[str, SourceRecord],
) -> list[MirroredTable]:
    """Give each table its part of the patterns. Raises SourceError if one may have lost its column.

    `known` are the job's mirrors, by name.
    """
    if not patterns:
        return list(tables)
    with sides.read_source() as source:
        default_schema = source.default_schema or ""
    matched = set()
    unread: dict[str, DatabaseError] = {}  # by pattern, why one of its tables gave no columns
    result = []
    for table in tables:
        parts = {pattern: _column_parts(pattern, table, default_schema) for pattern in patterns}
        if not any(parts.values()):
            result.append(table)
            continue
        columns: list[str] = []
        try:
            with sides.read_source() as source:
                columns = [name for name, _ in source.columns(table.origin)]
        except DatabaseError as error:
            # A query may read a table that this call is yet to make. The patterns apply then.
            record = known.get(table.source_name)
            if sides.has_shared_transaction or (record and record.columns_seen):
                raise
            unread.update({pattern: error for pattern in patterns if parts[pattern]})
        for pattern in patterns:
            if any(fits(part, name) for part in parts[pattern] for name in columns):
                matched.add(pattern)
        all_parts = [part for pattern in patterns for part in parts[pattern]]
        result.append(replace(table, exclusions=all_parts, columns_when_chosen=columns))
    for pattern in patterns:
        if pattern not in matched:
            raise unread.get(pattern) or SourceError(
                f"The excluded column {pattern!r} matches nothing that this role can see. If it "
                "was renamed, it would now be copied, so nothing was. Write it as TABLE.COLUMN "
                "with the present names, or leave it out."
            )
    for table in result:
        if record := known.get(table.source_name):
            _refuse_renamed(table, record)
    return result


def stored_columns(table: MirroredTable) -> str | None:
    """The `columns_seen` of the table's source."""
    return json.dumps(list(table.columns_when_chosen)) if table.excluded else None


def _column_parts(pattern: str, table: MirroredTable, default_schema: str) -> list[str]:
    """What follows either side's name of the table in TABLE.COLUMN. Both may hold dots."""
    names = [table.name.name, str(table.name)]
    if isinstance(relation := table.origin, Relation):
        names += [relation.name, f"{relation.schema or default_schema}.{relation.name}"]
    return [
        pattern[dot.end() :]
        for dot in re.finditer(r"\.", pattern)
        if any(fits(pattern[: dot.start()], name) for name in names)
    ]


def _refuse_renamed(table: MirroredTable, record: SourceRecord) -> None:
    """Raise if an excluded column has gone and another has come, though its pattern still fits."""
    before = json.loads(record.columns_seen or "[]")
    now = table.columns_when_chosen
    gone = [name for name in before if name not in now and table.excludes(name)]
    new = [name for name in now if name not in before]
    new_to_copy = [name for name in new if not table.excludes(name)]
    are_all_replaced = len(new) - len(new_to_copy) >= len(gone)
    if new_to_copy and not are_all_replaced:
        raise SourceError(
            f"The source of {table.name} has lost the excluded {', '.join(gone)}, and has gained "
            f"{', '.join(new_to_copy)}. If that is a rename, it would now be copied, so nothing "
            f"was. Exclude it, as in {f'{table.name}.{new_to_copy[0]}'!r}. If it is another "
            "column, exclude it for one run."
        )
