"""What stands in the place of a secret, and how the name beside one is read."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

MASK = "***"


def blank(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Mask all spans at once: masking one secret first could hide the name that shows another."""
    parts: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start > done or not parts:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join(parts) + text[done:]


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def with_field_names(value: Any) -> Any:
    """A named tuple, such as SQLAlchemy's URL, as a dict: its fields say which is the password."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: with_field_names(item) for key, item in value.items()}
    return list(map(with_field_names, value)) if isinstance(value, (list, tuple)) else value
