"""Which rows each window holds. Open transactions are in test_horizon.py."""

import random
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import pairwise

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, SourceError, UsageError, job_instance
from tests.support import sql, wait_until
from tests.support.rows import create_table, numbers, put
from tests.support.shop import IDS, UTC, mark, utc

pytest_plugins = ["tests.support.shop_fixtures"]

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


def bounds(**options):
    with job_instance("load") as job:
        return [(one.start, one.end) for one in job.time_windows("t", **options).pending]


def test_a_job_that_was_off_for_40_days_gets_40_windows(ledger):
    today = datetime.now(UTC).date()
    found = bounds(start=today - 40 * DAY, end=today, size="1d")
    days = [utc(*(today - n * DAY).timetuple()[:3]) for n in range(40, -1, -1)]
    assert found == list(pairwise(days))


@pytest.mark.parametrize(("day", "hours"), [(date(2024, 3, 31), 23), (date(2024, 10, 27), 25)])
def test_a_day_with_a_clock_change_touches_its_neighbours(ledger, day, hours):
    found = bounds(start=day - DAY, end=day + 2 * DAY, size="1d", timezone="Europe/Berlin")
    assert [(end - start) / HOUR for start, end in found] == [24, hours, 24]
    assert all(one[1] == other[0] for one, other in pairwise(found))


def test_two_oclock_comes_twice_in_october(ledger):
    found = bounds(start="2024-10-27", end="2024-10-27 04:00", size="1h", timezone="Europe/Berlin")
    assert [start.hour for start, _ in found] == [0, 1, 2, 2, 3]
    assert {end - start for start, end in found} == {HOUR}


def test_hours_are_cut_at_the_local_full_hour(ledger):
    found = bounds(
        start=utc(2024, 1, 1), end=utc(2024, 1, 1, 2), size="1h", timezone="Asia/Kolkata"
    )
    assert [f"{end:%H:%M%z}" for _, end in found] == ["06:00+0530", "07:00+0530", "07:30+0530"]


@pytest.mark.parametrize(("whole", "last"), [(False, [(3, 15)]), (True, [])])
def test_the_last_month_is_partial_unless_whole(ledger, whole, last):
    found = bounds(start="2024-01-31", end="2024-03-15", size="1mo", whole=whole)
    assert [(end.month, end.day) for _, end in found] == [(2, 1), (3, 1), *last]


def test_without_size_one_window_ends_at_the_clock_minus_lag_even_if_end_is_later(ledger):
    before = datetime.now(UTC) - timedelta(milliseconds=1)
    [(start, end)] = bounds(start="2024-01-01", end="2099-01-01", lag="1h")
    assert start == utc(2024, 1, 1)
    assert before <= end + HOUR <= datetime.now(UTC)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lag": None}, "Pass db= and column= .* lag= .* end="),
        ({"whole": True}, "needs size="),
        ({"end": "2023-01-01"}, "lies before start"),
        ({"lookback": "1d"}, "upserts=True"),
        ({"start": "01/02/2024"}, "ambiguous"),
        ({"start": "2024-10-27 02:30", "timezone": "Europe/Berlin"}, "comes twice"),
        ({"db": "sqlite:///shop.db"}, "needs a column and its table"),
        ({"db": "sqlite:///shop.db", "column": "at"}, "needs a column and its table"),
        ({"column": "a.b.c.d"}, "is not a column"),
        ({"column": sa.column("at", sa.DateTime)}, "Pass timezone="),
    ],
)
def test_arguments_that_cannot_work_are_refused(ledger, options, message):
    with pytest.raises(UsageError, match=message):
        bounds(**{"start": "2024-01-01", "lag": 0} | options)


def test_bounds_are_kept_to_the_microsecond_and_a_later_start_changes_nothing(control_url):
    start, end = utc(2024, 1, 1, 0, 0, 0, 1), utc(2024, 1, 2, 0, 0, 0, 999_999)
    with suppress(KeyError), job_instance("load") as job:
        for window in job.time_windows("t", start=start, end=end):
            with window:
                raise KeyError
    again = bounds(start="2024-01-02", end="2024-01-03", size="1d")
    assert again == [(start, end), (end, utc(2024, 1, 3))]


@pytest.mark.parametrize("type", ["time", "naive"])
@pytest.mark.parametrize("consulted", [True, False])
def test_a_row_on_a_bound_is_in_exactly_one_window(shop, type, consulted):
    times = ["01 23:59:59.999999", "02 00:00:00", "02 12:00:00.000004", "02 12:00:00.000005"]
    shop.create(type, {id: f"2024-01-{at}" for id, at in enumerate(times)})
    options = {"size": "1d"} | ({} if consulted else {"db": None})
    assert shop.windows(end="2024-01-02 12:00:00.000005", **options) == [[0], [1, 2]]
    assert shop.windows(end="2024-01-03", **options) == [[3]]


def test_a_later_row_with_the_same_second_is_loaded_once(shop):
    shop.create("seconds")
    second = datetime.now(UTC).replace(microsecond=0, tzinfo=None)
    shop.add({1: second})
    loaded = shop.load()
    [(_, end)] = shop.bounds
    assert end.microsecond == 0
    shop.add({2: end})  # the second that was under way
    wait_until(lambda: datetime.now(UTC) > end.replace(tzinfo=UTC) + timedelta(seconds=1.01))
    assert loaded + shop.load() == [1, 2]


def test_a_date_is_loaded_only_once_its_day_is_over(shop):
    zone = f"Etc/GMT{datetime.now(UTC).hour - 12:+}"  # where it is about noon
    today = datetime.now(UTC).date()
    shop.create("DATE", {1: today - DAY, 2: today})
    assert shop.load(timezone=zone) == [1]
    assert shop.bounds == [(date(2024, 1, 1), today)]
    shop.add({3: today})
    assert shop.windows(timezone=zone) == []
    with pytest.raises(UsageError, match="size must be whole days"):
        shop.load(timezone=zone, size="1h")


def test_a_row_dated_2099_leaves_the_mark_in_the_present(shop):
    shop.create("naive", {1: "2099-01-01 00:00:00.000"})
    assert shop.load() == []
    assert mark() <= datetime.now(UTC)
    shop.insert(2)
    assert shop.load() == [2]


@pytest.mark.parametrize("by", ["time", "id"])
def test_a_run_that_finds_no_rows_keeps_the_mark(shop, by):
    shop.create()
    assert shop.load(by) == []
    shop.insert(1)
    assert shop.load(by) == [1]
    before = mark()
    assert shop.load(by, lag="1h") == []
    assert mark() == before


def test_null_is_an_error_and_the_suggested_expression_mends_it(shop):
    shop.create("naive", {1: "2024-01-01 10:00:00", 2: None})
    with pytest.raises(SourceError, match=r"events.at is NULL.*coalesce\(updated_at, created_at\)"):
        shop.load()
    sql(shop.url, "ALTER TABLE events ADD made TIMESTAMP NULL")
    sql(shop.url, "UPDATE events SET made = '2024-01-02 10:00:00'")
    c = sa.table("events", sa.column("at"), sa.column("made")).c
    with job_instance("load") as job:
        either = sa.func.coalesce(c.at, c.made)
        for id, window in enumerate(shop.plan(job, column=either, size="1d", end="2024-01-03"), 1):
            with window:
                query = sa.select(sa.column("id")).where(window.where())
                assert window.source.scalars(query).all() == [id]
    assert id == 2


def test_a_column_without_a_zone_needs_one_and_keeps_it(shop):
    shop.create("naive", {1: "2024-01-01 00:30:00"})
    with pytest.raises(UsageError, match=r"events\.at is a time without a zone.*timezone="):
        shop.load(timezone=None)
    assert shop.load(timezone="Asia/Tokyo", end="2024-01-01 01:00") == [1]
    assert shop.bounds == [(datetime(2024, 1, 1), datetime(2024, 1, 1, 1))]
    with pytest.raises(SourceError, match=r"tracked in Asia/Tokyo.*etlmanage reset"):
        shop.load(timezone="UTC")


@pytest.mark.parametrize("consulted", [True, False])
def test_wall_times_are_loaded_once_across_clock_changes(shop, consulted):
    autumn = {
        id: f"2024-10-27 {at}:00" for id, at in enumerate(["01:59", "02:00", "02:20", "03:00"])
    }
    shop.create("naive", {-2: "2024-03-31 01:59:59", -1: "2024-03-31 03:00:00"} | autumn)
    options = {"timezone": "Europe/Berlin"} | ({} if consulted else {"db": None})
    assert shop.load(end=utc(2024, 3, 31, 1), **options) == [-2]
    assert shop.load(end=utc(2024, 10, 27, 0, 30, 0, 7), **options) == [-1, 0]
    assert shop.load(end=utc(2024, 10, 27, 1, 10, 0, 3), **options) == []
    shop.add({4: "2024-10-27 02:15:00"})  # the second time round
    assert shop.load(end=utc(2024, 10, 27, 3), size="1h", **options) == [1, 2, 4, 3]


@pytest.mark.servers("postgresql")
@pytest.mark.parametrize("type", ["time", "naive"])
@pytest.mark.parametrize("declared", [None, sa.DateTime(), sa.DateTime(timezone=True)])
def test_neither_the_sessions_zone_nor_a_wrongly_declared_type_moves_a_row(shop, type, declared):
    times = ["01:30+02", "02:30+02", "02:30+01", "03:30+01"]
    shop.create(type, {id: f"2024-10-27 {at}" for id, at in enumerate(times)})
    database = sa.make_url(shop.url).database
    sql(shop.url, f"ALTER DATABASE {database} SET timezone = 'America/Los_Angeles'")
    options = {"start": "2024-10-27 01:00", "end": "2024-10-27 04:00", "size": "1h", "db": None}
    found = shop.windows(where=sa.column("at", declared), timezone="Europe/Berlin", **options)
    assert found == ([[0], [1], [2], [3]] if type == "time" else [[0], [], [1, 2], [3]])


@pytest.mark.servers("mariadb")
def test_a_timestamp_is_read_in_the_zone_of_the_servers_sessions(shop):
    shop.create("time", {1: "2024-01-01 23:30:00"})
    assert shop.load(name="in UTC", timezone=None) == [1]
    with pytest.raises(SourceError, match="not the time in Europe/London"):  # in either season
        shop.load(timezone="Europe/London")
    east = f"{shop.url}?init_command=SET time_zone = '%2B05:30'"
    with pytest.raises(SourceError, match=r"shows events.at at UTC\+05:30"):
        shop.load(db=east)
    assert shop.windows(db=east, timezone="Asia/Kolkata", size="1d", end="2024-01-03") == [[], [1]]


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("consulted", [True, False])
def test_every_iso_spelling_lands_in_the_window_of_its_instant(shop, consulted):
    before = ["T10:59:59.9999999", " 09:59:59.9996Z", "T15:29:59,999999+05:30", " 10:59"]
    on = [" 11", "T11:00", "t11:00:00", " 11:00:00.000", "T10:00Z", "T10:00:00z", " 10:00:00 UTC"]
    on += [" 11:00:00+01", "T15:30:00+0530", " 06:30:00.000000 -03:30", "T09:30-00:30", "T10Z"]
    rows = [f"2024-06-02{at}" for at in before + on]
    rows += ["2024-06-03T00:00:00+14:00", "2024-06-01T22:00:00-12:00"]
    shop.create("TEXT", dict(enumerate(rows)))
    options = {"start": "2024-06-02 10:00", "end": "2024-06-02 13:00", "timezone": "+01:00"}
    found = shop.windows(size="1h", **options | ({} if consulted else {"db": None}))
    assert found == [list(range(4)), list(range(4, len(rows))), []]


@pytest.mark.servers("sqlite")
def test_a_bare_date_among_times_is_loaded_once_its_day_is_over(shop):
    shop.create("DATETIME", {1: "2024-01-01 10:00:00", 2: "2099-01-01"})
    assert shop.load(end="2024-01-01 12:00") == [1]
    shop.add({3: "2024-01-01"})
    assert shop.load(end="2024-01-02") == [3]


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize(
    "odd", ["", "31.01.2024", "1706659200", "n/a", "2024/05/01", "20240501T10Z"]
)
def test_a_value_that_is_no_iso_time_is_an_error(shop, odd):
    shop.create("DATETIME", {1: "2023-01-01 10:00:00", 2: odd, 3: "2099-01-01 10:00:00"})
    with pytest.raises(SourceError, match="ISO text in every row"):
        shop.load()


def test_lookback_reads_a_back_dated_row(shop):
    shop.create("time", {1: "2024-01-01 10:00:00"})
    assert shop.load(end="2024-01-03", lookback="1d") == [1]
    shop.add({2: "2024-01-02 00:00:00"})
    assert shop.load(end="2024-01-04", lookback="1d", recount=False) == [2]
    assert shop.bounds[0][0].day == 3


def test_a_source_that_is_tracked_another_way_says_how_to_start_afresh(shop):
    shop.create("time", {1: "2024-01-01 10:00:00"})
    with pytest.raises(SourceError, match="use time_windows"):
        shop.load("id", column="events.at")
    with pytest.raises(SourceError, match="use offset_windows"):
        shop.load(column="events.id")
    assert shop.load() == [1]  # neither mistake is on record
    sql(shop.url, "CREATE VIEW other AS SELECT * FROM events")
    for change in ({"by": "id"}, {"column": "other.at"}):
        with pytest.raises(SourceError, match="start over: etlmanage reset load --source events"):
            shop.load(**change)


def test_a_restored_source_whose_highest_id_is_below_the_mark_is_an_error(shop):
    shop.create("time", dict.fromkeys([1, 2, 3], "2024-01-01"))
    assert shop.load("id") == [1, 2, 3]
    for left, found in [(2, "went back to 3"), (0, "went back to 0")]:
        sql(shop.url, f"DELETE FROM events WHERE id > {left}")
        with pytest.raises(SourceError, match=f"{found}, below the mark 4"):
            shop.load("id")


def test_an_empty_stretch_of_ids_costs_no_windows(shop):
    shop.create("time", dict.fromkeys([1, 1000, 9_000_000_000, 2**63 - 2], "2024-01-01"))
    assert shop.windows("id", size=1000, end=10**10) == [[1], [1000], [9_000_000_000]]
    assert shop.windows("id", size=1000) == [[2**63 - 2]]


def offsets(**options):
    with job_instance("load") as job:
        for window in job.offset_windows("events", **{"start": 9} | options):
            with window:
                yield window.start, window.end


def test_offsets_are_compared_as_numbers(control_url):
    assert list(offsets(start="9", end="11", size=1)) == [(9, 10), (10, 11)]
    assert mark() == 11
    in_order = "SELECT range_start FROM etl_increments ORDER BY offset_start"
    assert sql(control_url, in_order) == [("9",), ("10",)]


def test_offsets_that_were_lost_are_an_error_that_names_the_way_on(ledger):
    with pytest.raises(SourceError, match="pass start=12"):
        list(offsets(end=20, earliest=12))
    assert list(offsets(end=20, earliest=9)) == [(9, 20)]
    with pytest.raises(SourceError, match="ends at 19, below the mark 20"):
        list(offsets(end=19))
    with pytest.raises(SourceError, match="etlmanage mark load --source events --set 25"):
        list(offsets(end=30, earliest=25))
    ControlDb().set_mark("load", 25)
    assert list(offsets(end=30, earliest=25)) == [(25, 30)]


def test_offsets_wait_for_their_lag(ledger, short_wait):
    assert list(offsets(end=20, lag=1)) == []
    assert wait_until(lambda: list(offsets(end=30, lag=1)), interval=0.2) == [(9, 20)]


@pytest.mark.parametrize("by", ["time", "id"])
def test_any_history_of_runs_and_crashes_loads_each_row_once(shop, control_url, new_database, by):
    chance, target, start = random.Random(by), new_database(), datetime(2024, 10, 26)
    create_table(target)
    shop.create("naive", {n: start + n * HOUR / 2 for n in range(150)})

    def run(reach, crash):
        sizes = [None, 7, 40] if by == "id" else [None, "5h", "1d", "1w"]
        options = {"size": chance.choice(sizes), "end": reach}
        if by == "time":
            end = (start + reach * HOUR / 2).replace(tzinfo=UTC)
            options |= {"start": start, "end": end, "timezone": "Europe/Berlin"}
        with suppress(KeyError), job_instance("load", target=target) as job:
            for window in shop.plan(job, by, **options):
                with window:
                    put(window, window.source.scalars(IDS.where(window.where())).all())
                    if chance.random() < crash:
                        raise KeyError

    for reach in sorted(chance.sample(range(150), 8)):
        run(reach, crash=0.4)
    run(150, crash=0)
    assert numbers(target) == list(range(150))
    spans = f"SELECT {'time' if by == 'time' else 'offset'}_{{0}} FROM etl_increments ORDER BY id"
    starts, ends = (sql(control_url, spans.format(side)) for side in ("start", "end"))
    assert starts[1:] == ends[:-1]
