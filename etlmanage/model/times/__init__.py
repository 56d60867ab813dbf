"""Durations, times and the cutting of windows. Pure: no I/O, and always `start <= x < end`."""

from etlmanage.model.times.calendar import (
    count_time,
    cut_offsets,
    cut_time,
    floor_time,
    uncovered,
    unrepeated,
    wall_time,
)
from etlmanage.model.times.durations import Duration, Span, parse_duration, parse_size
from etlmanage.model.times.moments import Moment, parse_moment, parse_offset, parse_zone, zone_name
from etlmanage.model.times.units import Unit, parse_unit

__all__ = [
    "Duration",
    "Moment",
    "Span",
    "Unit",
    "count_time",
    "cut_offsets",
    "cut_time",
    "floor_time",
    "parse_duration",
    "parse_moment",
    "parse_offset",
    "parse_size",
    "parse_unit",
    "parse_zone",
    "uncovered",
    "unrepeated",
    "wall_time",
    "zone_name",
]
