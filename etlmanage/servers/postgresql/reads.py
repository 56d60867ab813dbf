"""Reading PostgreSQL. What a driver would change or fail on is fetched as the server's text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import compress
from operator import not_
from typing import Any

import psycopg
from psycopg.adapt import Transformer

from etlmanage.servers.inserts import each
from etlmanage.servers.postgresql import arrays
from etlmanage.servers.postgresql.types import Catalog, Native
from etlmanage.servers.reads import Reader
from etlmanage.values import documents
from etlmanage.values.exact import BitText, JsonText
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.temporal import intervals
from etlmanage.values.types import ColumnType, Family

Load = Callable[[Any], Any]

# The planner expects a thousand empty rows after each, and would compile the query for that.
_SETTINGS = (
    "SELECT set_config('DateStyle', 'ISO', true), set_config('IntervalStyle', 'postgres', true),"
    " set_config('extra_float_digits', '3', true), set_config('jit', 'off', true)"
)
_BY_DRIVER = (
    Family.BOOLEAN,
    Family.INTEGER,
    Family.DECIMAL,
    Family.FLOAT,
    Family.UUID,
    Family.BYTES,
)
_OF_ANY_SIZE = (Family.TEXT, Family.BYTES, Family.BITS, Family.JSON, Family.ARRAY, Family.OTHER)
_BEYOND_PYTHON = re.compile(
    r"infinity|BC|(?<![\d.])\d{5,}-|(?<!:)\b24:00|(?:0001-01-01|9999-12-31).*:\d\d[.\d]*[+-]"
)
_ORDINARY_YEAR = re.compile(r"[12]\d{3}-")
_SHORT = 64
"""Values of at most this length need not be measured."""
_PART = 4096
"""A row is followed by an empty one for each so many bytes that it has."""
_MOST_ROWS, _MOST_VALUES = 2000, 100_000


class PostgresReader(Reader):
    _has_settings = False

    def describe(self) -> None:
        with self.tried("SELECT * FROM ({}) q LIMIT 0") as (result, sql, parameters):
            self.sql, self.parameters = sql, parameters
            self.names = list(result.keys())
            self.codes = [column[1] for column in result.cursor.description]
            modifiers = _modifiers(result.cursor)
        self._catalog = Catalog(self.connection, self.codes)
        self.natives = list(map(self._catalog.native, self.codes, modifiers))
        self.types = list(map(self._catalog.type_of, self.natives))

    def _fix_settings(self) -> None:
        """Until the transaction ends, the text of a value is whole, and has one form."""
        if not self._has_settings:
            self.connection.exec_driver_sql(_SETTINGS).close()
            self._has_settings = True

    def portions(self) -> Iterator[Columns]:
        self._fix_settings()
        loaders = [
            self._from_driver(*column) for column in zip(self.natives, self.types, strict=True)
        ]
        size = min(_MOST_ROWS, _MOST_VALUES // len(self.names))
        streamed = {"stream_results": True, "max_row_buffer": size}
        result = self.connection.exec_driver_sql(self._padded(), self.parameters, streamed)
        self.until_closed.enter_context(result)
        while rows := result.fetchmany(size):
            *columns, parts = zip(*rows, strict=True)
            if any(parts):
                columns = [tuple(compress(values, map(not_, parts))) for values in columns]
            if columns[0]:
                pairs = zip(columns, loaders, strict=True)
                yield [each(load, values) if load else values for values, load in pairs]

    def as_driver_gives(self, place: int) -> Load | None:
        kind, native = self.types[place], self.natives[place]
        if kind.contains(Family.JSON):
            return documents.load_all
        if kind.family is Family.OTHER:
            return self._by_driver(native)
        if native.element and kind.contains(Family.OTHER):
            return partial(_in_lists, self._by_driver(self._catalog.native(native.element)))
        return None

    def _padded(self) -> str:
        """FETCH counts rows, not bytes. With empty rows after each large one, it bounds both."""
        names = [f"c{place}" for place in range(len(self.names))]
        columns = list(zip(names, self.types, strict=True))
        as_fetched = (f"{_as_fetched(name, kind)} AS {name}" for name, kind in columns)
        rows = f"SELECT {', '.join(as_fetched)} FROM ({self.sql}) q ({', '.join(names)}) OFFSET 0"
        sizes = [
            f"coalesce(octet_length({name})::bigint, 0)"
            for name, kind in columns
            if kind.family in _OF_ANY_SIZE and (kind.length is None or kind.length > _SHORT)
        ]
        if not sizes:
            return f"SELECT *, 0 FROM ({rows}) fetched"
        parts = f"generate_series(0, ({' + '.join(sizes)}) / {_PART})"
        first_only = (f"CASE WHEN part = 0 THEN {name} END" for name in names)
        return (
            f"SELECT {', '.join(first_only)}, part "
            f"FROM (SELECT *, {parts} AS part FROM ({rows}) fetched) padded"
        )

    def _from_driver(self, native: Native, kind: ColumnType) -> Load | None:
        if kind.family is Family.BYTES:
            return bytes  # psycopg2 gives a memoryview
        return None if kind.family in _BY_DRIVER else self._from_text(native, kind)

    def _from_text(self, native: Native, kind: ColumnType) -> Load | None:
        if native.element and kind.element:
            load = self._from_text(self._catalog.native(native.element), kind.element)
            return partial(arrays.parse, load=load or str)
        if kind.family in (Family.TEXT, Family.OTHER):
            return None
        own: dict[Family, Load] = {
            Family.JSON: JsonText,
            Family.BITS: BitText,
            Family.INTERVAL: intervals.load,
        }
        return own.get(kind.family) or self._by_driver(native)

    def _by_driver(self, native: Native) -> Load:
        """Its own loader for that type's text. What Python has no value for stays text."""
        self._fix_settings()  # which a loader of psycopg's goes by
        driver: Any = self.connection.connection.driver_connection
        if isinstance(driver, psycopg.Connection):
            loader = Transformer(driver).get_loader(native.oid, psycopg.pq.Format.TEXT)
            encoding = driver.info.encoding

            def load(text: str) -> Any:
                return loader.load(text.encode(encoding))
        else:
            load = partial(self.until_closed.enter_context(driver.cursor()).cast, native.oid)

        may_hold_times = native.name not in ("numeric", "uuid", "bytea")
        is_dated = native.name in ("date", "timestamp", "timestamptz")

        def exactly(text: str) -> Any:
            is_ordinary = is_dated and _ORDINARY_YEAR.match(text) and text[-1] != "C"
            if may_hold_times and not is_ordinary and _BEYOND_PYTHON.search(text):
                return text
            value = load(text)
            return bytes(value) if isinstance(value, memoryview) else value

        return exactly


def _as_fetched(column: str, kind: ColumnType) -> str:
    if kind.family in _BY_DRIVER:
        return column
    if kind.family is Family.TEXT and not kind.is_padded:
        return f"{column}::text"
    # A cast to text is not always the type's own text: it would take a CHAR's spaces off.
    return f"CASE WHEN num_nulls({column}) = 0 THEN concat({column}) END"


def _modifiers(cursor: Any) -> list[int]:
    if isinstance(cursor, psycopg.Cursor) and cursor.pgresult:
        return list(map(cursor.pgresult.fmod, range(len(cursor.description or ()))))
    # psycopg2 shows only that of a numeric, in two parts.
    digits = ((column.precision, column.scale) for column in cursor.description)
    return [(p << 16 | s) + 4 if p and p <= 1000 else -1 for p, s in digits]


def _in_lists(load: Load, value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return each(lambda item: _in_lists(load, item) if isinstance(item, list) else load(item), value)
