"""SIGKILL at each named point, just before and just after a commit, then recover and check.

A scenario is swept point by point, each under a job name of its own, until a run is no longer
killed.
"""

import gc
import itertools
import signal
from collections import Counter, namedtuple
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import pytest
import sqlalchemy as sa

import tests.support.targets  # noqa: F401
from etlmanage import ControlDb, job_instance
from etlmanage.db import close_all
from etlmanage.targets import open_target
from tests.support import engine, sql
from tests.support.crashes import run_in_fork, warm_up

pytest_plugins = ["tests.support.crashes"]
pytestmark = pytest.mark.timeout(600)

LOADED = sa.table("loaded", *map(sa.column, ["job", "n", "version", "increment_id", "run"]))
Loaded = namedtuple("Loaded", LOADED.c.keys())
NUMBERS = [0, 1, 2, 3]


@cache
def reader(url):
    return engine(url) if url.startswith("duckdb") else engine(url, poolclass=sa.QueuePool)


@dataclass(frozen=True)
class Scene:
    control: str
    target: str | None
    folder: Path
    job: str = "warm_up"
    item: str = "warm_up"
    """A work item, or jobs that load the same input into one table would stop each other."""
    version: int = 1
    """Of the source's data."""

    def instance(self, **options):
        where = {"url": self.control, "target": self.target, "work_item": self.item}
        return job_instance(self.job, version="1", **where, **options)

    def put(self, job, holder, numbers):
        id = job.increment_id if holder is job else holder.id
        same = {"job": self.job, "version": self.version, "increment_id": id, "run": job.id}
        rows = [{"n": n, **same} for n in numbers]
        if self.is_sql:
            holder.connection.execute(sa.insert(LOADED), rows)
        else:
            holder.connection.extend(rows)
        holder.count(output=len(numbers))

    @property
    def table(self):
        return "loaded"

    @property
    def is_sql(self):
        return not self.target.startswith("folder+")

    def rows(self):
        if not self.is_sql:
            found = open_target(self.target).state().rows
            return [Loaded(**row) for row in found if row["job"] == self.job]
        with reader(self.target).connect() as connection:
            return connection.execute(sa.select(LOADED).where(LOADED.c.job == self.job)).all()

    def records(self, view):
        """Of the job and its steps, oldest first."""
        query = f"SELECT * FROM {view} WHERE job = :job OR job LIKE :steps ORDER BY id"
        with reader(self.control).connect() as connection:
            names = {"job": self.job, "steps": f"{self.job}/%"}
            return connection.execute(sa.text(query), names).all()

    def runs(self):
        return [run for run in self.records("etl_instances") if run.parent_id is None]


def create_table(target):
    columns = "job VARCHAR(40), n INT, version INT, increment_id BIGINT, run BIGINT"
    sql(target, f"CREATE TABLE loaded ({columns})")


@pytest.fixture
def scene(control_url, target_url, tmp_path):
    create_table(target_url)
    return Scene(control_url, target_url, tmp_path)


@pytest.fixture
def kills(helper):
    """Yields a scene for each point, once `script` was killed there.

    `commits` says how many it makes at least: in the control database, and in the target. With 0
    for the first, only the target's are swept.
    """

    def sweep(script, scene, *, commits, prepare=lambda scene: scene):
        least, side = sum(commits), ""
        # DuckDB's control database is SQLite, whose commits have their own run.
        if not commits[0] or str(scene.target).startswith("duckdb"):
            least, side = commits[1], "target"
        helper(warm_up, script, prepare(scene))
        for point in itertools.count(1):
            here = prepare(replace(scene, job=f"point{point}", item=str(point)))
            code = helper(run_in_fork, script, here, point, side)
            if code != -signal.SIGKILL:
                break
            yield here
        assert code == 0
        print(f"Swept {point - 1} points.")
        assert point % 2 == 1
        assert least <= point // 2 <= 2 * least, "the tripwire misses commits, or invents them"

    yield sweep
    helper(close_all)
    reader.cache_clear()
    gc.collect()


def numbers(rows):
    return sorted(row.n for row in rows)


def assert_record_is_true(scene, rows):
    """No run is open, and each increment is done and counts the rows that carry its id."""
    instances, increments = scene.records("etl_instances"), scene.records("etl_increments")
    assert {run.status for run in instances} <= {"succeeded", "dead", "rolled_back"}
    assert {one.status for one in increments} == {"done"}
    counted = {one.id: one.count_output for one in increments if one.count_output}
    assert counted == Counter(row.increment_id for row in rows)
    assert [run.status for run in instances if run.parent_id is None][-1] == "succeeded"
    return instances


def assert_each_run_counts_its_rows(instances, rows):
    parents = {run.id: run.parent_id for run in instances}
    written = Counter(row.run for row in rows) + Counter(parents[row.run] for row in rows)
    assert {run.id: run.count_output for run in instances} == {id: written[id] for id in parents}


# Jobs with a source.


def load(scene):
    with scene.instance() as job:
        for window in job.offset_windows("numbers", start=0, end=4, size=2):
            with window:
                scene.put(job, window, range(window.start, window.end))


def chunked_load(scene, **options):
    with scene.instance(**options) as job:
        for window in job.offset_windows("numbers", start=0, end=4):
            with window:
                for chunk in window.chunks(range(window.start, window.end), 2):
                    scene.put(job, window, chunk)


def clearable_load(scene):
    chunked_load(scene, tables=["loaded"])


def assert_loaded_once(script, scene):
    before = scene.rows()
    script(scene)
    rows = scene.rows()
    assert numbers(rows) == NUMBERS
    assert set(before) <= set(rows)
    assert_each_run_counts_its_rows(assert_record_is_true(scene, rows), rows)


@pytest.mark.parametrize(("script", "commits"), [(load, (8, 2)), (chunked_load, (6, 3))])
def test_a_killed_load_resumes_without_gaps_or_duplicates(scene, kills, script, commits):
    for killed in kills(script, scene, commits=commits):
        assert_loaded_once(script, killed)


def test_a_kill_while_the_receipt_tables_are_made_does_no_harm(scene, kills, request):
    def drop_them(scene):
        if is_firebird:  # it drops no table that an open connection has used
            return replace(scene, target=new_firebird())
        for table in ("etl_receipt", "etl_receipt_owner"):
            sql(scene.target, f"DROP TABLE IF EXISTS {table}")
        return scene

    def new_firebird():
        create_table(url := request.getfixturevalue("firebird").new_database())
        return url

    is_firebird = scene.target.startswith("firebird")
    for killed in kills(load, scene, commits=(0, 3 + is_firebird), prepare=drop_them):
        assert_loaded_once(load, killed)


@pytest.mark.exhaustive("duckdb")
def test_a_killed_recovery_is_recovered(scene, kills, helper):
    def kill_after_the_first_chunk(scene):
        assert helper(run_in_fork, chunked_load, scene, 2, "target") == -signal.SIGKILL
        return scene

    chunked_load(replace(scene, job="first_use"))  # or the first commit would be the receipts' DDL
    for killed in kills(chunked_load, scene, commits=(6, 3), prepare=kill_after_the_first_chunk):
        assert_loaded_once(chunked_load, killed)


def asked_to(command):
    def prepare(scene):
        clearable_load(scene)
        getattr(ControlDb(scene.control), command)(scene.job, start=0, end=4)
        return replace(scene, version=2)

    return prepare


def test_a_killed_replay_leaves_the_old_rows_or_the_new_and_is_finished(scene, kills):
    old, new = ([(n, version) for n in NUMBERS] for version in (1, 2))
    for killed in kills(clearable_load, scene, commits=(4, 2), prepare=asked_to("replay")):
        before = killed.rows()
        assert sorted((row.n, row.version) for row in before) in (old, new)
        clearable_load(killed)
        rows = killed.rows()
        assert sorted((row.n, row.version) for row in rows) == new
        assert before[0].version == 1 or set(rows) == set(before), "replayed twice"
        assert {row.increment_id for row in rows} == {before[0].increment_id}
        assert_record_is_true(killed, rows)


@pytest.mark.servers("sqlite")
def test_a_commit_that_is_not_sql_is_swept_too(control_url, tmp_path, kills):
    scene = Scene(control_url, f"folder+file://{tmp_path}", tmp_path)
    test_a_killed_load_resumes_without_gaps_or_duplicates(scene, kills, chunked_load, (6, 3))
    scene = replace(
        scene, control=f"sqlite:///{tmp_path}/second.db", target=f"{scene.target}/replayed"
    )
    (tmp_path / "replayed").mkdir()
    test_a_killed_replay_leaves_the_old_rows_or_the_new_and_is_finished(scene, kills)


@pytest.mark.exhaustive("duckdb")
def test_a_killed_retraction_is_finished(scene, kills):
    for killed in kills(clearable_load, scene, commits=(4, 2), prepare=asked_to("retract")):
        assert numbers(killed.rows()) in (NUMBERS, [])
        clearable_load(killed)
        assert killed.rows() == []
        [window] = killed.records("etl_increments")
        assert (window.status, window.count_output) == ("skipped", 0)
        assert {run.status for run in killed.runs()} <= {"succeeded", "dead"}


def send(scene):
    with scene.instance() as job, (scene.folder / scene.job).open("a", buffering=1) as outbox:
        for item in job.items("keys", ["a", "b"]):
            with item:
                if item.position is None:
                    print(item.id, item.key, "head", file=outbox)
                    item.checkpoint("head")
                print(item.id, item.key, "tail", file=outbox)
                item.count(output=2)


def test_without_a_target_only_the_work_since_the_last_commit_is_repeated(
    control_url, tmp_path, kills
):
    for point, killed in enumerate(
        kills(send, Scene(control_url, None, tmp_path), commits=(10, 0)), 1
    ):
        send(killed)
        sent = Counter((tmp_path / killed.job).read_text().splitlines())
        items = killed.records("etl_increments")
        parts = [f"{one.id} {one.item_key} {part}" for one in items for part in ("head", "tail")]
        assert list(sent) == parts
        assert [(one.item_key, one.status, one.count_output) for one in items] == [
            ("a", "done", 2),
            ("b", "done", 2),
        ]
        assert sent.total() - len(sent) <= point % 2, "a kill after a commit repeats nothing"
        assert {run.status for run in killed.runs()} <= {"succeeded", "dead"}


# Jobs without a source. Each writes its highest number with its last commit.


def sourceless(scene):
    with scene.instance() as job:
        for chunk in job.chunks(NUMBERS[:-1], 2):
            scene.put(job, job, chunk)
        scene.put(job, job, NUMBERS[-1:])


def in_steps(scene):
    def write(step, n):
        scene.put(step, step, [n])
        return n

    with scene.instance(params={"day": 1}) as job:
        assert job.partitions("part", write, [0], workers=1) == {0: 0}
        scene.put(job, job, NUMBERS[1:])


def all_or_nothing(scene):
    def keyed(step):
        for item in step.items("keys", [0]):
            with item:
                scene.put(step, item, [item.key])

    with scene.instance(atomic=True) as job:
        job.step("keyed", keyed)
        scene.put(job, job, NUMBERS[1:])


@pytest.mark.parametrize(
    ("script", "commits", "new_work"),
    [
        (sourceless, (4, 3), NUMBERS),
        (in_steps, (8, 2), NUMBERS),
        (all_or_nothing, (8, 1), [1, 2, 3]),
    ],
)
def test_a_killed_run_is_resumed_unless_its_last_commit_is_in_the_target(
    scene, kills, script, commits, new_work
):
    for killed in kills(script, scene, commits=commits):
        before = killed.rows()
        had_finished = numbers(before) == NUMBERS
        if script is all_or_nothing:
            assert had_finished or not before
        script(killed)
        rows = killed.rows()
        assert numbers(rows) == sorted(NUMBERS + new_work * had_finished), (
            "after a success, a run is new work"
        )
        assert set(before) <= set(rows)
        instances = assert_record_is_true(killed, rows)
        *victim, _ = (run.status for run in instances if run.parent_id is None)
        assert victim == ["succeeded"] if had_finished else victim in ([], ["dead"])
        if script is not sourceless:  # whose checkpoints outlive a dead run
            writers = {row.run for row in rows}
            assert {run.status for run in instances if run.id in writers} == {"succeeded"}
        else:
            assert len({row.increment_id for row in rows}) == 1 + had_finished
        assert_each_run_counts_its_rows(instances, rows)


# A table with keys, and a consumer that sums each increment.


def keyed_copy(scene):
    """The second window takes a row from the first at a checkpoint. A deletion takes another."""
    versions = [[{"n": 0}, {"n": 1}, {"n": 2}], [{"n": 2}, {"n": 3}]][: scene.version]
    same = {"job": scene.job, "version": scene.version}
    with scene.instance(keys={"latest": ("job", "n")}) as job:
        for window in job.offset_windows("versions", start=0, end=scene.version, size=1):
            with window:
                for chunk in window.chunks(versions[window.start], 3):
                    window.write("latest", [row | same for row in chunk])
        if scene.version == 2:
            job.delete_missing("latest", [(scene.job, n) for n in (1, 2, 3)])


def summing(scene):
    with replace(scene, job=f"sum of {scene.job}").instance(tables=["loaded"]) as job:
        for taken in job.upstream(scene.job):
            with taken:
                total = sa.select(sa.func.sum(sa.column("n") + 10).label("n"))
                found = taken.connection.scalar(
                    total.select_from(sa.table("latest")).where(taken.where())
                )
                taken.write("loaded", [{"job": scene.job, "n": found or 0}])


@pytest.mark.parametrize("victim", [keyed_copy, summing])
@pytest.mark.exhaustive("duckdb")
def test_consumers_hear_of_taken_rows_whatever_is_killed(scene, kills, victim):
    columns = "job VARCHAR(40), n INT, version INT, increment_id BIGINT, PRIMARY KEY (job, n)"
    sql(scene.target, f"CREATE TABLE latest ({columns})")

    def prepare(scene):
        keyed_copy(scene)
        summing(scene)
        scene = replace(scene, version=2)
        if victim is summing:
            keyed_copy(scene)
        return scene

    commits = (6, 4) if victim is keyed_copy else (0, 3)
    for killed in kills(victim, scene, commits=commits, prepare=prepare):
        keyed_copy(killed)
        summing(killed)
        assert numbers(killed.rows()) == [11, 12 + 13]


# Starting over, renaming, and the recount.


def reset_load(scene):
    with scene.instance(tables=["loaded"]) as job:
        for window in job.offset_windows("numbers", start=0, end=4):
            with window:
                scene.put(job, window, NUMBERS)


@pytest.mark.exhaustive("duckdb")
def test_a_killed_reset_is_finished(scene, kills):
    def prepare(scene):
        reset_load(scene)
        ControlDb(scene.control).reset(scene.job)
        return replace(scene, version=2)

    for killed in kills(reset_load, scene, commits=(12, 4), prepare=prepare):
        reset_load(killed)
        assert sorted((row.n, row.version) for row in killed.rows()) == [(n, 2) for n in NUMBERS]


@pytest.mark.exhaustive("duckdb")
def test_a_killed_relabelling_is_finished(scene, kills):
    def prepare(scene):
        reset_load(replace(scene, job=f"old {scene.job}"))
        ControlDb(scene.control).rename_job(f"old {scene.job}", scene.job)
        return scene

    for killed in kills(reset_load, scene, commits=(4, 1), prepare=prepare):
        reset_load(killed)
        assert (killed.rows(), len(open_target(scene.target).receipts_of(killed.job))) == ([], 1)


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_a_killed_recount_loads_its_late_row_once(scene, kills):
    source = f"sqlite:///{scene.folder}/source.db"
    sql(source, "CREATE TABLE numbers (n INT)")

    def prepare(scene):
        sql(source, "DELETE FROM numbers")
        sql(source, "INSERT INTO numbers VALUES (0), (1), (3)")
        recounting(scene)
        sql(source, "INSERT INTO numbers VALUES (2)")
        return scene

    for killed in kills(recounting, scene, commits=(6, 2), prepare=prepare):
        recounting(killed)
        assert (numbers(killed.rows()), ControlDb(scene.control).findings()) == (NUMBERS, [])


def recounting(scene):
    source = {"db": f"sqlite:///{scene.folder}/source.db", "column": "numbers.n"}
    with scene.instance(tables=["loaded"]) as job:
        for window in job.offset_windows("numbers", start=0, replay_late="1d", **source):
            with window:
                scene.put(job, window, [row.n for row in window.read()])


@pytest.mark.parametrize("is_keyed", [False, True], ids=["tables", "keys"])
@pytest.mark.exhaustive("duckdb")
def test_a_killed_mending_adds_its_late_rows_once_and_keeps_a_purged_one(scene, kills, is_keyed):
    source, script = f"sqlite:///{scene.folder}/source.db", partial(plain_copy, is_keyed=is_keyed)
    sql(
        source, "CREATE TABLE numbers (job TEXT, n INT, version INT, run INT, PRIMARY KEY (job, n))"
    )
    if is_keyed:
        sql(scene.target, "CREATE UNIQUE INDEX by_key ON loaded (job, n)")

    def fill(scene, *given):
        sql(source, "DELETE FROM numbers")
        rows = ", ".join(f"('{scene.job}', {n}, 1, 0)" for n in given)
        sql(source, f"INSERT INTO numbers VALUES {rows}")

    def prepare(scene):
        fill(scene, 0, 3)
        script(scene)
        assert count_downstream(scene) == [2]
        fill(scene, 1, 2, 3)
        return scene

    # The ledger's commits are those of any replay, so one kind of control database will do.
    commits = (6, 2) if scene.control.startswith("sqlite") else (0, 2)
    for killed in kills(script, scene, commits=commits, prepare=prepare):
        assert numbers(killed.rows()) in ([0, 3], NUMBERS)
        script(killed)
        assert (numbers(killed.rows()), count_downstream(killed)) == (NUMBERS, [4])
        assert ControlDb(scene.control).findings() == []


def plain_copy(scene, is_keyed):
    source = {"db": f"sqlite:///{scene.folder}/source.db", "column": "numbers.n"}
    declared = {"keys": {scene.table: ("job", "n")}} if is_keyed else {"tables": [scene.table]}
    with scene.instance(**declared) as job:
        for window in job.offset_windows("numbers", start=0, end=4, **source):
            with window:
                window.write(scene.table, window.read())


def count_downstream(scene):
    """Run a consumer that stores the number of rows of each increment. Returns those."""
    consumer = replace(scene, job=f"count_{scene.job}")
    rows = Counter(row.increment_id for row in scene.rows())
    with consumer.instance(tables=[consumer.table]) as job:
        for taken in job.upstream(scene.job):
            with taken:
                consumer.put(job, taken, [rows[taken.key]])
    return numbers(consumer.rows())


# The control database's own migration.


def migrate(url):
    ControlDb(url).upgrade()


@pytest.mark.exhaustive
@pytest.mark.servers("mariadb")
def test_a_migration_that_is_killed_after_any_statement_is_finished(new_database, helper):
    def shape(url):
        columns = "information_schema.columns WHERE table_schema = DATABASE()"
        indexes = "information_schema.statistics WHERE table_schema = DATABASE()"
        return (
            sorted(sql(url, f"SELECT table_name, column_name, column_type FROM {columns}")),
            sorted(sql(url, f"SELECT table_name, index_name, column_name FROM {indexes}")),
        )

    helper(migrate, whole := new_database())
    for point in itertools.count(2, step=2):
        code = helper(run_in_fork, migrate, url := new_database(), point)
        if code != -signal.SIGKILL:
            break
        helper(migrate, url)
        helper(close_all)
        assert shape(url) == shape(whole)
    print(f"Swept {point // 2 - 1} points.")
    assert code == 0 and point > 100
