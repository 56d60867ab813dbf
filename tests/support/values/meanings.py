"""What a server's text of a value means, in a form that compares. Nothing here uses etlmanage.

Text that is not understood stands for itself, and so equals only the same text.
"""

import json
import re
from datetime import date
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

_CLOCK = r"(?P<hours>\d+):(?P<minutes>\d\d):(?P<seconds>[\d.]+)"
_OFFSET = r"(?P<offset>[+-]\d\d(:\d\d){0,2})"
_MOMENT = re.compile(rf"(?P<year>\d+)-(?P<month>\d\d)-(?P<day>\d\d)([ T]{_CLOCK}{_OFFSET}?)?")
_DURATION = re.compile(
    r"((?P<years>[+-]?\d+) years? ?)?((?P<months>[+-]?\d+) mon(th)?s? ?)?"
    rf"((?P<days>[+-]?\d+) days?,? ?)?((?P<sign>[+-]?){_CLOCK}{_OFFSET}?)?"
)
_DAYS_IN_400_YEARS = 146_097


class Moment(NamedTuple):
    seconds: Decimal
    """Since the year 1. Those of an instant are in UTC."""
    has_zone: bool


def text(given):
    return given


def boolean(given):
    return {"true": True, "1": True, "false": False, "0": False}.get(given.lower(), given)


def number(given):
    try:
        value = Decimal(given)
    except InvalidOperation:
        return given
    return "NaN" if value.is_nan() else value


def hexadecimal(given):
    return given.lower().replace("-", "")


def document(given):
    def tagged(digits):  # or 1 would equal true
        return "number", Decimal(digits)

    try:
        return "document", json.loads(given, parse_int=tagged, parse_float=tagged)
    except ValueError:
        return given


def moment(given):
    without_era = re.sub(r" \(?BC\)?", "", given)
    if not (found := _MOMENT.fullmatch(without_era)) or "00" in (found["month"], found["day"]):
        return given
    year = int(found["year"]) if without_era == given else 1 - int(found["year"])
    cycles, year = divmod(year - 1, 400)
    days = date(year + 1, int(found["month"]), int(found["day"])).toordinal()
    seconds = (cycles * _DAYS_IN_400_YEARS + days) * 86_400 + _seconds(found)
    return Moment(seconds - _offset(found), has_zone=bool(found["offset"]))


def moments(given):
    return [moment(element) for element in json.loads(given)]


def duration(given):
    """Months, days and seconds, and the offset of a time of day that has one."""
    if not (found := _DURATION.fullmatch(given)):
        return given
    years, months, days = (int(found[unit] or 0) for unit in ("years", "months", "days"))
    seconds = -_seconds(found) if found["sign"] == "-" else _seconds(found)
    return 12 * years + months, days, seconds, found["offset"] and _offset(found)


def _seconds(found):
    hours, minutes, seconds = (
        Decimal(found[unit] or 0) for unit in ("hours", "minutes", "seconds")
    )
    return 3600 * hours + 60 * minutes + seconds


def _offset(found):
    offset = found["offset"] or "+00"
    parts = zip(offset[1:].split(":"), (3600, 60, 1), strict=False)
    seconds = sum(int(part) * unit for part, unit in parts)
    return -seconds if offset.startswith("-") else seconds
