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

from etlmanage.servers.inserts import map_non_null
from etlmanage.servers.postgresql import arrays, modifiers
from etlmanage.servers.postgresql.types import Catalog, NativeType
from etlmanage.servers.reads import Reader
from etlmanage.values import documents
from etlmanage.values.exact import BitText, JsonText
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.temporal import intervals
from etlmanage.values.types import ColumnType, Family

Load = Callable[[Any], Any]

# JIT is off because the planner expects a thousand padding rows after each real one, and would
# compile the query for that.
_SETTINGS = (
    "SELECT set_config('DateStyle', 'ISO', true), set_config('IntervalStyle', 'postgres', true),"
    " set_config('extra_float_digits', '3', true), set_config('jit', 'off', true)"
)
# The driver loads these without loss. All others are fetched as text.
_LOADED_BY_DRIVER = (
    Family.BOOLEAN,
    Family.INTEGER,
    Family.DECIMAL,
    Family.FLOAT,
    Family.UUID,
    Family.BYTES,
)
_OF_ANY_SIZE = (Family.TEXT, Family.BYTES, Family.BITS, Family.JSON, Family.ARRAY, Family.OTHER)
# The text of a time for which Python has no value, or may have none in another zone.
_BEYOND_PYTHON = re.compile(
    r"infinity|BC|(?<![\d.])\d{5,}-|(?<!:)\b24:00|(?:0001-01-01|9999-12-31).*:\d\d[.\d]*[+-]"
)
_ORDINARY_YEAR = re.compile(r"[12]\d{3}-")
_LOAD_BY_FAMILY: dict[Family, Load] = {
    Family.JSON: JsonText,
    Family.BITS: BitText,
    Family.INTERVAL: intervals.load,
}

_SHORT_LENGTH = 64
"""Values of at most this length need not be measured."""
_BYTES_PER_PADDING_ROW = 4096
"""A row is followed by an empty one for each so many bytes that it has."""
_MOST_ROWS_PER_FETCH = 2000
_MOST_VALUES_PER_FETCH = 100_000


class PostgresReader(Reader):
    sql: str
    parameters: Any
    """The query as the driver takes it."""
    natives: list[NativeType]
    _has_settings = False

    def describe(self) -> None:
        with self.execute_wrapped("SELECT * FROM ({}) q LIMIT 0") as (result, sql, parameters):
            self.sql = sql
            self.parameters = parameters
            self.names = list(map(str, result.keys()))
            self.codes = [column[1] for column in result.cursor.description]
            type_modifiers = _type_modifiers(result.cursor)
        self._catalog = Catalog(self.connection, self.codes)
        self.natives = list(map(self._catalog.native, self.codes, type_modifiers))
        self.types = [self._catalog.type_of(native) for native in self.natives]

    def portions(self) -> Iterator[Columns]:
        self.fix_settings()
        loaders = [
            self._fetched_loader(native, kind)
            for native, kind in zip(self.natives, self.types, strict=True)
        ]
        fetch_size = min(_MOST_ROWS_PER_FETCH, _MOST_VALUES_PER_FETCH // len(self.names))
        result = self.connection.exec_driver_sql(
            self._padded_query(),
            self.parameters,
            execution_options={"stream_results": True, "max_row_buffer": fetch_size},
        )
        self.until_closed.enter_context(result)
        while rows := result.fetchmany(fetch_size):
            *columns, padding_numbers = zip(*rows, strict=True)
            if any(padding_numbers):
                is_real_row = list(map(not_, padding_numbers))
                columns = [tuple(compress(values, is_real_row)) for values in columns]
            if columns[0]:
                yield [
                    map_non_null(load, values) if load else values
                    for values, load in zip(columns, loaders, strict=True)
                ]

    def as_driver_gives(self, place: int) -> Load | None:
        kind = self.types[place]
        native = self.natives[place]
        if kind.contains(Family.JSON):
            return documents.load_all
        if kind.family is Family.OTHER:
            return self._drivers_loader(native)
        if native.element_oid and kind.contains(Family.OTHER):
            element = self._catalog.native(native.element_oid)
            return partial(_load_elements, self._drivers_loader(element))
        return None

    def fix_settings(self) -> None:
        """Make the text of every value whole and of one form, until the transaction ends."""
        if not self._has_settings:
            self.connection.exec_driver_sql(_SETTINGS).close()
            self._has_settings = True

    def _padded_query(self) -> str:
        """Return SQL for the rows, in which each large row is followed by empty padding rows.

        FETCH counts rows, not bytes. With the padding it bounds both. A last column is added, which
        is 0 in a real row and numbers the padding rows after it.
        """
        aliases = [f"c{place}" for place in range(len(self.names))]
        columns = list(zip(aliases, self.types, strict=True))
        selected = ", ".join(f"{as_fetched(alias, kind)} AS {alias}" for alias, kind in columns)
        rows = f"SELECT {selected} FROM ({self.sql}) q ({', '.join(aliases)}) OFFSET 0"
        sizes = [
            f"coalesce(octet_length({alias})::bigint, 0)"
            for alias, kind in columns
            if _may_be_large(kind)
        ]
        if not sizes:
            return f"SELECT *, 0 FROM ({rows}) fetched"
        numbers = f"generate_series(0, ({' + '.join(sizes)}) / {_BYTES_PER_PADDING_ROW})"
        in_real_row_only = ", ".join(f"CASE WHEN part = 0 THEN {alias} END" for alias in aliases)
        return (
            f"SELECT {in_real_row_only}, part "
            f"FROM (SELECT *, {numbers} AS part FROM ({rows}) fetched) padded"
        )

    def _fetched_loader(self, native: NativeType, kind: ColumnType) -> Load | None:
        """Return the function that makes a value of what is fetched. None if it is one already."""
        if kind.family is Family.BYTES:
            return bytes  # psycopg2 gives a memoryview
        if kind.family in _LOADED_BY_DRIVER:
            return None
        return self._text_loader(native, kind)

    def _text_loader(self, native: NativeType, kind: ColumnType) -> Load | None:
        """Return the function that makes a value of the server's text. None if it stays text."""
        if native.element_oid and kind.element:
            load_element = self._text_loader(self._catalog.native(native.element_oid), kind.element)
            return partial(arrays.parse, load=load_element or str)
        if kind.family in (Family.TEXT, Family.OTHER):
            return None
        return _LOAD_BY_FAMILY.get(kind.family) or self._drivers_loader(native)

    def _drivers_loader(self, native: NativeType) -> Load:
        """Return the driver's loader for a type's text. What Python has no value for stays text."""
        load = self._unchecked_loader(native.oid)
        may_hold_times = native.name not in ("numeric", "uuid", "bytea")
        begins_with_year = native.name in ("date", "timestamp", "timestamptz")

        def load_exactly(text: str) -> Any:
            # A quick test spares most dates the search. Only "BC" ends in "C".
            is_ordinary = begins_with_year and _ORDINARY_YEAR.match(text) and text[-1] != "C"
            if may_hold_times and not is_ordinary and _BEYOND_PYTHON.search(text):
                return text
            value = load(text)
            return bytes(value) if isinstance(value, memoryview) else value

        return load_exactly

    def _unchecked_loader(self, oid: int) -> Load:
        self.fix_settings()  # which a loader of psycopg's goes by
        driver: Any = self.connection.connection.driver_connection
        if not isinstance(driver, psycopg.Connection):  # psycopg2
            cursor = self.until_closed.enter_context(driver.cursor())
            return partial(cursor.cast, oid)
        loader = Transformer(driver).get_loader(oid, psycopg.pq.Format.TEXT)
        encoding = driver.info.encoding
        return lambda text: loader.load(text.encode(encoding))


def _may_be_large(kind: ColumnType) -> bool:
    return kind.family in _OF_ANY_SIZE and (kind.length is None or kind.length > _SHORT_LENGTH)


def as_fetched(column: str, kind: ColumnType) -> str:
    """Return SQL for a column in the form in which it is fetched."""
    if kind.family in _LOADED_BY_DRIVER:
        return column
    if kind.family is Family.TEXT and not kind.is_padded:
        return f"{column}::text"
    # A cast to text is not always the type's own text: it would take a CHAR's spaces off.
    return f"CASE WHEN num_nulls({column}) = 0 THEN concat({column}) END"


def _type_modifiers(cursor: Any) -> list[int]:
    """List the type modifier of each column of the cursor's result."""
    if isinstance(cursor, psycopg.Cursor) and cursor.pgresult:
        width = len(cursor.description or ())
        return [cursor.pgresult.fmod(place) for place in range(width)]
    return [_psycopg2_modifier(column) for column in cursor.description]


def _psycopg2_modifier(column: Any) -> int:
    """Put a column's modifier together again. psycopg2 shows only a numeric's, in two parts."""
    if column.precision and column.precision <= 1000:  # the most that can be declared
        return modifiers.of_numeric(column.precision, column.scale)
    return modifiers.NO_MODIFIER


def _load_elements(load: Load, array: Any) -> Any:
    """Apply `load` to each element of nested lists. An array that has stayed text is left so."""
    if not isinstance(array, list):
        return array

    def load_item(item: Any) -> Any:
        return _load_elements(load, item) if isinstance(item, list) else load(item)

    return map_non_null(load_item, array)
