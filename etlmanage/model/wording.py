"""Phrases that messages share."""

from __future__ import annotations

from collections.abc import Iterable


def counted(number: int, noun: str) -> str:
    """The number with its noun, such as "1 row" or "1,200 rows"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests what a mistyped name may have meant. Empty if none is close."""
    import difflib

    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    if not matches:
        return ""
    return f" Did you mean {by_lower_case[matches[0]]!r}?"


def duration_text(seconds: float) -> str:
    """The two largest units, as a duration is written in a job: "45s", "3m 20s", "2d 4h"."""
    if seconds < 10:
        decimals = 2 if seconds < 1 else 1
        return f"{round(seconds, decimals):g}s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (whole_seconds, "s")]
    while parts[0][0] == 0:
        del parts[0]
    return " ".join(f"{number}{unit}" for number, unit in parts[:2] if number)
