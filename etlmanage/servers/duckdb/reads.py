"""Reading DuckDB. What its driver would change is fetched as text."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, timezone, tzinfo
from functools import cached_property, partial
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from etlmanage.model.frozen import frozen
from etlmanage.servers.duckdb import types
from etlmanage.servers.inserts import map_non_null
from etlmanage.servers.reads import FROM_CURSOR, Reader
from etlmanage.values import documents
from etlmanage.values.exact import BitText, JsonText, as_mapping
from etlmanage.values.rows import feeds
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.temporal import intervals, moments, ticks
from etlmanage.values.temporal.moments import Moment
from etlmanage.values.types import SINGLE, ColumnType, Family

Load = Callable[[Any], Any]


@frozen
class _Fetch:
    """How to get a column's exact values: what to select, and how to load what comes."""

    sql: str
    load: Load | None = None
    """Applied to each value other than NULL. None if the values are right as they come."""

    def value(self, fetched: Any) -> Any:
        return fetched if fetched is None or self.load is None else self.load(fetched)


class DuckReader(Reader):
    def describe(self) -> None:
        with self.execute_wrapped("DESCRIBE {}") as (result, self._sql, self._parameters):
            described = result.cursor.fetchall()
        self.names = [name for name, *_ in described]
        self._natives = [types.parsed(self.connection, sql) for _, sql, *_ in described]
        self.types = list(map(types.type_of, self._natives))
        # The dialect would load a document by its code, and lose digits.
        self.codes = [None if str(native) == "JSON" else native for native in self._natives]

    def portions(self) -> Iterator[Columns]:
        names = [f"c{place}" for place in range(len(self.names))]
        fetches = list(map(self._fetch, names, self._natives))
        selected = ", ".join(fetch.sql for fetch in fetches)
        query = f"SELECT {selected} FROM ({self._sql}) q ({', '.join(names)})"
        result = self.connection.exec_driver_sql(query, self._parameters, FROM_CURSOR)
        self.until_closed.enter_context(result)
        for columns in feeds.portions(iter(result.cursor.fetchone, None)):
            pairs = zip(columns, fetches, strict=True)
            yield [
                map_non_null(fetch.load, values) if fetch.load else values
                for values, fetch in pairs
            ]

    def as_driver_gives(self, place: int) -> Load | None:
        kind = self.types[place]
        if kind.family is Family.JSON:
            return documents.load_all
        if kind.family is Family.INSTANT:
            return partial(_in_named_zone, self._zone)
        if kind.family is Family.ARRAY and kind.length:
            return tuple
        return None

    def _fetch(self, sql: str, native: Any) -> _Fetch:
        """How to get the values of that expression."""
        kind = types.type_of(native)
        if kind.parts or native.id == "union":
            return self._fetch_nested(sql, native, kind)
        if kind.family is Family.INSTANT:
            return _Fetch(sql=text_in_utc(sql, kind), load=partial(_load_instant, self._zone))
        load = _text_loader(kind)
        return _Fetch(sql=f"{sql}::VARCHAR", load=load) if load else _Fetch(sql=sql)

    def _fetch_nested(self, sql: str, native: Any, kind: ColumnType) -> _Fetch:
        # The loop variable must differ from that of a list inside, whose type has a shorter name.
        item = f"item{len(str(native))}"
        if kind.family is Family.ARRAY:
            element = self._fetch(item, native.children[0][1])
            elements = f"[{element.sql} FOR {item} IN {sql}]"
            return _Fetch(sql=elements, load=partial(_load_list, element))
        if kind.family is Family.MAP:
            entry = self._fetch_members(item, dict(native.children), "struct_extract")
            entries = f"[{_packed(item, entry)} FOR {item} IN map_entries({sql})]"
            return _Fetch(sql=entries, load=partial(_load_map, entry))
        if kind.family is Family.STRUCT:
            fields = self._fetch_members(sql, dict(native.children), "struct_extract")
            return _Fetch(sql=_packed(sql, fields), load=partial(_load_struct, fields))
        _tag, *alternatives = native.children
        members = self._fetch_members(sql, dict(alternatives), "union_extract")
        return _Fetch(sql=_packed(sql, members), load=partial(_load_union, members))

    def _fetch_members(self, sql: str, natives: dict[str, Any], extract: str) -> dict[str, _Fetch]:
        """How to get each member of a struct or union. `extract` is the SQL function for that."""
        fetches = {}
        for name, native in natives.items():
            escaped = name.replace("'", "''")
            fetches[name] = self._fetch(f"{extract}({sql}, '{escaped}')", native)
        return fetches

    @cached_property
    def _zone(self) -> tzinfo:
        """The session's zone, in which the driver would give an instant."""
        name = self.connection.exec_driver_sql("SELECT current_setting('TimeZone')").scalar()
        try:
            return ZoneInfo(str(name))
        except (ZoneInfoNotFoundError, ValueError):
            return timezone.utc


def _text_loader(kind: ColumnType) -> Load | None:
    """What loads such a value from its text. None if the driver gives it exactly."""
    if kind.family is Family.FLOAT and kind.precision == SINGLE:
        return float
    if kind.family is Family.INTEGER and kind.high is None:
        return int
    return _FROM_TEXT.get(kind.family)


def text_in_utc(sql: str, kind: ColumnType) -> str:
    """SQL for an instant's text in UTC. Its own follows the session's zone and calendar."""
    naive = f"make_timestamp(epoch_us({sql}))"
    if kind.scale == 9:
        naive = f"make_timestamp_ns(epoch_ns({sql}))"
    is_infinite = f"{sql} IN ('infinity', '-infinity')"
    return f"CASE WHEN {is_infinite} THEN {sql}::VARCHAR ELSE {naive}::VARCHAR || '+00:00' END"


def _packed(sql: str, members: dict[str, _Fetch]) -> str:
    """SQL for a struct of these members, or NULL where the value of `sql` is."""
    named = (f"m{place} := {fetch.sql}" for place, fetch in enumerate(members.values()))
    return f"CASE WHEN {sql} IS NOT NULL THEN struct_pack({', '.join(named)}) END"


def _load_list(element: _Fetch, items: list[Any]) -> list[Any]:
    return list(map(element.value, items))


def _load_struct(fields: dict[str, _Fetch], fetched: dict[str, Any]) -> dict[str, Any]:
    pairs = zip(fields.items(), fetched.values(), strict=True)
    return {name: fetch.value(value) for (name, fetch), value in pairs}


def _load_map(entry: dict[str, _Fetch], fetched: list[dict[str, Any]]) -> Any:
    pairs = (_load_struct(entry, pair).values() for pair in fetched)
    return as_mapping([(key, item) for key, item in pairs])


def _load_union(members: dict[str, _Fetch], fetched: dict[str, Any]) -> Any:
    for value in _load_struct(members, fetched).values():
        if value is not None:
            return value
    return None


def _load_date(text: str) -> date | str:
    try:
        return date.fromisoformat(text)
    except ValueError:
        return types.with_era_last(text)


def _load_timestamp(text: str) -> datetime | str:
    has_nanoseconds = len(text.removesuffix("+00:00")) > len("2025-01-01 00:00:00.000000")
    if not has_nanoseconds:
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            pass
    moment = Moment.parse(types.with_era_last(text))
    return moment.as_datetime() if moment else text


def _load_instant(zone: tzinfo, text: str) -> datetime | str:
    return ticks.in_zone(_load_timestamp(text), zone)


def _in_named_zone(zone: tzinfo, instant: Any) -> Any:
    """Give an instant the zone itself in place of its offset, as a script computes with it."""
    with suppress(OverflowError):
        if type(instant) is datetime:
            return instant.astimezone(zone)
    return instant


def _load_time(text: str) -> Any:
    moment = Moment.parse(f"1970-01-01 {text}")
    if moment is None or moment.nanosecond:
        return text
    return moments.time_of_day(moment.microseconds, moment.offset)


_FROM_TEXT: dict[Family, Load] = {
    Family.JSON: JsonText,
    Family.BITS: BitText,
    Family.DATE: _load_date,
    Family.TIMESTAMP: _load_timestamp,
    Family.TIME: _load_time,
    Family.TIME_WITH_ZONE: _load_time,
    Family.INTERVAL: intervals.load,
}
