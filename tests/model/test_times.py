"""Cutting and parsing, which need no database."""

from datetime import date, datetime, time, timedelta, timezone
from itertools import pairwise
from zoneinfo import ZoneInfo

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etlmanage import UsageError
from etlmanage.model import times
from tests.support.shop import UTC, utc

BERLIN = ZoneInfo("Europe/Berlin")
HOUR = timedelta(hours=1)
CLOCK_CHANGES = [
    ("UTC", utc(2024, 2, 29)),
    ("Europe/Berlin", utc(2024, 3, 31, 1)),
    ("Europe/Berlin", utc(2024, 10, 27, 1)),
    ("Europe/Dublin", utc(2024, 10, 27, 1)),  # its winter is the exception
    ("America/New_York", utc(2024, 11, 3, 6)),
    ("America/Sao_Paulo", utc(2018, 11, 4, 3)),  # no midnight
    ("America/Sao_Paulo", utc(2018, 2, 18, 2)),
    ("America/Havana", utc(2024, 11, 3, 5)),  # two midnights
    ("America/St_Johns", utc(2010, 11, 7, 2, 31)),  # back into yesterday
    ("Australia/Lord_Howe", utc(2024, 4, 6, 15)),  # by half an hour
    ("Australia/Lord_Howe", utc(2024, 10, 5, 15, 30)),
    ("Antarctica/Troll", utc(2024, 10, 27, 1)),  # by two hours
    ("Pacific/Apia", utc(2011, 12, 30, 10)),  # a day is missing
    ("Asia/Kathmandu", utc(1985, 12, 31, 18, 30)),
]
SIZES = ["7m", "15m", "30m", "1h", "90m", "2h", "6h", "1d", "36h", "2d", "1w", "1mo", "3mo", "1y"]


def cut(start, end, size, zone=UTC, **options):
    return list(times.cut_time(start, end, size and times.parse_size(size), zone, **options))


@st.composite
def histories(draw):
    """A zone, a size, and moments in order around one of the zone's clock changes."""
    zone, change = draw(st.sampled_from(CLOCK_CHANGES))
    size = draw(st.sampled_from([None, *SIZES]))
    reach = 6 * max(times.parse_duration(size or "1h", "size"), timedelta(minutes=20))
    near = st.integers(-8, 8).map(lambda n: n * HOUR / 4)
    shifts = st.lists(st.timedeltas(-reach, reach) | near, min_size=2, max_size=8)
    return ZoneInfo(zone), size, [change + shift for shift in sorted(draw(shifts))]


@settings(max_examples=300)
@given(histories(), st.booleans(), st.booleans(), st.data())
def test_any_history_of_runs_and_crashes_leaves_no_gap_and_no_overlap(history, whole, naive, data):
    zone, size, (start, *runs) = history
    options = {"whole": whole and bool(size), "wall_clock": naive}
    done, frontier = [], start
    for now, crash in [*((now, data.draw(st.integers(0, 9))) for now in runs), (runs[-1], None)]:
        done += cut(frontier, now, size, zone, **options)[:crash]
        frontier = done[-1][1] if done else start
    at_once = cut(start, runs[-1], size, zone, **options)

    assert [low for low, _ in done] == [start, *(high for _, high in done)][:-1]
    assert all(low < high <= runs[-1] for low, high in done)
    assert frontier == (at_once[-1][1] if at_once else start)
    assert {high for _, high in at_once} <= {high for _, high in done}
    if options["whole"]:
        assert done == at_once
    elif not naive:
        assert frontier == runs[-1]


@settings(max_examples=200)
@given(histories(), st.integers(0, 72), st.booleans(), st.booleans())
def test_windows_are_counted_as_they_are_cut(history, more_hours, whole, naive):
    zone, size, moments = history
    start, end = moments[0] - more_hours * HOUR, moments[-1] + (72 - more_hours) * HOUR
    how = {"whole": whole, "wall_clock": naive}
    counted = times.count_time(start, end, size and times.parse_size(size), zone, **how)
    assert counted == len(cut(start, end, size, zone, **how))


@given(histories(), st.lists(st.integers(0, 1000), max_size=20))
def test_a_wall_time_is_in_exactly_one_window_and_none_closes_before_it_is_written(history, picks):
    zone, size, (start, *runs) = history
    start, done = times.unrepeated(start, zone), []
    for now in runs:
        done += cut(done[-1][1] if done else start, now, size, zone, wall_clock=True)
    walls = [[times.wall_time(bound, zone) for bound in window] for window in done]
    for written in [start, *runs, *(start + (runs[-1] - start) * n / 1000 for n in picks)]:
        stamp = written.astimezone(zone).replace(tzinfo=None)
        ends = [w[1] for w, (low, high) in zip(done, walls, strict=True) if low <= stamp < high]
        assert len(ends) == (bool(done) and written < done[-1][1])
        assert all(written < end for end in ends)


@pytest.mark.parametrize(("zone", "change"), CLOCK_CHANGES)
@pytest.mark.parametrize("minutes", [15, 60, 120, 360])
def test_cuts_are_the_moments_at_which_the_local_clock_shows_a_multiple(zone, change, minutes):
    zone = ZoneInfo(zone)
    moments = [change + timedelta(minutes=n) for n in range(-1440, 1440)]
    local = [(moment, moment.astimezone(zone)) for moment in moments[1:]]
    shown = {moment for moment, at in local if (at.hour * 60 + at.minute) % minutes == 0}
    cuts = {end for _, end in cut(moments[0], moments[-1], minutes * 60, zone, whole=True)}
    assert shown <= cuts
    assert len(cuts - shown) <= 1  # in place of one that the clocks jump over


@given(
    st.sets(st.integers(-50, 10**12), max_size=12), st.integers(1, 10**6), st.integers(1, 10**12)
)
def test_offset_windows_touch_and_none_is_empty(ids, size, end):
    def first_from(start):
        return min((id for id in ids if id >= start), default=None)

    found = list(times.cut_offsets(0, end, size, first_from))
    held = [sorted(id for id in ids if low <= id < high) for low, high in found]
    assert all(one[1] == other[0] for one, other in pairwise([(None, 0), *found]))
    assert [id for some in held for id in some] == sorted(id for id in ids if 0 <= id < end)
    assert all(some and some[-1] - some[0] < size for some in held)


@pytest.mark.parametrize(
    ("size", "start", "cuts"),
    [
        ("1mo", date(2024, 1, 31), [date(2024, 2, 1), date(2024, 3, 1), date(2024, 4, 1)]),
        ("3mo", date(2023, 11, 30), [date(2024, 1, 1), date(2024, 4, 1), date(2024, 7, 1)]),
        ("1y", date(2020, 2, 29), [date(2021, 1, 1), date(2022, 1, 1), date(2023, 1, 1)]),
        ("1w", date(2024, 3, 20), [date(2024, 3, 25), date(2024, 4, 1), date(2024, 4, 8)]),
    ],
)
def test_months_begin_on_the_first_and_weeks_on_monday(size, start, cuts):
    found = cut(times.parse_moment(start, BERLIN, "start"), utc(2025, 1, 1), size, BERLIN)
    assert [end for _, end in found[:3]] == [datetime.combine(day, time(), BERLIN) for day in cuts]


@pytest.mark.parametrize(
    ("seconds", "spellings"),
    [
        (0.5, [0.5, "500ms", "0.5s", ".5 s"]),
        (30, [30, "30", "30s", " 30 S ", "30 secs", "30 Seconds\r\n", pd.Timedelta("30s")]),
        (5400, ["90m", "90 mins", "1.5h", "1h30m", "1H 30M", "1 hour 30 minutes"]),
        (604_800, ["1w", "1W", "7D", "7 days", "168 hrs", timedelta(weeks=1)]),
    ],
)
def test_durations_as_people_type_them(seconds, spellings):
    assert {times.parse_duration(one, "lag").total_seconds() for one in spellings} == {seconds}


@pytest.mark.parametrize(
    "size",
    [
        *("", "d", "-1d", -1, 0, "0s", "1x", "1,5h", "1h 30", "1.5mo", "1mo 1d", "9" * 30),
        *(True, [1], float("nan"), float("inf"), timedelta(-1)),
    ],
)
def test_a_bad_size_is_refused(size):
    with pytest.raises(UsageError, match=r"^size .*(Give a|Leave it out)"):
        times.parse_size(size)


@pytest.mark.parametrize("size", ["1M", "1MS"])
def test_a_size_that_means_months_elsewhere_is_refused(size):
    with pytest.raises(UsageError, match=r'or months\? Write .* or "1mo"'):
        times.parse_size(size)


@given(st.timedeltas(timedelta.resolution, timedelta(400)) | st.sampled_from(SIZES))
def test_a_size_survives_being_stored(size):
    span = times.parse_size(size)
    assert times.parse_size(str(span)) == span


@pytest.mark.parametrize(
    "typed",
    [
        *("2024-01-31", " 2024-1-31\r\n", "20240131", "2024/01/31", "31.01.2024", "1/31/2024"),
        *("31 jan 2024", "January 31, 2024", "2024-01-31 00:00", "2024-01-31t00:00:00.000"),
        *("2024-01-30T23:00z", "2024-01-30 23:00 UTC", "2024-01-31 00:00+01", "20240130T230000Z"),
        *("2024-01-30 18:00:00 -0500", "2024-01-31 12:00 am", date(2024, 1, 31)),
        *(datetime(2024, 1, 31), pd.Timestamp("2024-01-30 18:00", tz="America/New_York")),
    ],
)
def test_times_as_people_type_them(typed):
    assert times.parse_moment(typed, BERLIN, "start") == utc(2024, 1, 30, 23)


@settings(max_examples=200)
@given(st.datetimes(datetime(1000, 1, 1), datetime(9000, 1, 1)), st.integers(-48, 56))
def test_iso_text_keeps_its_full_precision(moment, quarters):
    moment = moment.replace(tzinfo=timezone(quarters * HOUR / 4))
    assert times.parse_moment(moment.isoformat(), BERLIN, "start") == moment


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        ("2024-10-27 02:30", "comes twice in Europe/Berlin.*02:30:00.02:00 or .*02:30:00.01:00"),
        (datetime(2024, 3, 31, 2, 30), "does not exist in Europe/Berlin"),
        ("01/02/2024", "02 January 2024 or 01 February 2024"),
        ("01.02.24", "ambiguous"),
        ("2024-01", "ambiguous"),
        ("2024-01-31 10:00 CST", "zone is ambiguous"),
        ("2024-01-31 10:00 UTC+3", "zone is ambiguous"),
        *((bad, "Give a") for bad in ("2024-13-01", "20241301", "2024-02-30", "2024-01-31+01:00")),
        *((bad, "Give a") for bad in ("", "yesterday", "1706659200", 2024, None, pd.NaT, date.min)),
        ("2024-01-31 10:00+99:00", "Give a"),
    ],
)
def test_an_ambiguous_or_bad_time_is_refused_with_the_reason(typed, why):
    with pytest.raises(UsageError, match=f"^start .*{why}"):
        times.parse_moment(typed, BERLIN, "start")


@settings(max_examples=250)
@given(st.from_regex(r"\d{4}[-/]?\d\d[-/]?\d\d[\dT :.+Z-]{0,18}", fullmatch=True) | st.text())
def test_any_text_is_parsed_or_refused_with_a_usage_error(text):
    for parse, kind in [
        (lambda: times.parse_moment(text, BERLIN, "start"), datetime),
        (lambda: times.parse_duration(text, "lag"), timedelta),
        (lambda: times.parse_offset(text, "start"), int),
    ]:
        try:
            assert isinstance(parse(), kind)
        except UsageError as error:
            assert str(error).startswith(("start is", "lag is"))


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        (" europe/BERLIN", "Europe/Berlin"),
        (BERLIN, "Europe/Berlin"),
        ("utc", "UTC"),
        (None, "UTC"),
        ("+0530", "+05:30"),
        (timezone(-HOUR), "-01:00"),
    ],
)
def test_zones_as_people_type_them(typed, name):
    assert times.zone_name(times.parse_zone(typed)) == name


@pytest.mark.parametrize("typed", ["Berlin", "", "Europe", "../passwd", "localtime", "+25:00", 1])
def test_a_zone_that_is_unknown_or_the_hosts_is_refused(typed):
    with pytest.raises(UsageError, match="Europe/Berlin"):
        times.parse_zone(typed)
