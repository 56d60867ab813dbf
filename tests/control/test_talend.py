"""A Talend history moves over with its ids, and its reports give the same answers."""

import json
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, NotFound, UsageError, job_instance
from etlmanage.dashboard import create_app
from tests.support import cli, engine, sql

BERLIN = "Europe/Berlin"
BIG = 2**53 + 1
TEXT = """process_instance_name job_name job_project job_info job_display_name job_guid job_ext_id
    root_job_guid work_item value_range_start value_range_end job_result return_message host_name
    host_user"""
TIMES = "time_range_start time_range_end job_started_at job_ended_at"
COUNTS = "count_input count_output count_updated count_rejected count_deleted"


def status_table(schema=None, spell=str, without=()):
    kinds = {
        "job_instance_id process_instance_id": sa.BigInteger,
        TEXT: sa.String(255),
        TIMES: sa.DateTime,
        f"{COUNTS} return_code host_pid": sa.Integer,
    }
    columns = [
        sa.Column(spell(name), kind, key=name)
        for names, kind in kinds.items()
        for name in names.split()
        if name not in without
    ]
    return sa.Table(spell("job_instance_status"), sa.MetaData(), *columns, schema=schema)


def run(id, name="load_orders", **values):
    started = values.pop("job_started_at", datetime(2024, 1, 1, 3) + timedelta(days=id % 1000))
    return {
        **dict.fromkeys(status_table().c.keys()),
        **dict.fromkeys(COUNTS.split(), 0),
        "job_instance_id": id,
        "process_instance_id": 0,
        "job_name": name,
        "job_guid": f"guid{id}",
        "job_project": "DWH",
        "job_started_at": started,
        "job_ended_at": started + timedelta(minutes=5),
        "return_code": 0,
        "host_name": "etl-1",
        "host_pid": 4410,
        **values,
    }


UNENDED = {"job_ended_at": None, "return_code": None, **dict.fromkeys(COUNTS.split())}
HISTORY = [
    run(1, time_range_end=datetime(2024, 3, 31, 2, 30), count_output=7, count_deleted=-1),
    run(2, time_range_end=datetime(2024, 7, 1, 12), return_code=4, return_message="Warned"),
    run(3, count_input=0),  # read nothing, so it has no range
    run(4, time_range_end=datetime(2024, 8, 1), return_code=1, return_message="Broke\nbadly"),
    run(5, "Füße ", process_instance_id=4, root_job_guid="guid4", work_item="", return_code=999),
    run(6, "by_id", work_item="de", value_range_start="9", value_range_end="11", job_result="x"),
    run(
        7,
        "by_name",
        value_range_end="Meier",
        job_started_at=datetime(2024, 10, 27, 2, 50),
        job_ended_at=datetime(2024, 10, 27, 2, 10),
    ),
    run(BIG, **UNENDED),
]


@pytest.fixture(params=["postgres", "mariadb"])
def talend(request):
    server = request.getfixturevalue(request.param)
    url = server.new_database()
    yield url
    server.drop_database(url)


def fill(url, rows=HISTORY, table=None):
    table = status_table() if table is None else table
    with engine(url).begin() as connection:
        table.create(connection, checkfirst=True)
        connection.execute(
            table.insert(), [{one.key: row[one.key] for one in table.c} for row in rows]
        )


def report(url):
    table = status_table()
    return sql(url, table.select().order_by(table.c.job_instance_id))


def test_the_view_gives_the_same_answers_as_talends_table(control_url, talend):
    fill(talend)
    sql(
        talend,
        "CREATE TABLE job_instance_counters (job_instance_id BIGINT, counter_name VARCHAR(128), "
        "counter_type VARCHAR(20), counter_value INT)",
    )
    sql(
        talend,
        "INSERT INTO job_instance_counters VALUES (1, 'a', 'input', 2), (1, 'a', 'input', 3), "
        "(1, 'a', 'output', 4), (8, 'orphan', NULL, 1)",
    )
    control = ControlDb()
    done = control.import_talend(talend, timezone=BERLIN, ok_codes=[4])
    assert (done.added, done.updated) == (8, 0)
    assert report(control_url) == report(talend)
    assert len(sql(control_url, "SELECT * FROM job_instance_status")[0]) == 28
    runs = {row["id"]: row for row in control.instances()}
    assert [runs[id]["status"] for id in (1, 2, 4, 5, BIG)] == [
        "succeeded",
        "succeeded",
        "failed",
        "dead",
        "dead",
    ]
    assert (runs[5]["root_id"], runs[5]["parent_id"], runs[4]["root_id"]) == (4, 4, 4)
    assert runs[1]["started_at"] == datetime(2024, 1, 2, 2, tzinfo=timezone.utc)
    assert runs[7]["duration_seconds"] == 20 * 60
    assert sql(control_url, "SELECT instance_id, kind, value FROM etl_counter ORDER BY kind") == [
        (1, "input", 5),
        (1, "output", 4),
    ]
    assert control.check() == []
    assert json.loads(cli("trace", 6, "--format", "json").stdout)[0]["range_end"] == "11"


@pytest.mark.parametrize("inclusive", [False, True])
def test_the_python_job_goes_on_with_no_gap_and_no_overlap(control_url, talend, inclusive):
    fill(talend)
    orders = sa.Table(
        "orders", sa.MetaData(), sa.Column("id", sa.Integer), sa.Column("at", sa.DateTime)
    )
    orders.create(engine(talend))
    noon = datetime(2024, 7, 1, 12)
    sql(talend, orders.insert().values([(11 + n, noon + timedelta(seconds=n)) for n in (-1, 0, 1)]))
    printed = cli("import-talend", talend, "--timezone", BERLIN, "--ok-codes", "3, 4").stdout
    starts = {
        found.job: found.start_if_inclusive if inclusive else found.start_if_exclusive
        for found in ControlDb().talend_handovers(BERLIN)
    }
    assert starts.pop("by_name") is None
    assert all(f"start={start!r}" in printed for start in starts.values())
    with job_instance("load_orders") as job:
        assert job.id > BIG and job.previous().id == 3
        by_time = job.time_windows(
            "at",
            db=talend,
            column=orders.c.at,
            timezone=BERLIN,
            start=starts["load_orders"],
            end="2024-07-02",
        )
        by_id = job.offset_windows("id", db=talend, column=orders.c.id, start=starts["by_id"])
        for window in (window for plan in (by_time, by_id) for window in plan):
            with window:
                found = window.source.scalars(sa.select(orders.c.id).where(window.where())).all()
                assert found == ([12] if inclusive else [11, 12])
                window.count(output=len(found))
    new = report(control_url)[-1]
    assert (new.job_instance_id, new.process_instance_id, new.return_code) == (job.id, 0, 0)
    assert (new.time_range_end, new.value_range_end) == (datetime(2024, 7, 2), "13")
    assert new.count_output == (2 if inclusive else 4)


def test_a_second_import_picks_up_what_talend_did_beside_python_jobs(control_url, talend):
    fill(talend, [run(1), run(2, **UNENDED)])
    control = ControlDb()
    control.import_talend(talend, timezone="UTC")
    with job_instance("python_job"):
        pass
    sql(talend, "DELETE FROM job_instance_status WHERE job_instance_id = 2")
    fill(talend, [run(2, count_output=5), *map(run, range(3, 1200))])
    done = control.import_talend(talend, timezone="UTC")
    assert (done.added, done.updated) == (1197, 1)
    assert report(control_url)[:-1] == report(talend)
    again = control.import_talend(talend, timezone="UTC")
    assert (again.added, again.updated, again.next_id) == (0, 0, done.next_id)


def test_a_taken_id_stops_the_import_before_anything_is_written(control_url, talend):
    with job_instance("python_job") as job:
        pass
    fill(talend, [*map(run, range(-600, 0)), run(job.id)])
    with pytest.raises(UsageError, match=f"instance {job.id} .* a run of python_job"):
        ControlDb().import_talend(talend, timezone="UTC")
    assert sql(control_url, "SELECT count(*) FROM etl_instance") == [(1,)]
    with job_instance("python_job") as later:
        assert later.id == job.id + 1


@pytest.mark.servers("sqlite")
def test_older_tables_with_upper_case_names_and_fewer_columns(control_url, talend):
    fill(talend, table=status_table(spell=str.upper, without=["job_project", "job_result"]))
    sql(
        talend,
        "CREATE TABLE job_instance_counters (job_instance_id INT, counter_name VARCHAR(128), "
        "counter_value INT)",
    )
    sql(talend, "INSERT INTO job_instance_counters VALUES (1, 'a', 2)")
    assert ControlDb().import_talend(talend, timezone=BERLIN).added == len(HISTORY)
    assert ControlDb().show(1).counters == {"a": 2}


@pytest.mark.servers("postgresql")
def test_talends_own_schema_is_found_and_a_wrong_one_is_named(control_url):
    sql(control_url, "CREATE SCHEMA dwh_manage")
    fill(control_url, table=status_table("dwh_manage"))
    for _ in range(2):  # the second time etlmanage's view has the name too
        ControlDb().import_talend(control_url, timezone=BERLIN)
    assert len(report(control_url)) == len(HISTORY)
    with pytest.raises(NotFound, match="--schema"):
        ControlDb().import_talend(control_url, timezone=BERLIN, schema="other")


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
@pytest.mark.empty_control
def test_talends_table_in_the_same_schema_is_left_alone(control_url):
    fill(control_url)
    before = report(control_url)
    assert "db sql --talend" in cli("import-talend", control_url, "--timezone", BERLIN).stdout
    with job_instance("python_job"):
        pass
    assert report(control_url) == before
    definition = cli("db", "sql", "--talend").stdout
    with engine(control_url).begin() as connection:
        connection.exec_driver_sql(definition.replace("VIEW job_instance_status", "VIEW all_runs"))
    assert sql(control_url, "SELECT count(*) FROM all_runs") == [(len(HISTORY) + 1,)]


@pytest.mark.parametrize("talend", ["postgres"], indirect=True)
def test_runs_that_are_each_others_parent_can_be_shown(control_url, talend):
    parents = {5: 6, 6: 5, 7: 6}
    fill(talend, [run(id, process_instance_id=parent) for id, parent in parents.items()])
    ControlDb().import_talend(talend, timezone=BERLIN)
    shown = ControlDb().show(5)
    assert [row["id"] for row in shown.ancestors] == [6]
    assert [row["id"] for row in shown.descendants] == [6, 7]
    pages = create_app(control_url).test_client()
    for id in parents:
        assert cli("show", id).exit_code == 0
        assert pages.get(f"/instances/{id}").status_code == 200
