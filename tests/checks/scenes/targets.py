"""A target from which someone has removed rows, or to which someone has added some."""

from etlmanage import ControlDb
from tests.support import sql
from tests.support.days import plain
from tests.support.history import ok
from tests.support.scenes import (
    ALL,
    CANNOT_CLEAR,
    EITHER,
    KEYS,
    STUCK,
    Scenes,
    Way,
    copy_days,
    copy_files,
    in_step,
    send_mail,
)

scenes = Scenes()
WITHOUT, IF_THERE = "without the old rows", "the source still has all the rows"


def empty(site, statement="DELETE FROM o"):
    site.tick()
    sql(site.target, statement)
    site.tick()


def read_cursor(site, job):
    for read in job.cursor("changes", start=0):
        with read:
            if read.position == 0:
                read.write("o", [{"id": 7, "v": 7}, {"id": 8, "v": 8}])
            read.checkpoint(1)


def declare_transient(site):
    site.options["transient"] = ["o"]


@scenes.add(
    "emptied",
    Way("replay --all", ALL, 10, says=IF_THERE),
    Way("accept", [], 10, says=WITHOUT),
    Way(None, [], 10, says='pass transient=["o"]', before=declare_transient),
    keys=EITHER,
)
def truncated(site):
    site.consumer = {}
    empty(site)


@scenes.add("emptied", Way("replay --all", ALL), Way("accept", [], says=WITHOUT))
def in_a_job_without_a_work_item_beside_one_with(site):
    site.options = {}
    site.tick()
    with site.job(work_item="other"):
        empty(site)


@scenes.add("emptied", Way("replay --all", ALL, 10), Way("accept", [], 10, says=WITHOUT))
def filled_by_a_step(site):
    site.script = in_step("days")
    truncated(site)


@scenes.add(
    "emptied",
    Way("accept", [], 10, says=WITHOUT),
    Way("replay --all --allow-shrink", [2, 3, 4], 9, says="drop from the job's output and its"),
    keys=EITHER,
)
def after_a_purge(site):
    site.consumer = {}
    site.tick()
    site.purge(1)
    empty(site)


@scenes.add("emptied", Way("replay --all", [2, 3, 4], says=IF_THERE), Way("accept", []), keys=KEYS)
def after_a_purge_that_no_consumer_minds(site):
    site.tick()
    site.purge(1)
    empty(site)


def create_table(site):
    site.create_copy(keyed=site.keyed)


def let_script_create_table(site):
    def body(window):
        columns = "id INT, v INT, at DATETIME, who TEXT, increment_id BIGINT"
        window.connection.exec_driver_sql(f"CREATE TABLE IF NOT EXISTS o ({columns})")
        plain(window)

    site.body = body


@scenes.add(
    "emptied",
    Way("replay --all", ALL, 10, says="Create the table", before=create_table),
    Way("reset", ALL, 10, says="If the script makes the table", before=let_script_create_table),
    Way("accept", [], 10, says=WITHOUT, before=create_table),
)
def dropped(site):
    site.consumer = {}
    empty(site, "DROP TABLE o")


@scenes.add(
    "emptied",
    Way("accept", [], 10, says=WITHOUT, before=create_table),
    Way("replay --all --allow-shrink", [2, 3, 4], 9, says="what it has lost", before=create_table),
    Way(
        "reset --allow-shrink",
        [2, 3, 4],
        9,
        says="what it has lost",
        before=let_script_create_table,
    ),
)
def dropped_after_a_purge(site):
    site.consumer = {}
    site.tick()
    site.purge(1)
    empty(site, "DROP TABLE o")


@scenes.add("emptied", Way("accept", ALL, says="would double them"))
def swapped_for_rows_without_ids(site):
    sql(site.target, "CREATE INDEX by_increment ON o (increment_id)")
    empty(site, "UPDATE o SET increment_id = NULL")


@scenes.add("emptied", Way("replay --all", ALL, 10), Way("accept", ALL, 10), keys=KEYS)
def swapped_for_keyed_rows_without_ids(site):
    site.consumer = {}
    swapped_for_rows_without_ids(site)


@scenes.add(
    "emptied",
    Way("accept", [], 15, says=WITHOUT),
    Way("reset", [7, 8], 15, says=IF_THERE),
    keys=EITHER,
)
def of_a_cursor(site):
    site.script = read_cursor
    truncated(site)


@scenes.add(
    "emptied",
    Way("accept", [], 15, says=WITHOUT),
    Way("reset", [7, 8], 30, says="takes all of its input a second time"),
)
def of_a_cursor_with_a_history(site):
    site.script, site.consumer = read_cursor, {"follow_replays": False}
    empty(site)


@scenes.add("emptied", Way("replay --all", ALL, 10, says=IF_THERE), Way("accept", [], 10))
def of_files(site):
    site.script = copy_files
    site.put_files()
    truncated(site)


@scenes.add("emptied", Way("replay --all", [3, 4], says=IF_THERE), Way("accept", []))
def after_a_mark_was_set(site):
    site.plan = {"end": "2024-01-01"}
    site.tick()
    ok("mark", "copy", "--set", "2024-01-02", "--reason", "loaded elsewhere")
    site.plan = {}
    empty(site)


@scenes.add("emptied", Way("replay --all", ALL, left=STUCK, says=CANNOT_CLEAR), Way("accept", []))
def with_a_consumer_that_cannot_clear(site):
    site.others = [send_mail]
    empty(site)


@scenes.add("emptied", Way("replay --all", ALL, 10), Way("accept", [], 10))
def with_a_history(site):
    site.consumer = {"follow_replays": False}
    empty(site)


@scenes.add("emptied", Way("accept", []), Way("reset", [*ALL, 7, 8], says=IF_THERE))
def of_a_cursor_and_windows(site):
    site.script = lambda site, job: (read_cursor(site, job), copy_days(site, job))
    empty(site)


@scenes.add("emptied", Way("replay --all", ALL, 10), Way("accept", ALL, 0))
def of_a_consumer(site):
    site.consumer = {}
    empty(site, "DELETE FROM sums")


@scenes.add("emptied", Way("replay --all", ALL), Way("accept", []))
def of_unmarked_rows(site):
    def script(site, job):
        for batch in job.unmarked_rows("inbox", column="inbox.taken_by", size=9):
            with batch:
                rows = f"SELECT v AS id, v FROM inbox WHERE taken_by = {batch.id}"
                batch.write("o", batch.connection.exec_driver_sql(rows))

    sql(site.target, "CREATE TABLE inbox (v INT, taken_by BIGINT)")
    sql(site.target, "INSERT INTO inbox (v) VALUES (1), (2), (3), (4)")
    site.script = script
    empty(site)


@scenes.add("emptied", Way("replay --all", ALL, says="without a source"), Way("accept", []))
def filled_also_by_a_step_without_a_source(site):
    def script(site, job):
        copy_days(site, job)
        if not site.kept:
            site.kept["once"] = job.step("once", lambda step: step.write("o", [{"id": 9, "v": 9}]))

    site.script = script
    empty(site)


def verify(site, statement):
    site.tick()
    sql(site.target, statement)
    ControlDb().verify("copy")
    site.tick()


ERASE_ROW_1 = "DELETE FROM o WHERE id = 1"


@scenes.add(
    "target_changed",
    Way("accept", [2, 3, 4], 10, says="If that is right"),
    Way("replay", ALL, 10, says="If the source still has its rows"),
    keys=EITHER,
)
def row_is_missing(site):
    site.consumer = {}
    verify(site, ERASE_ROW_1)


@scenes.add("target_changed", Way("accept", [2, 3, 4]), Way("replay", ALL))
def row_of_a_file_is_missing(site):
    site.script = copy_files
    site.put_files()
    verify(site, ERASE_ROW_1)


@scenes.add("target_changed", Way("accept", [2, 3, 4], 10), Way("replay", ALL, 10))
def row_of_a_step_is_missing(site):
    site.script = in_step("days")
    site.consumer = {}
    verify(site, ERASE_ROW_1)


@scenes.add(
    "target_changed",
    Way("accept", [2, 3, 4], left=["late_rows"]),
    Way("replay", [*ALL, 4], says="if none has moved in"),
)
def row_is_missing_where_another_has_moved_in(site):
    site.tick()
    site.move(4, day=1)
    verify(site, ERASE_ROW_1)


@scenes.add(
    "target_changed",
    Way("accept", [*ALL, 9], 10, says="If that is right"),
    Way("replay --allow-shrink", ALL, 10, says="lose its other rows"),
    keys=EITHER,
)
def row_was_added(site):
    site.consumer = {}
    verify(site, "INSERT INTO o SELECT 9, 9, at, who, increment_id FROM o WHERE id = 1")


@scenes.add(
    "target_changed",
    Way("accept", [2, 3, 4], 10),
    Way("replay --allow-shrink", [1, 3, 4], 8, says="lose its other rows"),
    keys=EITHER,
)
def each_side_lacks_a_row(site):
    site.consumer = {}
    site.tick()
    site.purge(2)
    verify(site, ERASE_ROW_1)


@scenes.add("target_changed", Way("accept", ALL, says="would double them"))
def row_has_lost_its_id(site):
    verify(site, "UPDATE o SET increment_id = NULL WHERE id = 1")


@scenes.add("target_changed", Way("accept", [8], says="cannot be loaded again"))
def row_of_a_cursor_is_missing(site):
    site.script = read_cursor
    verify(site, "DELETE FROM o WHERE id = 7")


@scenes.add(
    "target_changed",
    Way("accept", ALL, says="If that is right"),
    Way("verify", [1, 2, 3], says="delete the rows whose", before=lambda site: site.erase(4)),
)
def retracted_row_is_back(site):
    site.tick()
    sql(site.target, "CREATE TABLE kept AS SELECT * FROM o WHERE id = 4")
    ControlDb().retract("copy", start="2024-01-03", end="2024-01-04")
    verify(site, "INSERT INTO o SELECT * FROM kept")


@scenes.add("target_changed", Way("accept", ALL), Way("reconcile", ALL))
def receipt_is_missing(site):
    first = "SELECT increment_id FROM o WHERE id = 1"
    verify(site, f"DELETE FROM etl_receipt WHERE increment_id = ({first})")


@scenes.add(
    "target_changed",
    Way("accept", [3, 4, 20], 30, says="counts an updated row twice"),
    Way("replay --allow-shrink", [3, 4, 20], 27, says="drop the removed rows"),
    keys=KEYS,
)
def input_of_a_consumer_was_pruned(site):
    site.consumer = {}
    site.tick()
    site.erase(1)
    site.move(2, day=4, v=20)
    site.tick()


@scenes.add(
    "target_changed", Way("accept", [2, 3, 4]), Way("replay", ALL, left=STUCK, says=CANNOT_CLEAR)
)
def row_is_missing_and_a_consumer_cannot_clear(site):
    site.others = [send_mail]
    verify(site, ERASE_ROW_1)


@scenes.add(
    "target_changed",
    Way("accept", ALL, says="To keep the older load"),
    Way("replay --allow-shrink", [2, 3, 4], says="lose its other rows"),
)
def restored_to_before_a_replay(site):
    site.tick()
    restore = site.backups.take(site.target)
    ControlDb().replay("copy", all=True)
    site.tick()
    site.purge(1)
    restore()
    ControlDb().reconcile("copy", site.target)
    site.tick(), site.tick()
