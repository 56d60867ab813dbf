"""A table's columns: what each holds, and how its values pass the driver unchanged."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.types import NullType, TypeEngine

from etlmanage.model.frozen import frozen
from etlmanage.servers.inserts import Field
from etlmanage.servers.reflected import type_of
from etlmanage.values.types import ColumnType, Family

Change = Callable[[Any], Any]


def unchanged(value: Any) -> Any:
    return value


@frozen
class Transfer:
    """How a column's values, other than NULL, go to the server and come back."""

    typed_as: TypeEngine[Any] = sa.types.NULLTYPE
    """SQLAlchemy's type for the parameter. Without one, the driver gets the value as it is."""
    to_driver: Change = unchanged
    """Applied in Python to each value that is sent."""
    from_parameter: Change = unchanged
    """Wraps the parameter in the SQL that makes the column's value of it."""
    to_result: Change = unchanged
    """Wraps the column in the SQL that is fetched in its place."""
    from_driver: Change = unchanged
    """Applied in Python to each value that is fetched."""


class Transferred(sa.TypeDecorator[Any]):
    """The type by which SQLAlchemy follows a Transfer. A query applies `to_result` by itself."""

    impl: Any = NullType
    cache_ok = True

    def __init__(self, transfer: Transfer) -> None:
        self.impl = transfer.typed_as
        self.transfer = transfer

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> Any:
        return None if value is None else self.transfer.to_driver(value)

    def bind_expression(self, bindparam: sa.BindParameter[Any]) -> Any:
        return self.transfer.from_parameter(bindparam)


class TableColumns:
    """A table's columns as reflection describes them. A subclass adds what else is known."""

    def __init__(self, connection: sa.Connection, table: sa.TableClause) -> None:
        self.connection = connection
        self.table = table
        self.reflected = self.reflect()

    def reflect(self) -> list[Any]:
        return sa.inspect(self.connection).get_columns(self.table.name, self.table.schema)

    def fields(self) -> list[Field]:
        key = sa.inspect(self.connection).get_pk_constraint(self.table.name, self.table.schema)
        return [
            Field(
                name=column["name"],
                type=self.type_of(column),
                native=column["type"],
                is_key=column["name"] in key["constrained_columns"],
                is_required=not column["nullable"],
                is_computed="computed" in column,
            )
            for column in self.reflected
        ]

    def type_of(self, column: Any) -> ColumnType:
        """Describe an item of `reflected`."""
        return type_of(column["type"])

    def transfer(self, kind: ColumnType, native: TypeEngine[Any]) -> Transfer:
        """Choose how a column's values pass the driver.

        SQLAlchemy's own types would encode a document twice, and may make a number a float.
        """
        if kind.family is Family.DECIMAL and not self.connection.dialect.supports_native_decimal:
            return Transfer(to_driver="{:f}".format)
        if kind.family in (Family.DECIMAL, Family.FLOAT) or kind.labels is not None:
            return Transfer()
        if kind.family in (Family.JSON, Family.UUID):
            return Transfer(to_driver=str)
        if kind.family is Family.INTERVAL:
            return Transfer(typed_as=native, to_driver=_without_subclass)
        return Transfer(typed_as=native)


def _without_subclass(span: timedelta | str) -> timedelta | str:
    """Make a plain timedelta. A driver may choose by the exact class how it sends a value."""
    return span + timedelta(0) if isinstance(span, timedelta) else span
