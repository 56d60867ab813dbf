"""What stands in the place of a secret, and how the name beside one is read."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

MASK = "***"


def blank(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Replace these spans of the text with the mask. Spans that touch or overlap get one mask.

    It takes all spans at once: masking one secret first could hide the name that shows another.
    """
    parts: list[str] = []
    masked_until = 0
    for start, end in sorted(spans):
        if start > masked_until or not parts:
            parts += [text[masked_until:start], MASK]
        masked_until = max(masked_until, end)
    return "".join(parts) + text[masked_until:]


def masked_parts(text: str, masked: str) -> list[str]:
    """The parts of a text that the masks in its masked form stand for."""
    first, *after_masks = masked.split(MASK)
    parts: list[str] = []
    start = len(first)
    for kept in after_masks:
        end = text.find(kept, start + 1) if kept else -1
        if end < 0:  # the mask runs to the end
            return [*parts, text[start:]]
        parts.append(text[start:end])
        start = end + len(kept)
    return parts


def numbered(masked: str, number: int) -> str:
    """One of several names that are alike once they are masked. The first has no number."""
    return masked if number == 1 else f"{masked} ({number})"


def without_numbers(masked: str) -> str:
    """A masked name without what `numbered` has added to it, or to the steps that it is in."""
    return re.sub(r" \(\d+\)(?=/|$)", "", masked)


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def with_field_names(value: Any) -> Any:
    """Turn named tuples into dicts, at any depth.

    In one such as SQLAlchemy's URL, only the names of the fields say which is the password.
    """
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: with_field_names(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [with_field_names(item) for item in value]
    return value
