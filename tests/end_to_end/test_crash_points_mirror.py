"""SIGKILL at each named point of a mirror. Its next run and a consumer must end right.

Each point has a job and a table of its own. The source is on the server of the target, so that on
PostgreSQL rows are piped. That of DuckDB is in SQLite.
"""

import itertools
import signal
from collections import Counter
from dataclasses import dataclass, replace

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from etlmanage.db import close_all
from etlmanage.mirror import feed
from etlmanage.values.rows import feeds
from tests.support import mirrors
from tests.support.crashes import run_in_fork, warm_up

pytest_plugins = ["tests.support.crashes"]
pytestmark = pytest.mark.timeout(600)


@dataclass(frozen=True)
class State:
    """A table of the source."""

    rows: list
    columns: str = "id INTEGER, v INTEGER, note TEXT"
    key: str = "id"

    @property
    def names(self):
        return ", ".join(column.split()[0] for column in self.columns.split(", "))

    @property
    def total(self):
        return sum(row[1] for row in self.rows)


LONG = "x" * 65_000  # two fill the smallest part of a pipe
OLD = State([(1, 1, "a"), (2, 20, "b"), (3, 300, "c")])
CHANGES = {
    "first load": State([(1, 1, LONG), (2, 20, LONG), (3, 300, LONG), (4, 4000, LONG)]),
    "rows": State([(1, 1, "a"), (2, 50, "b"), (4, 4000, "d")]),
    "added column": State(
        [(1, 1, "a", None), (2, 20, "b", 7), (4, 4000, "d", 8)], f"{OLD.columns}, more INTEGER"
    ),
    "another type": State(
        [("one", 1, 5), ("two", 20, 6), ("four", 4000, 7)], "id VARCHAR(9), v INTEGER, note INTEGER"
    ),
    "another key": State([(1, 1, "a"), (1, 20, "b"), (3, 4000, "c")], key="v"),
}
WAYS = {"plain": {}, "atomic": {"atomic": True}, "workers": {"workers": 2}}


@dataclass(frozen=True)
class Scene:
    control: str
    source: str
    target: str
    atomic: bool = False
    workers: int | None = None
    name: str = "warm_up"
    """Of the job and of its table."""

    def put(self, state):
        mirrors.run(
            self.source,
            f"DROP TABLE IF EXISTS {self.name}",
            f"CREATE TABLE {self.name} ({state.columns}, PRIMARY KEY ({state.key}))",
            f"INSERT INTO {self.name} VALUES {str(state.rows)[1:-1].replace('None', 'NULL')}",
        )

    def copied(self, state):
        return Counter(mirrors.run(self.target, f"SELECT {state.names} FROM {self.name}"))

    def total(self):
        """Run a consumer that keeps one sum for each increment, and return their total."""
        where = {"url": self.control, "target": self.target}
        with job_instance(f"sum of {self.name}", tables=["sums"], **where) as job:
            for taken in job.upstream(self.name):
                with taken:
                    query = f"SELECT sum(v) FROM {self.name} WHERE increment_id = {taken.key}"
                    total = taken.connection.scalar(sa.text(query))
                    taken.write("sums", [{"name": self.name, "total": total}])
        query = f"SELECT coalesce(sum(total), 0) FROM sums WHERE name = '{self.name}'"
        return mirrors.run(self.target, query)[0][0]


def mirror(scene):
    with job_instance(
        scene.name, url=scene.control, target=scene.target, atomic=scene.atomic
    ) as job:
        return job.mirror(scene.source, scene.name, workers=scene.workers)[scene.name]


def mirror_in_small_parts(scene):
    """For the helper, whose settings no other test shares."""
    feed.PART_BYTES = 1
    feeds._MOST_ROWS = 2
    mirror(scene)


@pytest.fixture
def kills(helper, control_url, target_url, new_database):
    """Yields a scene for each point, once a mirror was killed there on its way to `change`."""
    source = new_database()
    mirrors.run(target_url, "CREATE TABLE sums (name TEXT, total BIGINT, increment_id BIGINT)")
    mirrors.run(target_url, "CREATE INDEX by_increment ON sums (increment_id)")

    def prepare(scene, change):
        if change != "first load":
            scene.put(OLD)
            mirror(scene)
            assert scene.total() == OLD.total
        scene.put(CHANGES[change])
        return scene

    def sweep(change, way, side):
        scene = Scene(control_url, source, target_url, **WAYS[way])
        helper(warm_up, mirror_in_small_parts, prepare(scene, change))
        for point in itertools.count(1):
            here = prepare(replace(scene, name=f"point{point}"), change)
            code = helper(run_in_fork, mirror_in_small_parts, here, point, side)
            if code != -signal.SIGKILL:
                break
            yield here
        print(f"Swept {point - 1} points.")
        assert code == 0
        assert point > 2

    yield sweep
    helper(close_all)


def assert_ends_as(scene, state):
    mirror(scene)
    assert scene.copied(state) == Counter(state.rows)
    assert scene.total() == state.total
    control = ControlDb(scene.control)
    increments = list(control.increments(scene.name))
    assert {increment["status"] for increment in increments} == {"done"}
    assert mirror(scene).rows == len(state.rows)
    assert list(control.increments(scene.name)) == increments, "it has not come to rest"
    assert mirrors.key(scene.target, scene.name) == [state.key]
    assert {finding["kind"] for finding in control.findings(scene.name)} <= {"source_changed"}


def sweep_and_resume(kills, change, way, side):
    new = CHANGES[change]
    rows_at_kills = set()
    for killed in kills(change, way, side):
        if killed.name in mirrors.tables(killed.target):
            [(rows, total)] = mirrors.run(
                killed.target, f"SELECT count(*), sum(v) FROM {killed.name}"
            )
            rows_at_kills.add(rows)
            if change != "first load":
                assert total in (OLD.total, new.total)
                killed.total()  # whatever it takes now, it must end right
        assert_ends_as(killed, new)
        if change == "first load":
            [increment] = ControlDb(killed.control).increments(killed.name)
            assert increment["count_output"] == len(new.rows), "committed rows were written again"
    if change == "first load":
        assert bool(rows_at_kills & {1, 2, 3}) == (way != "atomic")


def sweep_and_go_back(kills, change, way, side):
    """A first load finds that one of its rows has stayed, and that the others have changed."""
    later = replace(OLD, rows=[(1, 1, LONG), *OLD.rows[1:]]) if change == "first load" else OLD
    for killed in kills(change, way, side):
        killed.put(later)
        assert_ends_as(killed, later)


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize(
    ("change", "way"), [("first load", "plain"), ("rows", "workers"), ("added column", "atomic")]
)
def test_a_mirror_that_is_killed_at_any_commit_is_finished(kills, change, way):
    sweep_and_resume(kills, change, way, side="")


@pytest.mark.servers("postgresql")
def test_a_piped_first_load_goes_on_where_it_was_killed(kills):
    sweep_and_resume(kills, "first load", "plain", side="target")


@pytest.mark.servers("mariadb")
@pytest.mark.parametrize(
    "sweep", [sweep_and_resume, pytest.param(sweep_and_go_back, marks=pytest.mark.matrix)]
)
def test_ddl_that_was_cut_short_is_finished_or_undone(kills, sweep):
    sweep(kills, "another type", "plain", side="target")


# The ledger's commits do not depend on the target, so these sweep only the target's.


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", CHANGES)
def test_every_change_in_every_way(kills, change, way):
    sweep_and_resume(kills, change, way, side="target")


@pytest.mark.exhaustive
@pytest.mark.parametrize("change", CHANGES)
def test_every_change_is_undone_if_the_source_goes_back(kills, change):
    sweep_and_go_back(kills, change, "plain", side="target")
