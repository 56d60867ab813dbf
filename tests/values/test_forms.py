"""The text of times, intervals, floats and arrays agrees with PostgreSQL's own, both ways."""

from datetime import timedelta

import pytest
import sqlalchemy as sa
from hypothesis import given, settings
from hypothesis import strategies as st

from etlmanage.servers.postgresql import arrays
from etlmanage.servers.postgresql.types import as_text
from etlmanage.values.exact import IntervalParts, interval
from etlmanage.values.temporal import intervals
from etlmanage.values.temporal.moments import DAY, FIRST, LAST, Moment, since_epoch
from tests.support import engine

few = settings(max_examples=60)
ANY_YEAR = st.integers(since_epoch(-4700), since_epoch(290_000))
EDGES = st.integers(FIRST - 2 * DAY, FIRST + 2 * DAY) | st.integers(LAST - 2 * DAY, LAST + 2 * DAY)
ITEMS = st.none() | st.text('a,{}"\\ \nNUL', max_size=4)


@pytest.fixture(scope="module")
def server_text(postgres):
    database = engine(postgres.new_database(), poolclass=sa.NullPool)
    with database.connect() as db:
        yield lambda value, **given: db.scalar(sa.text(f"SELECT ({value})::text"), given)


@few
@given(ANY_YEAR | EDGES)
def test_timestamps_of_any_year(server_text, microseconds):
    days, rest = divmod(microseconds, DAY)
    made = "timestamp 'epoch' + make_interval(days => :days) + :rest"
    text = server_text(made, days=days, rest=timedelta(microseconds=rest))
    assert Moment(microseconds).text() == text
    assert Moment.parse(text) == Moment(microseconds)


@few
@given(st.integers(-40, 40), st.integers(-40, 40), st.integers(-(10**12), 10**12))
def test_intervals(server_text, months, days, microseconds):
    made = "make_interval(months => :months, days => :days) + :micro * interval '1 microsecond'"
    text = server_text(made, months=months, days=days, micro=microseconds)
    assert as_text(interval(months, days, microseconds)) == text
    assert intervals.parse(text) == IntervalParts(months, days, microseconds)


@few
@given(st.floats() | st.floats(1e14, 1e17))
def test_floats(server_text, number):
    ours, theirs = as_text(number), server_text("CAST(:number AS float8)", number=number)
    assert ours == theirs or (float(ours) == float(theirs) and len(ours) < len(theirs))


@few
@given(st.lists(ITEMS, max_size=4) | st.lists(st.lists(ITEMS, min_size=2, max_size=2), max_size=2))
def test_arrays(server_text, items):
    text = server_text("CAST(:ours AS text[])", ours=arrays.as_text(items, str))
    assert arrays.parse(text, str) == items
