"""Every family of types, from each source into each target: exact, or refused by name.

tests/support/values/families.py says what must become of each value. The manual's table
is made from the same file. --exhaustive adds every combination of drivers and session settings.
"""

import itertools
import re
from contextlib import nullcontext
from functools import partial

import pytest
import sqlalchemy as sa

from etlmanage import EtlManageError, RowsRefused, job_instance
from tests.support.values import sessions
from tests.support.values.families import FAMILIES
from tests.support.values.routes import FIRST_ID, REFUSED, routes
from tests.support.values.stores import STORES

COVERING = sessions.covering_trips()
TRIPS = [
    pytest.param(trip, id=str(trip), marks=() if trip in COVERING else pytest.mark.exhaustive)
    for trip in dict.fromkeys([*COVERING, *sessions.all_trips()])
]
FIXTURES = {"postgresql": "postgres", "mariadb": "mariadb", "firebird": "firebird"}


class Scene:
    """The databases that all trips share: for each server one source and one target."""

    def __init__(self, folder, is_exhaustive):
        self.control = f"sqlite:///{folder}/control.db"
        self._folder, self._is_exhaustive = folder, is_exhaustive
        self._stores, self._routes, self._on_servers = {}, {}, []
        self.numbers = itertools.count(1)

    def store(self, session, request):
        name, place = session.server, self._folder / f"{session.side}_{session.server}"
        server = request.getfixturevalue(FIXTURES[name]) if name in FIXTURES else None
        if place not in self._stores:
            if server:
                self._on_servers.append((server, url := server.new_database()))
            else:
                url = f"delta+file://{place}" if name == "delta" else f"{name}:///{place}.db"
            self._stores[place] = STORES[name](url)
        return self._stores[place]

    def routes(self, trip, source):
        """Those of the trip's pair, whose values are then in the source."""
        pair = trip.source.server, trip.target.server
        if pair not in self._routes:
            found = routes(*pair, is_exhaustive=self._is_exhaustive)
            for is_alone in (False, True):
                part = {name: route for name, route in found.items() if route.is_alone == is_alone}
                fill(source, source_table(trip, is_alone=is_alone), part)
            self._routes[pair] = found
        return self._routes[pair]

    def close(self):
        for store in self._stores.values():
            store.close()
        for server, url in self._on_servers:
            server.drop_database(url)


@pytest.fixture(scope="module")
def scene(tmp_path_factory, pytestconfig):
    if pytestconfig.getoption("quick"):
        pytest.skip("it takes a minute")
    made = Scene(tmp_path_factory.mktemp("values"), pytestconfig.getoption("exhaustive"))
    yield made
    made.close()


def source_table(trip, *, is_alone):
    return f"{'alone' if is_alone else 'together'}_for_{trip.target.server}"


def fill(source, table, routes):
    """Put the values into a new table, and see that its server shows them as they are meant."""
    types = {name: route.source_type for name, route in routes.items()}
    rows = {FIRST_ID - 1: {}}
    for name, route in routes.items():
        for id, value in route.rows.items():
            rows.setdefault(id, {})[name] = route.family.values[value]
    with_key = {"id": "INTEGER PRIMARY KEY", **types}
    source.create(table, with_key)
    source.fill(table, with_key, [{"id": str(id), **row} for id, row in rows.items()])
    for name, texts in source.texts(table, types).items():
        route = routes[name]
        for id, value in route.rows.items():
            is_zero_date = value == "0000-00-00" and texts[id].startswith(value)
            assert is_zero_date or route.family.meaning(texts[id]) == route.sent(value), str(route)


class Load:
    """One job, which writes some of a trip's routes into a new table."""

    def __init__(self, scene, trip, source, target, routes):
        self.table = f"arrived_{next(scene.numbers)}"
        self._trip, self._routes, self._target = trip, routes, target
        self._types = {name: route.target_type for name, route in routes.items()}
        key = "BIGINT NOT NULL PRIMARY KEY" if trip.is_keyed else "BIGINT"
        target.create(self.table, {"id": key, **self._types, "increment_id": "BIGINT"})
        self._source = trip.source.database(source.url)
        declared = {"keys": {self.table: "id"}} if trip.is_keyed else {"tables": [self.table]}
        self._job = job_instance(
            self.table, url=scene.control, target=trip.target.database(target.url), **declared
        )

    def texts(self, *, is_wide):
        """Write the routes, and return the target's text of their values."""
        with self._job as job:
            for window, names in self._windows(job):
                with window:
                    if is_wide and not self._routes[names[0]].is_alone:
                        self._write_all(window)
                    else:
                        for name in names:
                            self._write(window, name)
        return self._target.texts(self.table, self._types)

    def errors(self):
        """Try each route by itself and commit none. Return the error of each that has one."""
        errors = {}
        needs_savepoints = self._trip.target.server == "postgresql"
        with self._job as job:
            for window, names in self._windows(job):
                with window:
                    for name in names:
                        try:
                            with (
                                window.connection.begin_nested()
                                if needs_savepoints
                                else nullcontext()
                            ):
                                self._write(window, name)
                        except EtlManageError as error:
                            errors[name] = error
                    window.skip("only tried")
        return errors

    def _windows(self, job):
        """One for each table of the source, with the names of the routes that it has."""
        lag = "0s" if self._trip.source.server == "duckdb" else None
        ids = {"db": self._source, "start": FIRST_ID - 1, "lag": lag, "recount": False}
        for is_alone in (True, False):  # so that a keyed table has rows before the wide write
            table = source_table(self._trip, is_alone=is_alone)
            if names := [
                name for name, route in self._routes.items() if route.is_alone == is_alone
            ]:
                for window in job.offset_windows(table, column=f"{table}.id", **ids):
                    yield window, names

    def _write_all(self, window):
        rows = window.read()
        for part in [rows] if self._trip.way == "copy" else window.chunks(rows, size=8):
            window.write(self.table, part)

    def _write(self, window, name):
        route = self._routes[name]
        table = source_table(self._trip, is_alone=route.is_alone)
        rows = window.read(sa.select(sa.table(table, sa.column("id"), sa.column(name))))
        given = rows if self._trip.way == "copy" else list(rows)
        window.write(self.table, given, timezone=route.zone and route.zone.name)


def faults_of_kept(load, trip, routes):
    try:
        # One column that needs converting would take all the others off the fast path.
        texts = load(routes).texts(is_wide=not trip.may_bypass_python)
    except EtlManageError:
        if not (errors := load(routes).errors()):
            raise
        yield from (f"{routes[name]}: needless {error!r}" for name, error in errors.items())
        routes = {name: route for name, route in routes.items() if name not in errors}
        texts = load(routes).texts(is_wide=False)
    for name, route in routes.items():
        expected = route.expected(trip)
        for id in sorted({*expected, *texts[name]}):
            text = texts[name].get(id)
            if (None if text is None else route.family.meaning(text)) != expected.get(id):
                yield f"{route}: {route.rows.get(id)} has become {text!r:.80}"


def faults_of_refused(load, routes):
    errors = (tried := load(routes)).errors()
    for name, route in routes.items():
        [value], error = route.values, errors.get(name)
        parts = (tried.table, name, f"id={FIRST_ID}")
        is_named = all(re.search(rf"\b{part}\b", str(error), re.IGNORECASE) for part in parts)
        if error is None:
            yield f"{route}: {value} is not refused"
        elif not isinstance(error, RowsRefused) or not is_named:
            yield f"{route}: {value} is not refused by name: {error!r}"


@pytest.mark.parametrize("trip", TRIPS)
def test_each_value_arrives_exactly_or_is_refused_by_name(trip, scene, request):
    if "mysqldb" in (trip.source.driver, trip.target.driver):
        pytest.importorskip("MySQLdb")  # it is built from source, so only CI installs it
    source, target = scene.store(trip.source, request), scene.store(trip.target, request)
    load, kept, refused = partial(Load, scene, trip, source, target), {}, {}
    for name, route in scene.routes(trip, source).items():
        (refused if REFUSED in route.expected(trip).values() else kept)[name] = route

    faults = [*faults_of_kept(load, trip, kept), *faults_of_refused(load, refused)]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


def test_each_driver_and_setting_is_on_each_side_by_each_way():
    def features(trips):
        return {
            (trip.way, session.side, session.server, feature)
            for trip in trips
            for session in (trip.source, trip.target)
            for feature in (session.driver, session.settings)
        }

    assert features(COVERING) == features(sessions.all_trips())
    assert any(trip.may_bypass_python for trip in COVERING)


def test_each_result_in_the_manual_is_tried():
    tried = {
        (route.family.title, target, route.target_type, value)
        for source, target in itertools.product(sessions.SOURCES, sessions.TARGETS)
        for route in routes(source, target, is_exhaustive=False).values()
        for value in route.values
    }
    stated = {
        (family.title, target, sql, value)
        for family in FAMILIES
        for columns in family.columns
        if columns.takes
        for target in columns.types
        for sql in columns.on(target)
        for value in family.kept_by(columns)
        + family.refused_by(columns)
        + [*columns.rounds, *columns.becomes]
    }
    assert sorted(stated - tried) == []
