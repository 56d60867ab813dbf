"""What every kind of target must do. A new kind needs a class like `Sql`, and a line in KINDS."""

import pickle
from contextlib import suppress
from dataclasses import replace

import pytest
import sqlalchemy as sa

import tests.support.targets  # noqa: F401
from etlmanage import ControlDb, LedgerMismatch, ReplayRefused, Superseded, UsageError, job_instance
from etlmanage.db import close_all
from etlmanage.model.records import (
    IncrementRecord,
    IncrementStatus,
    Label,
    Piece,
    Progress,
    Receipt,
    SourceKind,
    SourceRecord,
)
from etlmanage.targets import open_target
from etlmanage.targets.base_write import Assignment, Write
from etlmanage.targets.table_names import TableName
from etlmanage.values.rows.feeds import Feed
from tests.support import engine, rows, sql
from tests.support.dialects import unknown
from tests.support.lakes import Lake

pytestmark = pytest.mark.each_server

OURS = ("loaded", "etl_receipt", "etl_receipt_owner", "etl_receipt_open")
LOADED = TableName(None, "loaded")


def by_hand(holder, numbers):
    """The connection of a `Write`, or of a script's increment, which has to count its rows."""
    if isinstance(holder, Write):
        return holder.connection()
    holder.count(output=len(numbers))
    return holder.connection


class Sql:
    def __init__(self, url):
        self.url = url
        columns = (sa.Column(name, sa.BigInteger) for name in ("n", "increment_id"))
        sql(url, sa.schema.CreateTable(sa.Table("loaded", sa.MetaData(), *columns)))

    def put(self, holder, id, numbers):
        connection = by_hand(holder, numbers)
        for n in numbers:
            connection.exec_driver_sql(f"INSERT INTO loaded VALUES ({n}, {id})")

    def numbers(self):
        return rows.numbers(self.url)


class Folder:
    def __init__(self, url):
        self.url = url

    def put(self, holder, id, numbers):
        by_hand(holder, numbers).extend({"n": n, "increment_id": id} for n in numbers)

    def numbers(self):
        return sorted(row["n"] for row in open_target(self.url).state().rows)


class Delta(Lake):
    def put(self, holder, id, numbers):
        rows = [{"n": n} for n in numbers]
        if isinstance(holder, Write):
            holder.put(LOADED, Feed(rows), None, set)
        else:
            holder.write("loaded", rows)


KINDS = {
    "sqlite": lambda new, folder: Sql(new("sqlite")),
    "postgresql": lambda new, folder: Sql(new("postgres")),
    "mariadb": lambda new, folder: Sql(new("mariadb")),
    "duckdb": lambda new, folder: Sql(f"duckdb:///{folder}/warehouse.duckdb"),
    "firebird": lambda new, folder: Sql(new("firebird")),
    "unknown": lambda new, folder: Sql(unknown(new("postgres"))),
    "folder": lambda new, folder: Folder(f"folder+file://{folder}"),
    "delta": lambda new, folder: Delta(f"delta+file://{folder}/lake"),
    "delta-s3": lambda new, folder: Delta(new("s3_lake")),
}


def pytest_generate_tests(metafunc):
    named = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "place" in metafunc.fixturenames and "place" not in named:
        kinds = ["yours"] if metafunc.config.getoption("target_url") else list(KINDS)
        metafunc.parametrize("place", kinds, indirect=True)


def yours(request):
    """The database of --target-url, from which it drops only tables that it has made."""
    url = request.config.getoption("target_url")

    def there():
        with engine(url).connect() as db:
            return [name for name in OURS if sa.inspect(db).has_table(name)]

    def drop():
        close_all()
        for name in there():
            sql(url, f"DROP TABLE {name}")

    if found := there():
        pytest.exit(f"--target-url has the table {found[0]}. Name an empty database or schema.", 2)
    request.addfinalizer(drop)
    return Sql(url)


@pytest.fixture
def place(request, tmp_path, monkeypatch, _databases_to_drop):
    def new(name):
        server = request.getfixturevalue(name)
        if isinstance(server, Lake):
            return server.url
        _databases_to_drop.append((server, url := server.new_database()))
        return url

    monkeypatch.setenv("ETLMANAGE_URL", f"sqlite:///{tmp_path}/control.db")
    return yours(request) if request.param == "yours" else KINDS[request.param](new, tmp_path)


# The interface.

SOURCE = SourceRecord(id=0, job_id=0, name="ids", kind=SourceKind.OFFSET, size="2", start=0)
LABEL = Label(control_guid="ours", family="load", job="load", work_item=None, source=SOURCE)
DONE = {"generation": 1, "outcome": IncrementStatus.DONE}


def receipt(id=5, epoch=None, **state):
    given = {"piece": Piece(start=0, end=2), "label": LABEL, **state}
    return Receipt(increment_id=id, epoch=epoch or id, **given)


def record_of(one):
    return IncrementRecord(
        id=one.increment_id, epoch=one.epoch, job_id=1, source_id=1, piece=one.piece
    )


@pytest.fixture
def target(place):
    found = open_target(place.url).for_tables((LOADED,), ())
    assert found.owner("ours") == "ours"
    return found


@pytest.fixture
def begin(target):
    """`begin(receipt)` opens the write of that attempt."""
    writes = []

    def open_write(one):
        assignment = Assignment(
            record=record_of(one),
            ledger=None,
            tables=(LOADED,),
            has_receipt=one.increment_id in target.receipts([one.increment_id]),
        )
        writes.append(target.write(assignment))
        return writes[-1]

    yield open_write
    for write in writes:
        write.close()


@pytest.fixture
def commit(place, begin):
    def load(one, numbers=()):
        write = begin(one)
        try:
            place.put(write, one.increment_id, numbers)
            write.commit(one)
        finally:
            write.close()

    return load


def test_the_first_control_database_owns_it_until_another_adopts_it(target, commit):
    commit(receipt(5))
    commit(receipt(6, label=replace(LABEL, work_item="north")))
    assert target.owner("theirs") == "ours"
    target.adopt("theirs", "load", ["north"])
    assert target.owner("third") == "theirs"
    assert [one.label.control_guid for one in target.receipts_of("load")] == ["ours", "theirs"]


def test_a_receipt_comes_back_whole_and_with_its_rows(place, target, commit):
    progress = Progress(position='"é"', chunk_items=3, counts={"output": 2, "mine": 7})
    one = receipt(**DONE, instance_id=4, finished_epoch=5, progress=progress)
    commit(one, [1, 2])
    assert pickle.loads(pickle.dumps(target)).receipts([5, 6]) == {5: one}
    assert place.numbers() == [1, 2]


def test_names_and_keys_come_back_whatever_their_text(target, commit):
    label = replace(LABEL, family="lo'ad_%[漢]", job="😀", work_item="north ")
    one = receipt(label=label, piece=Piece(item_key=""), progress=Progress(position="é" * 40_000))
    commit(one)
    assert (target.receipts_of(label.family), target.receipts_of("lo'ad")) == ([one], [])


def test_what_is_not_committed_is_dropped(place, target, begin):
    write = begin(receipt())
    place.put(write, 5, [1])
    write.roll_back()
    place.put(write, 5, [2])
    write.commit(checkpoint := receipt(progress=Progress(position="2")))
    write.begin()
    place.put(write, 5, [3])
    write.close()
    assert (place.numbers(), target.receipts([5])) == ([2], {5: checkpoint})


def test_it_says_when_a_rollback_would_lose_work(place, begin):
    write = begin(receipt())
    mark = write.write_marker()
    assert not write.wrote_since(mark)
    place.put(write, 5, [1])
    assert write.wrote_since(mark) and write.is_dirty() and write.has_output()
    assert not write.close_if_idle()


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_takeover_shuts_the_older_attempt_out(place, target, begin, commit, has_checkpoint):
    progress = Progress(position="1" if has_checkpoint else None)
    if has_checkpoint:
        commit(receipt(progress=progress), [1])
    old, new = begin(receipt()), receipt(epoch=8)
    assert target.take_over(new, record_of(new), None) == replace(new, progress=progress)
    place.put(old, 5, [2])
    with pytest.raises(Superseded):
        old.commit(receipt(**DONE))
    old.close()
    commit(receipt(epoch=8, **DONE), [3])
    assert place.numbers() == [1] * has_checkpoint + [3]


def test_a_late_takeover_changes_nothing(target, commit):
    commit(done := receipt(epoch=9, **DONE))
    assert target.take_over(receipt(epoch=8), record_of(done), None) == done


@pytest.mark.parametrize("commits", [False, True])
def test_clearing_takes_only_its_own_rows_and_only_with_the_commit(place, begin, commit, commits):
    commit(receipt(5, **DONE), [1, 2])
    commit(receipt(6, **DONE), [3])
    write = begin(receipt(5))
    assert write.clear(required=False) == {"loaded": 2}
    place.put(write, 5, [4])
    assert write.count_rows() == {"loaded": 1}
    if commits:
        write.commit(receipt(5, **DONE))
    write.close()
    assert place.numbers() == ([3, 4] if commits else [1, 2, 3])


def mend(write, numbers, may_add=lambda holders: None):
    write.begin_mending()
    return write.add_lacking(LOADED, Feed([{"n": n} for n in numbers]), None, ["n"], may_add)


@pytest.mark.parametrize("commits", [False, True])
def test_mending_adds_what_the_increment_lacks_or_is_refused(place, begin, commit, commits):
    commit(receipt(5, **DONE), [1, 2])
    commit(receipt(6, **DONE), [3, 4])
    commit(receipt(7, **DONE), [5])
    write, asked, added = begin(receipt(5)), [], []
    with suppress(ReplayRefused):
        done = mend(write, [2, 3, 9], asked.append)
        assert (done.rows, done.added, asked) == (3, 2, [{5, 6}])
        assert write.count_rows() == {"loaded": 4}
        added = [3, 9]
    if commits:
        write.commit(receipt(5, **DONE))
    write.close()
    assert place.numbers() == sorted([1, 2, 3, 4, 5, *(added if commits else [])])


def refuse(holders):
    raise ReplayRefused("they are held")


@pytest.mark.parametrize(("numbers", "how"), [([1, 2], [refuse]), ([2, None], [])])
def test_a_mending_that_is_refused_has_added_nothing(place, begin, commit, numbers, how):
    commit(receipt(5, **DONE), [1])
    write = begin(receipt(5))
    with pytest.raises(ReplayRefused):
        mend(write, numbers, *how)
    write.commit(receipt(5, **DONE))
    write.close()
    assert place.numbers() == [1]


def test_it_counts_the_keys_that_a_replay_has_lost_unless_it_cannot(place, begin, commit):
    commit(receipt(5, **DONE), [1, 2, 3])
    commit(receipt(6, **DONE), [4])
    write = begin(receipt(5))
    write.remember_keys([LOADED], ["n"])
    write.clear(required=False)
    place.put(write, 5, [2, 7, 8])
    assert write.count_forgotten() == ({} if isinstance(place, Folder) else {"loaded": 2})


def test_a_survey_finds_the_newest_attempt_of_the_job_and_work_item(target, commit):
    others = (replace(LABEL, work_item="north"), replace(LABEL, family="LOAD"))
    for one in (receipt(5, 9), receipt(6), receipt(10, label=others[0])):
        commit(one)
    commit(receipt(11, 12, label=others[1]))
    survey = target.survey("load", None, [6, 7])
    assert (survey.newest, survey.receipts) == (receipt(5, 9), {6: receipt(6)})
    assert (survey.highest_increment, target.highest_id()) == (11, 12)
    assert [one.increment_id for one in target.receipts_of("load")] == [5, 6, 10]


# Under a job.


def load(place, *, fail_at=None, shift=0, every=1):
    with job_instance("load", target=place.url, tables=["loaded"]) as job:
        for window in job.offset_windows("ids", start=0, end=8, size=4):
            with window:
                for chunk in window.chunks(range(window.start, window.end, every), 2):
                    place.put(window, window.id, [n + shift for n in chunk])
                    if fail_at in chunk:
                        raise KeyError


def test_a_failed_job_goes_on_from_its_checkpoint(place):
    with pytest.raises(KeyError):
        load(place, fail_at=6)
    assert place.numbers() == [0, 1, 2, 3, 4, 5]
    load(place, shift=10)
    assert place.numbers() == [0, 1, 2, 3, 4, 5, 16, 17]


def test_an_increment_is_replayed_whole_or_not_at_all_and_can_be_retracted(place):
    load(place)
    ControlDb().replay("load", start=0, end=4)
    with pytest.raises(ReplayRefused, match="4 rows with 2"):
        load(place, every=2)
    assert place.numbers() == list(range(8))
    ControlDb().replay("load", start=0, end=4)
    ControlDb().retract("load", start=4, end=8)
    load(place, shift=10)
    assert place.numbers() == [10, 11, 12, 13]


def test_write_stamps_counts_and_replaces_rows(place):
    def run(shift):
        with job_instance("load", target=place.url, tables=["loaded"]) as job:
            for window in job.offset_windows("ids", start=0, end=4, size=2):
                with window:
                    rows = ({"n": n + shift} for n in range(window.start, window.end))
                    assert window.write("loaded", rows) == 2

    run(0)
    ControlDb().replay("load", start=2, end=4)
    run(10)
    assert place.numbers() == [0, 1, 12, 13]
    assert [one["count_output"] for one in ControlDb().increments("load")] == [2, 2]


def test_a_late_row_is_added_or_reported_and_a_purged_row_stays(place, tmp_path):
    def copy():
        tracked = {"db": source, "column": "numbers.n", "start": 0, "end": 4}
        with job_instance("load", target=place.url, tables=["loaded"]) as job:
            for window in job.offset_windows("ids", **tracked):
                with window:
                    window.write("loaded", window.read())

    source = f"sqlite:///{tmp_path}/source.db"
    sql(source, "CREATE TABLE numbers (n INT PRIMARY KEY)")
    sql(source, "INSERT INTO numbers VALUES (0), (3)")
    copy()
    sql(source, "DELETE FROM numbers WHERE n = 0")
    sql(source, "INSERT INTO numbers VALUES (1), (2)")
    copy(), copy()
    outcome = place.numbers(), [finding["kind"] for finding in ControlDb().findings()]
    assert outcome == (([0, 3], ["late_rows"]) if isinstance(place, Folder) else ([0, 1, 2, 3], []))


def test_its_receipts_rebuild_a_lost_ledger(place, tmp_path, monkeypatch):
    with pytest.raises(KeyError):
        load(place, fail_at=6)
    monkeypatch.setenv("ETLMANAGE_URL", f"sqlite:///{tmp_path}/new.db")
    with pytest.raises(LedgerMismatch):
        load(place)
    assert ControlDb().reconcile("load", place.url).added == 2
    load(place)
    assert place.numbers() == list(range(8))


@pytest.mark.parametrize("place", ["folder", "delta"], indirect=True)
def test_a_kind_without_a_shared_transaction_says_so(place):
    with pytest.raises(UsageError, match="Pass atomic=False"):
        with job_instance("load", target=place.url, tables=["loaded"], atomic=True):
            pass
