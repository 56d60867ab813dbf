"""Checking the arguments of `job_instance`, before anything is recorded."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping
from datetime import tzinfo
from typing import Any, NoReturn

from sqlalchemy import TableClause

from etlmanage.errors import UsageError
from etlmanage.model import encoding
from etlmanage.model.identity import Identity, identity_of
from etlmanage.model.limits import MAX_PARAMS, MAX_WORK_ITEM, checked_name, within
from etlmanage.model.masks import with_field_names
from etlmanage.model.records import ExpectedRows, RowBound
from etlmanage.secrets import masking
from etlmanage.secrets.error_text import safe_text
from etlmanage.targets.base import TableName, Target

_NO_PARAMS = Identity(work=encoding.digest())
_YES_NO = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


def params_of(params: Mapping[str, Any] | None) -> tuple[str | None, Identity]:
    """As they may be stored and shown, and the work that they name."""
    if params is not None and not isinstance(params, Mapping):
        raise UsageError(f"params= takes a dict, not a {type(params).__name__}. Try vars(args).")
    if not params:
        return None, _NO_PARAMS
    try:
        plain = encoding.plain(with_field_names(params))
        text = json.dumps(plain, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        found = {RecursionError: "a reference to itself", ValueError: "a huge number"}
        raise UsageError(
            f"params= holds {found.get(type(error), error)}, so two runs could not be compared by "
            "it. Use text, numbers, dates, lists and dicts."
        ) from None
    within(text, "params=", MAX_PARAMS)
    # JSON has no NaN or Infinity, so they are shown as text.
    shown = json.loads(json.dumps(masking.mask_params(plain)), parse_constant=str)
    return json.dumps(shown, sort_keys=True), identity_of(plain)


def work_item_of(work_item: object) -> str | None:
    if work_item is None:
        return None
    text = encoding.key_text(work_item, "work_item")
    if masking.holds_password(text) or getattr(work_item, "password", None):
        raise UsageError(
            "work_item holds a password. It is stored and shown as it is, so name the item "
            "without that."
        )
    return checked_name(text, "work_item", MAX_WORK_ITEM)


def text_of(value: object, what: str, limit: int) -> str | None:
    return None if value is None else safe_text(within(str(value), what, limit), limit)


def check_flags(**flags: object) -> None:
    """Text from a setting or a command line would count as true, even "false"."""
    for name, value in flags.items():
        if value not in (True, False, None):
            raise UsageError(f"{name}= takes True or False, not {value!r}. Convert it first.")


def table_names(tables: Iterable[str | TableClause] | str | TableClause) -> tuple[TableName, ...]:
    is_one = isinstance(tables, str) or not isinstance(tables, Iterable)
    given: Any = [tables] if is_one else tables
    names = []
    for one in given:
        if isinstance(one, TableClause):
            names.append(TableName(one.schema and str(one.schema), str(one.name)))
        elif isinstance(one, str):
            names.append(TableName.parse(checked_name(one, "A name in tables=")))
        else:
            raise UsageError(
                f'tables= takes names or SQLAlchemy tables, not {one!r}. Write tables=["orders"]; '
                "for an ORM class, pass its __table__."
            )
    return tuple(dict.fromkeys(names))


def among(tables: tuple[TableName, ...], transient: Any) -> tuple[TableName, ...]:
    known = {str(one).lower(): one for one in tables}
    names = [str(one) for one in table_names(transient)]
    for name in (one for one in names if one.lower() not in known):
        raise UsageError(
            f"transient= names {name}, which is not in tables= or keys=. Add it there."
        )
    return tuple(known[one.lower()] for one in names)


def table_keys(keys: Mapping[Any, Any] | None) -> dict[TableName, tuple[str, ...]]:
    form = 'Write keys={"orders": "id", "lines": ("order_id", "n")}.'
    if not isinstance(keys or {}, Mapping):
        raise UsageError(f"keys= takes a dict, not a {type(keys).__name__}. {form}")
    found = {}
    for table, key in (keys or {}).items():
        parts = key if isinstance(key, Iterable) and not isinstance(key, str) else [key]
        names = tuple(getattr(one, "name", one) for one in parts)
        if not names or not all(isinstance(one, str) and one for one in names):
            raise UsageError(f"The key of {table} must be one or more columns, not {key!r}. {form}")
        found[table_names(table)[0]] = tuple(dict.fromkeys(map(str, names)))
    return found


def wants_atomic(atomic: bool | None, target: Target) -> bool:
    if atomic is not None:
        return atomic
    text = os.environ.get("ETLMANAGE_ATOMIC", "")
    if (said := _YES_NO.get(text.strip().lower())) is None:
        raise UsageError(f"ETLMANAGE_ATOMIC is {text!r}. Set it to 1 or 0.")
    return said and target.promises.receipts


def expected_rows(given: object) -> ExpectedRows:
    def refuse(why: str) -> NoReturn:
        raise UsageError(
            f"expect_rows={given!r} {why}. Give (low, high), each None, a number, or a multiple of "
            'the usual: (1, None), (1000, 50_000) or ("0.2x", "5x").'
        )

    def bound(one: object) -> RowBound | None:
        text = re.sub(r"[\s_]", "", str(one)).lower()
        if one is None:
            return None
        if not (found := re.fullmatch(r"(\d+\.?\d*|\.\d+)(x?)", text)):
            refuse(f"has {one!r} as a bound")
        return RowBound(float(found[1]), bool(found[2]))

    if not isinstance(given, (tuple, list)) or len(given) != 2:
        refuse("is no pair")
    low, high = map(bound, given)
    if low and low.is_multiple and low.number > 1:
        refuse(f'makes a usual run too small: "{1 / low.number:.2g}x" is that many times fewer')
    if high and high.is_multiple and high.number < 1:
        refuse("makes a usual run too large")
    if low and high and low.is_multiple == high.is_multiple and low.number > high.number:
        refuse("has its low above its high")
    return low, high


def zone(given: str | tzinfo | None) -> tzinfo | None:
    if given is None:
        return None
    from etlmanage.model.times import parse_zone

    return parse_zone(given)
