"""Reading MariaDB. Where its text for a value is not whole, a second column gives the rest."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from datetime import date, datetime, timedelta, timezone
from functools import partial
from typing import Any

import sqlalchemy as sa

from etlmanage.servers.inserts import map_non_null
from etlmanage.servers.mariadb import cursors, selected, type_codes, types
from etlmanage.servers.mariadb.session import Session
from etlmanage.servers.reads import Reader
from etlmanage.values.exact import BitNumber, Bits, JsonText, shortest_single, without_zone
from etlmanage.values.rows import feeds
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.temporal import intervals
from etlmanage.values.temporal.moments import EPOCH
from etlmanage.values.types import DOUBLE, SINGLE, UNKNOWN, ColumnType, Family

Load = Callable[[Any], Any]

_TYPE_BY_CODE = {
    **dict.fromkeys(type_codes.INTEGERS, ColumnType(family=Family.INTEGER)),
    type_codes.YEAR: ColumnType(family=Family.INTEGER),
    type_codes.DECIMAL: ColumnType(family=Family.DECIMAL),
    type_codes.FLOAT: ColumnType(family=Family.FLOAT, precision=SINGLE),
    type_codes.DOUBLE: ColumnType(family=Family.FLOAT, precision=DOUBLE),
    type_codes.TIMESTAMP: ColumnType(family=Family.INSTANT),
    type_codes.DATETIME: ColumnType(family=Family.TIMESTAMP),
    type_codes.DATE: ColumnType(family=Family.DATE),
    type_codes.TIME: ColumnType(family=Family.INTERVAL),
    type_codes.BIT: ColumnType(family=Family.BITS),
    type_codes.JSON: ColumnType(family=Family.JSON),
}
# For the types whose text is not whole: how to select the column once more, for the rest.
_SECOND_FORM: dict[int, Callable[[Any], Any]] = {
    type_codes.FLOAT: lambda column: column.op("*")(sa.literal_column("1e0")),  # a DOUBLE
    type_codes.TIMESTAMP: sa.func.unix_timestamp,
    # The bits of an expression, such as MAX(), may come as decimal digits.
    type_codes.BIT: lambda column: column.op("|")(sa.literal_column("0")),
}


class MariaReader(Reader):
    def describe(self) -> None:
        table_types = self.types_in_table()
        no_rows = self.query.limit(sa.literal_column("0"))
        with self.connection.execute(no_rows) as result:
            self.names = list(map(str, result.keys()))
            self.descriptions = list(result.cursor.description)
        self._server_names = [column[0] for column in self.descriptions]
        self.codes = [column[1] for column in self.descriptions]
        self._sizes = [column[3] for column in self.descriptions]
        self.types = [
            table_types.get(name.lower()) or _TYPE_BY_CODE.get(code, UNKNOWN)
            for name, code in zip(self.names, self.codes, strict=True)
        ]

    def types_in_table(self) -> dict[str, ColumnType]:
        if not isinstance(self.table, sa.TableClause):
            return {}
        columns = types.columns_of(self.connection, self.table)
        return {column.name.lower(): types.type_of(self.connection, column) for column in columns}

    def portions(self) -> Iterator[Columns]:
        return self.until_closed.enter_context(closing(self._portions()))

    def as_driver_gives(self, place: int) -> Load | None:
        family = self.types[place].family
        if family is Family.BITS and self.connection.dialect.driver == "mysqlconnector":
            return BitNumber.of
        if family is Family.INSTANT:
            return without_zone
        return None

    def _portions(self) -> Generator[Columns, None, None]:
        session = Session(self.connection)
        width = len(self.names)
        doubled_places = [place for place in range(width) if self._needs_second_form(place)]
        query = self.query.add_columns(*map(self._second_form, doubled_places))
        loaders = [self._loader(place, session) for place in range(width)]
        with session.in_unicode(), cursors.streamed(self.connection, query) as rows:
            for fetched in feeds.portions(rows):
                columns = [
                    map_non_null(load, values) if load else values
                    for values, load in zip(fetched[:width], loaders, strict=True)
                ]
                for place, second_forms in zip(doubled_places, fetched[width:], strict=True):
                    columns[place] = self._whole_values(place, columns[place], second_forms)
                yield columns

    def _needs_second_form(self, place: int) -> bool:
        # Nothing takes a column whose name is there twice, and that name may not be selected.
        has_unique_name = self.names.count(self.names[place]) == 1
        return self.codes[place] in _SECOND_FORM and has_unique_name

    def _second_form(self, place: int) -> Any:
        """Return the further column to select for the one at that place."""
        column = selected.expression(self.query, self._server_names, place)
        if isinstance(column, sa.Label):
            column = column.element
        untyped = sa.type_coerce(sa.Grouping(column), sa.types.NullType())
        in_second_form = _SECOND_FORM[self.codes[place]]
        return in_second_form(untyped).label(f"etlmanage_{place}")

    def _whole_values(
        self, place: int, shown: Sequence[Any], second_forms: Sequence[Any]
    ) -> list[Any]:
        """Make a column's exact values from those that the server shows and their second forms."""
        if self.codes[place] == type_codes.TIMESTAMP:
            return list(map(_instant, shown, second_forms))
        if self.codes[place] == type_codes.FLOAT:
            return map_non_null(shortest_single, second_forms)
        length = self.types[place].length or self._sizes[place] or 1
        return map_non_null(
            lambda bits: Bits.of(bits, max(length, bits.bit_length())), second_forms
        )

    def _loader(self, place: int, session: Session) -> Load | None:
        """Return the function that makes a value of what is fetched. None if it is one already."""
        if self.codes[place] == type_codes.CHAR and "PAD_CHAR_TO_FULL_LENGTH" in session.modes:
            return _without_padding
        family = self.types[place].family
        if family is Family.DATE:
            return partial(_load_date, date.fromisoformat)
        if family in (Family.TIMESTAMP, Family.INSTANT):
            return partial(_load_date, _parse_datetime)
        if family is Family.INTERVAL:
            return intervals.load
        if family is Family.JSON:
            return JsonText
        return None


def _load_date(parse: Load, text: str) -> Any:
    """Parse a date or timestamp. The zero date is NULL, and any other impossible day stays text."""
    try:
        return parse(text)
    except ValueError:
        is_zero = not text.strip("0-:. ")
        return None if is_zero else text


def _parse_datetime(text: str) -> datetime:
    # Python 3.10 reads only a fraction of three or six digits. With six, the text has 26 letters.
    return datetime.fromisoformat(text.ljust(26, "0") if "." in text else text)


def _instant(shown: datetime | None, unix_time: Any) -> datetime | None:
    """Give a TIMESTAMP the offset that the session shows it at."""
    if shown is None:
        return None
    in_utc = EPOCH + timedelta(seconds=int(unix_time), microseconds=shown.microsecond)
    return shown.replace(tzinfo=timezone(shown - in_utc))


def _without_padding(value: str | bytes) -> str | bytes:
    return value.rstrip(" ") if isinstance(value, str) else value
