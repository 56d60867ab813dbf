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
from etlmanage.model.limits import MAX_PARAMS, MAX_WORK_ITEM, checked_length, checked_name
from etlmanage.model.masks import with_field_names
from etlmanage.model.records import ExpectedRows, RowBound
from etlmanage.secrets import masking
from etlmanage.secrets.error_text import safe_text
from etlmanage.targets.base import Target
from etlmanage.targets.table_names import TableName

_NO_PARAMS = Identity(work=encoding.digest())
_YES_NO = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


def params_of(params: Mapping[str, Any] | None) -> tuple[str | None, Identity]:
    """The params as masked JSON, fit to store and show, and the work that they name."""
    if params is not None and not isinstance(params, Mapping):
        raise UsageError(f"params= takes a dict, not a {type(params).__name__}. Try vars(args).")
    if not params:
        return None, _NO_PARAMS
    try:
        plain = encoding.plain(with_field_names(params))
        text = json.dumps(plain, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        culprits = {RecursionError: "a reference to itself", ValueError: "a huge number"}
        raise UsageError(
            f"params= holds {culprits.get(type(error), error)}, so two runs could not be compared "
            "by it. Use text, numbers, dates, lists and dicts."
        ) from None
    checked_length(text, "params=", MAX_PARAMS)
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
    """The value as masked text. Raises UsageError if that is longer than `limit`."""
    if value is None:
        return None
    return safe_text(checked_length(str(value), what, limit), limit)


def check_flags(**flags: object) -> None:
    """Refuse a flag that is no truth value: text would count as true, even "false"."""
    for name, value in flags.items():
        if value not in (True, False, None):
            raise UsageError(f"{name}= takes True or False, not {value!r}. Convert it first.")


def check_share(max_share: object) -> None:
    if not isinstance(max_share, (int, float)) or not 0 <= max_share <= 1:
        raise UsageError(f"max_share is a share from 0 to 1, such as 0.5, not {max_share!r}.")


def table_names(tables: Iterable[str | TableClause] | str | TableClause) -> tuple[TableName, ...]:
    is_single = isinstance(tables, str) or not isinstance(tables, Iterable)
    given: Any = [tables] if is_single else tables
    return tuple(dict.fromkeys(map(_table_name, given)))


def _table_name(table: object) -> TableName:
    if isinstance(table, TableClause):
        schema = None if table.schema is None else str(table.schema)
        return TableName(schema=schema, name=str(table.name))
    if isinstance(table, str):
        return TableName.parse(checked_name(table, "A name in tables="))
    raise UsageError(
        f'tables= takes names or SQLAlchemy tables, not {table!r}. Write tables=["orders"]; '
        "for an ORM class, pass its __table__."
    )


def transient_tables(tables: tuple[TableName, ...], transient: Any) -> tuple[TableName, ...]:
    """The declared tables that `transient` names, whatever their case."""
    declared = {str(table).lower(): table for table in tables}
    chosen = []
    for name in map(str, table_names(transient)):
        if name.lower() not in declared:
            raise UsageError(
                f"transient= names {name}, which is not in tables= or keys=. Add it there."
            )
        chosen.append(declared[name.lower()])
    return tuple(chosen)


def table_keys(keys: Mapping[Any, Any] | None) -> dict[TableName, tuple[str, ...]]:
    if not keys:
        return {}
    advice = 'Write keys={"orders": "id", "lines": ("order_id", "n")}.'
    if not isinstance(keys, Mapping):
        raise UsageError(f"keys= takes a dict, not a {type(keys).__name__}. {advice}")
    key_by_table = {}
    for table, key in keys.items():
        columns = key if isinstance(key, Iterable) and not isinstance(key, str) else [key]
        names = [getattr(column, "name", column) for column in columns]
        if not names or not all(isinstance(name, str) and name for name in names):
            raise UsageError(
                f"The key of {table} must be one or more columns, not {key!r}. {advice}"
            )
        key_by_table[table_names(table)[0]] = tuple(dict.fromkeys(map(str, names)))
    return key_by_table


def wants_atomic(atomic: bool | None, target: Target) -> bool:
    """The script's `atomic`, or else ETLMANAGE_ATOMIC, which is for jobs with a target."""
    if atomic is not None:
        return atomic
    text = os.environ.get("ETLMANAGE_ATOMIC", "")
    setting = _YES_NO.get(text.strip().lower())
    if setting is None:
        raise UsageError(f"ETLMANAGE_ATOMIC is {text!r}. Set it to 1 or 0.")
    return setting and target.promises.receipts


def expected_rows(given: object) -> ExpectedRows:
    def refuse(why: str) -> NoReturn:
        raise UsageError(
            f"expect_rows={given!r} {why}. Give (low, high), each None, a number, or a multiple of "
            'the usual: (1, None), (1000, 50_000) or ("0.2x", "5x").'
        )

    def parse_bound(bound: object) -> RowBound | None:
        if bound is None:
            return None
        text = re.sub(r"[\s_]", "", str(bound)).lower()
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+)(x?)", text)
        if not match:
            refuse(f"has {bound!r} as a bound")
        return RowBound(number=float(match[1]), is_multiple=bool(match[2]))

    if not isinstance(given, (tuple, list)) or len(given) != 2:
        refuse("is no pair")
    low, high = map(parse_bound, given)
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
