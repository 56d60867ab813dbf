"""Pieces, counts and progress as columns, which the ledger and the receipts have in common.

`read_*` takes a row apart, and the other functions give the values to store.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import fields
from datetime import datetime
from typing import Any

from etlmanage.model.evidence import Evidence
from etlmanage.model.limits import storable
from etlmanage.model.masks import MASK
from etlmanage.model.records import (
    STANDARD_COUNTS,
    Bound,
    Counts,
    IncrementRecord,
    IncrementStatus,
    Label,
    Piece,
    Progress,
    Receipt,
    SourceRecord,
    bound_text,
)
from etlmanage.secrets.masking import remember_name, shown, shown_if_masked, shown_path

Values = dict[str, Any]
"""What to store, by column."""

# The fields that are stored as they are, in a column of their name.
_PIECE_COLUMNS = [
    field.name for field in fields(Piece) if field.name not in ("start", "end", "stem", "last_row")
]
_PROGRESS_COLUMNS = [
    field.name for field in fields(Progress) if field.name not in ("counts", "evidence")
]

_FACTS = ""
"""Among a receipt's counters, the key of the facts that have no column. No count has this name.

A new column in the target would need a DBA.
"""
_WAS_NAMED = "source_was_named"
_RETIRED_BY_0_2 = re.compile(r"(.*) \(until reset \d+\)")


# Bounds and pieces.


def read_bound(text: str | None) -> Bound | None:
    if text is None:
        return None
    return datetime.fromisoformat(text) if "T" in text else int(text)


def bound_column(suffix: str, bound: Bound) -> str:
    """The name of the column for such a bound: `time_<suffix>` or `offset_<suffix>`."""
    unit = "time" if isinstance(bound, datetime) else "offset"
    return f"{unit}_{suffix}"


def bound_values(suffix: str, bound: Bound | None) -> Values:
    if bound is None:
        return {}
    return {bound_column(suffix, bound): bound}


def read_piece(row: Mapping[Any, Any]) -> Piece:
    return Piece(
        start=read_bound(row["range_start"]),
        end=read_bound(row["range_end"]),
        **{name: row[name] for name in _PIECE_COLUMNS},
    )


def piece_values(piece: Piece) -> Values:
    """The columns that this kind of piece fills, and no others, which keeps statements short."""
    values = {}
    for name in _PIECE_COLUMNS:
        value = getattr(piece, name)
        if value is not None:
            values[name] = value
    if piece.start is not None and piece.end is not None:
        values["range_start"] = bound_text(piece.start)
        values["range_end"] = bound_text(piece.end)
    masked_key = _shown_key(piece)
    if masked_key != piece.item_key:
        values["item_key"] = masked_key
        values["item_json"] = piece.item_json or json.dumps(piece.item_key)
    if piece.file_path is not None:
        values["file_stamp"] = piece.file_stamp  # also None, which replaces an earlier stamp
    return values


def ledger_piece(piece: Piece) -> Values:
    """The ledger's columns for a piece. They also say which upstream generation was acted on."""
    values = piece_values(piece)
    if piece.upstream_id is not None:
        values["upstream_seen"] = piece.upstream_generation
    return values | shown_path_values(piece)


def shown_path_values(piece: Piece) -> Values:
    """The column that the views show in place of a file's path, if that holds a secret."""
    if piece.file_path is None:
        return {}
    masked = shown_path(piece.file_path)
    return {"shown_path": None if masked == piece.file_path else masked}


def remember_secrets(record: IncrementRecord) -> None:
    """Have the secrets in an increment's key and path masked wherever they appear again."""
    piece = record.piece
    if key := record.item_key:
        remember_name(key, _shown_key(piece))
    if piece.file_path is not None:
        remember_name(piece.file_path, shown_path(piece.file_path))


def _shown_key(piece: Piece) -> str | None:
    key = piece.item_key
    if key is None:
        return None
    if MASK in key and isinstance(piece.key, str):  # an older version may have masked too little
        key = storable(piece.key)
    return shown(key) if piece.file_path is None else shown_path(key)


# Counts.


def read_counts(row: Mapping[Any, Any]) -> dict[str, int]:
    """The standard counts that are not zero."""
    return {name: row[f"count_{name}"] for name in STANDARD_COUNTS if row[f"count_{name}"]}


def count_values(counts: Counts) -> Values:
    return {f"count_{name}": counts.get(name, 0) for name in STANDARD_COUNTS}


def named_counts(counts: Counts) -> dict[str, int]:
    """The counts that have no column, because a script has named them."""
    return {name: value for name, value in counts.items() if name not in STANDARD_COUNTS}


# Progress and evidence.


def read_progress(row: Mapping[Any, Any]) -> Progress:
    counters = json.loads(row["counters"] or "{}")
    # A receipt has its evidence among the counters, and the ledger has it in a column.
    facts = counters.pop(_FACTS, None) or json.loads(row.get("evidence") or "{}")
    facts.pop(_WAS_NAMED, None)
    return Progress(
        counts={**read_counts(row), **counters},
        evidence=Evidence.from_json(facts),
        **{name: row[name] for name in _PROGRESS_COLUMNS},
    )


def read_receipt(row: Mapping[Any, Any], source: SourceRecord | None) -> Receipt:
    """Each kind of target stores the source in its own way."""
    return Receipt(
        increment_id=row["increment_id"],
        epoch=row["epoch"],
        instance_id=row["instance_id"],
        generation=row["generation"],
        finished_epoch=row["finished_epoch"],
        retracted=row["retracted"],
        shrink_generation=row["shrink_generation"],
        outcome=IncrementStatus(row["outcome"]) if row["outcome"] else None,
        piece=read_piece(row),
        progress=read_progress(row),
        label=Label(
            control_guid=row["control_guid"],
            family=row["family"],
            job=row["job"],
            work_item=row["work_item"],
            source=source,
        ),
    )


def read_was_named(row: Mapping[Any, Any], source_name: str) -> str | None:
    """The name that a receipt's source had until it was reset. None if it is not retired."""
    facts = json.loads(row["counters"] or "{}").get(_FACTS, {})
    if _WAS_NAMED in facts:
        was_named: str | None = facts[_WAS_NAMED]
        return was_named
    retired = _RETIRED_BY_0_2.fullmatch(source_name)  # its receipts say so in no other way
    return retired[1] if retired else None


def receipt_progress(receipt: Receipt) -> Values:
    """A receipt's columns for its progress, with the evidence and whether its source is retired."""
    facts = receipt.progress.evidence.as_json()
    if receipt.label.source:
        facts[_WAS_NAMED] = receipt.label.source.was_named
    return _progress_values(receipt.progress, facts)


def ledger_progress(progress: Progress) -> Values:
    """The ledger's columns for a progress, with those that only the views show."""
    return {
        **_progress_values(progress),
        **evidence_values(progress.evidence),
        "shown_position": shown_if_masked(progress.position),
    }


def _progress_values(progress: Progress, facts: Values | None = None) -> Values:
    counters: Values = named_counts(progress.counts)
    if facts:
        counters[_FACTS] = facts
    return {
        **{name: getattr(progress, name) for name in _PROGRESS_COLUMNS},
        **count_values(progress.counts),
        "counters": json.dumps(counters) if counters else None,
    }


def evidence_text(evidence: Evidence) -> str | None:
    stored = evidence.as_json()
    return json.dumps(stored) if stored else None


def evidence_values(evidence: Evidence) -> Values:
    """The ledger's columns for the evidence of a load."""
    return {
        "evidence": evidence_text(evidence),
        "only_deletes": evidence.only_deletes,
        "source_rows": evidence.source_rows,
        "target_rows": sum(evidence.target_rows.values()) if evidence.target_rows else None,
        "rows_kept": evidence.kept,
        "lookback_us": evidence.lookback_us,
        "knows_keys": bool(evidence.key),
        # What was counted of an earlier load no longer holds.
        "source_rows_now": None,
        "lowest_rows": None,
        "counted_at": None,
        "tried_rows": None,
        "lowest_with_moved": None,
        "target_rows_now": None,
        "verified_at": None,
    }
