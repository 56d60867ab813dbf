"""Checking the arguments of `job_instance`, before anything is recorded."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import TableClause

from etlmanage import callbacks, masking, values
from etlmanage.db import DatabaseSpec, Role, open_database
from etlmanage.errors import UsageError
from etlmanage.identity import Identity, identity_of
from etlmanage.increment.run import Output
from etlmanage.instance.ending import safe_text
from etlmanage.target.tables import table_names

_YES_NO = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
}


@dataclass(frozen=True, kw_only=True)
class Params:
    given: Mapping[str, Any]
    shown: str | None
    identity: Identity


def params_of(params: Mapping[str, Any] | None) -> Params:
    if params is not None and not isinstance(params, Mapping):
        raise UsageError(f"params= takes a dict, not a {type(params).__name__}. Try vars(args).")
    if not params:
        return Params(given={}, shown=None, identity=Identity(work=values.digest()))
    try:
        plain = values.plain(values.with_field_names(params))
        text = json.dumps(plain, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        found = {RecursionError: "a reference to itself", ValueError: "a huge number"}
        raise UsageError(
            f"params= holds {found.get(type(error), error)}, so two runs could not be compared by "
            "it. Use text, numbers, dates, lists and dicts."
        ) from None
    values.within(text, "params=", values.MAX_PARAMS)
    shown = json.dumps(masking.mask_params(plain), sort_keys=True)
    return Params(given=dict(params), shown=shown, identity=identity_of(plain))


def work_item_of(work_item: object) -> str | None:
    if work_item is None:
        return None
    text = values.key_text(work_item, "work_item")
    if masking.holds_password(text) or getattr(work_item, "password", None):
        raise UsageError(
            "work_item holds a password. It is stored and shown as it is, so name the item "
            "without that."
        )
    return values.checked_name(text, "work_item", values.MAX_WORK_ITEM)


def text_of(value: object, what: str, limit: int) -> str | None:
    return None if value is None else safe_text(values.within(str(value), what, limit), limit)


def check_flags(**flags: object) -> None:
    """Text from a setting or a command line would count as true, even "false"."""
    for name, value in flags.items():
        if value not in (True, False, None):
            raise UsageError(f"{name}= takes True or False, not {value!r}. Convert it first.")


def output_of(
    target: DatabaseSpec | None,
    tables: Iterable[str | TableClause],
    cleanup: Callable[[Any], object] | None,
    upserts: bool,
) -> Output:
    names = table_names(tables)
    if names and target is None:
        raise UsageError("tables= names tables of the target. Pass target= too, or use cleanup=.")
    if cleanup is not None:
        callbacks.require_plain(cleanup, "cleanup=")
    return Output(
        target=None if target is None else open_database(target, Role.TARGET),
        tables=names,
        cleanup=cleanup,
        upserts=bool(upserts),
    )


def wants_atomic(atomic: bool | None, output: Output) -> bool:
    if atomic and output.target is None:
        raise UsageError("atomic=True shares one transaction on the target. Pass target= too.")
    if atomic is not None:
        return atomic
    text = os.environ.get("ETLMANAGE_ATOMIC", "")
    if (said := _YES_NO.get(text.strip().lower())) is None:
        raise UsageError(f"ETLMANAGE_ATOMIC is {text!r}. Set it to 1 or 0.")
    return said and output.target is not None


def declaration(output: Output, expect_seconds: int | None) -> dict[str, Any]:
    """What commands need to know about the job while it is not running."""
    return {
        "clearing": output.clearing,
        "upserts": output.upserts,
        "tables": ", ".join(map(str, output.tables)) or None,
        "target": output.target and output.target.name,
        "expect_seconds": expect_seconds,
    }
