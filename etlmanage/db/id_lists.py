"""A condition on a list of ids of any length."""

from __future__ import annotations

from collections.abc import Iterable

from sqlalchemy import BigInteger, ColumnElement, bindparam


def among(column: ColumnElement[int], ids: Iterable[int]) -> ColumnElement[bool]:
    """The condition `column IN (ids)`, for any number of ids.

    They are written out, because there may be more than a statement may have parameters.
    """
    return column.in_(
        bindparam(None, sorted(ids), BigInteger, expanding=True, literal_execute=True)
    )
