"""Phrases that messages share."""

from __future__ import annotations

from collections.abc import Iterable


def counted(number: int, noun: str) -> str:
    """Such as "1 row" and "1,200 rows"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests what a mistyped name may have meant."""
    import difflib

    names = {one.lower(): one for one in known}
    close = difflib.get_close_matches(name.lower(), names, 1)
    return f" Did you mean {names[close[0]]!r}?" if close else ""


def duration_text(seconds: float) -> str:
    """The two largest units, as a duration is written in a job: "45s", "3m 20s", "2d 4h"."""
    if seconds < 10:
        return f"{round(seconds, 2 if seconds < 1 else 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = list(zip((*divmod(hours, 24), minutes, rest), "dhms", strict=True))
    largest = next(place for place, (number, _) in enumerate(parts) if number)
    return " ".join(f"{number}{unit}" for number, unit in parts[largest : largest + 2] if number)
