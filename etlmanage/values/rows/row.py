"""A row as `read()` gives it to a script."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

from etlmanage.errors import UsageError
from etlmanage.values.types import SourceColumns

_DICT_METHODS = frozenset(name for name in dir(dict) if not name.startswith("_"))


class Row(dict[str, Any]):
    """A dict whose keys can also be read as attributes."""

    __slots__ = ("__documents__", "__source_columns__")
    __source_columns__: SourceColumns
    __documents__: dict[str, Any] | None
    """The source's own text of its JSON. None in the row may be a document's `null`."""

    def __setitem__(self, name: str, value: Any) -> None:
        """Set a value, which then no longer stands for the source's text of a document."""
        super().__setitem__(name, value)
        if documents := getattr(self, "__documents__", None):
            self.__documents__ = {other: text for other, text in documents.items() if other != name}

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The row has no column {name!r}. It has: {', '.join(self)}.")
        return self[name]


def row_class(columns: Iterable[str]) -> type[Row]:
    """The class for rows with these columns. It refuses an attribute that has two meanings."""
    ambiguous = _DICT_METHODS.intersection(columns)
    return _class_refusing(ambiguous) if ambiguous else Row


@cache
def _class_refusing(ambiguous: frozenset[str]) -> type[Row]:
    """Make a subclass of Row in which these methods of a dict are refused as attributes."""

    def reduce(row: Row) -> tuple[Any, ...]:
        slots = {name: getattr(row, name) for name in Row.__slots__ if hasattr(row, name)}
        return _unpickle, (ambiguous, {**row}), (None, slots)

    refusals = {name: _refusing_property(name) for name in ambiguous}
    return type("Row", (Row,), {"__slots__": (), "__reduce__": reduce, **refusals})


def _refusing_property(name: str) -> property:
    def get(row: Row) -> Any:
        if name in row:
            raise UsageError(
                f"The row has a column {name!r}, and a dict has a method of that name, so "
                f"row.{name} could mean either. For the column, write row[{name!r}]. For the "
                "method, or for a library that calls it, make a plain dict first: {**row}."
            )
        return getattr(super(Row, row), name)

    return property(get)


def _unpickle(ambiguous: frozenset[str], values: dict[str, Any]) -> Row:
    return _class_refusing(ambiguous)(values)
