"""Between rows and the parts of records that the ledger and the receipts have in common."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from datetime import datetime
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, bindparam

from etlmanage.model.evidence import Evidence
from etlmanage.model.records import (
    STANDARD_COUNTS,
    Bound,
    Counts,
    Piece,
    Progress,
    Receipt,
    bound_text,
)
from etlmanage.secrets.masking import shown_if_other

Values = dict[str, Any]

_NOT_AS_IS = ("start", "end", "stem", "last_row")
_PIECE = [field.name for field in fields(Piece) if field.name not in _NOT_AS_IS]
_PROGRESS = [field.name for field in fields(Progress) if field.name not in ("counts", "evidence")]
_FACTS = ""
"""Among a receipt's counters, the key of the facts that have no column. No count has this name.

A new column in the target would need a DBA.
"""
_WAS_NAMED = "source_was_named"
_RETIRED_BY_0_2 = re.compile(r"(.*) \(until reset \d+\)")


def read_bound(text: str | None) -> Bound | None:
    if text is None:
        return None
    return datetime.fromisoformat(text) if "T" in text else int(text)


def typed_bound(suffix: str, bound: Bound | None) -> Values:
    """The bound under `time_<suffix>` or `offset_<suffix>`, whichever fits."""
    if bound is None:
        return {}
    return {f"{'time' if isinstance(bound, datetime) else 'offset'}_{suffix}": bound}


def read_piece(row: Mapping[Any, Any]) -> Piece:
    return Piece(
        start=read_bound(row["range_start"]),
        end=read_bound(row["range_end"]),
        **{name: row[name] for name in _PIECE},
    )


def piece_values(piece: Piece) -> Values:
    """Only the columns that this kind of piece fills, which keeps statements short."""
    values = {name: value for name in _PIECE if (value := getattr(piece, name)) is not None}
    if piece.start is not None and piece.end is not None:
        values.update(range_start=bound_text(piece.start), range_end=bound_text(piece.end))
    if hidden := shown_if_other(piece.item_key):
        values.update(item_key=hidden, item_json=piece.item_json or json.dumps(piece.item_key))
    if piece.file_path is not None:
        values["file_stamp"] = piece.file_stamp
    return values


def read_counts(row: Mapping[Any, Any]) -> dict[str, int]:
    return {name: row[f"count_{name}"] for name in STANDARD_COUNTS if row[f"count_{name}"]}


def count_values(counts: Counts) -> Values:
    return {f"count_{name}": counts.get(name, 0) for name in STANDARD_COUNTS}


def named_counts(counts: Counts) -> dict[str, int]:
    return {name: value for name, value in counts.items() if name not in STANDARD_COUNTS}


def read_progress(row: Mapping[Any, Any]) -> Progress:
    named = json.loads(row["counters"] or "{}")
    facts = named.pop(_FACTS, None) or json.loads(row.get("evidence") or "{}")
    facts.pop(_WAS_NAMED, None)
    evidence = Evidence.from_json(facts)
    counts = {**read_counts(row), **named}
    return Progress(counts=counts, evidence=evidence, **{name: row[name] for name in _PROGRESS})


def receipt_progress(receipt: Receipt) -> Values:
    """With the evidence, and whether its source is retired."""
    facts = receipt.progress.evidence.as_json()
    if receipt.label.source:
        facts[_WAS_NAMED] = receipt.label.source.was_named
    return _progress_values(receipt.progress, {_FACTS: facts} if facts else {})


def read_was_named(row: Mapping[Any, Any], source_name: str) -> str | None:
    """Of a receipt's source, the name that it had until it was reset. None if it is not retired."""
    facts = json.loads(row["counters"] or "{}").get(_FACTS, {})
    if _WAS_NAMED in facts:
        was_named: str | None = facts[_WAS_NAMED]
        return was_named
    retired = _RETIRED_BY_0_2.fullmatch(source_name)  # its receipts say so in no other way
    return retired[1] if retired else None


def ledger_progress(progress: Progress) -> Values:
    """With what the views show."""
    return {
        **_progress_values(progress, {}),
        **evidence_values(progress.evidence),
        "shown_position": shown_if_other(progress.position),
    }


def evidence_text(evidence: Evidence) -> str | None:
    stored = evidence.as_json()
    return json.dumps(stored) if stored else None


def evidence_values(evidence: Evidence) -> Values:
    """What was counted of an earlier load no longer holds."""
    return {
        "evidence": evidence_text(evidence),
        "only_deletes": evidence.only_deletes,
        "source_rows": evidence.source_rows,
        "target_rows": sum(evidence.target_rows.values()) if evidence.target_rows else None,
        "rows_kept": evidence.kept,
        "lookback_us": evidence.lookback_us,
        "knows_keys": bool(evidence.key),
        **dict.fromkeys(("source_rows_now", "lowest_rows", "counted_at", "tried_rows")),
        **dict.fromkeys(("lowest_with_moved", "target_rows_now", "verified_at")),
    }


def _progress_values(progress: Progress, more: Values) -> Values:
    named = {**named_counts(progress.counts), **more}
    return {
        **{name: getattr(progress, name) for name in _PROGRESS},
        **count_values(progress.counts),
        "counters": json.dumps(named) if named else None,
    }


def among(column: ColumnElement[int], ids: Iterable[int]) -> ColumnElement[bool]:
    """Written out, because there may be more than a statement may have parameters."""
    return column.in_(
        bindparam(None, sorted(ids), BigInteger, expanding=True, literal_execute=True)
    )
