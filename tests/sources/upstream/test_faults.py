"""Consumers that would miss their input in silence, or pass it round for ever."""

import pytest

from etlmanage import ControlDb, SourceError, job_instance
from tests.support import engine
from tests.support.loads import consume, load_windows, read
from tests.support.rows import create_table, numbers, put


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
@pytest.mark.parametrize("isolation", ["REPEATABLE READ", "READ COMMITTED"])
def test_an_atomic_consumer_is_offered_only_what_its_snapshot_shows(target, isolation, script):
    create_table(target, "core")
    load_windows(target, 10)
    producer = "import sys, tests.support.loads as l; l.load_windows(sys.argv[1], 20)"
    dwh = engine(target, isolation_level=isolation)
    with job_instance("core", target=dwh, tables=["core"], atomic=True) as job:
        job.connection.exec_driver_sql("SELECT count(*) FROM loaded").all()
        script.run(producer, target, env={"ETLMANAGE_PARENT": None})
        for taken in job.upstream("load"):
            with taken:
                put(taken, read(taken, "loaded"), "core")
    assert numbers(target, "core") == list(range(10 if isolation == "REPEATABLE READ" else 20))
    consume(dwh, "core", atomic=True)
    assert numbers(target, "core") == list(range(20))


def run(name, *upstreams, **narrowed):
    taken = 0
    with job_instance(name) as job:
        for upstream in upstreams:
            for one in job.upstream(upstream, **narrowed):
                with one:
                    taken += 1
    return taken


def test_jobs_that_consume_each_other_stop_until_that_is_mended(control_url):
    run("seed")
    assert [run("a", "seed", "c"), run("b", "a"), run("c", "b"), run("a", "seed", "c")] == [1] * 4
    with pytest.raises(SourceError, match="consume each other") as raised:
        run("b", "a")
    ControlDb().retract("a", increment=int(str(raised.value).split()[-1]), keep_rows=True)
    assert [run("a", "c"), run("b", "a"), run("c", "b")] == [0, 0, 0]


def test_work_that_comes_back_to_another_source_of_its_job_is_no_cycle(control_url):
    run("seed")
    for expected in (1, 0):
        run("a", "seed")
        assert run("b", "a", source="seed") == expected
        assert run("a", "b") == expected


def problems():
    return [(one.job, one.kind, one.text) for one in ControlDb().check()]


def test_check_reports_an_upstream_job_that_is_misspelt_until_the_script_is_mended(control_url):
    run("stage_orders")
    run("core", "stage_ordres")
    [(job, kind, text)] = problems()
    assert (job, kind) == ("core", "no_input")
    assert "Did you mean 'stage_orders'?" in text
    run("core", "stage_orders")
    assert problems() == []


def test_check_reports_an_upstream_job_that_is_retired(control_url):
    run("stage_v1")
    run("core", "stage_v1")
    run("stage_v2")
    ControlDb().retire("stage_v1")
    [(_, _, text)] = problems()
    assert "retired. Did you mean 'stage_v2'?" in text


def test_check_reports_a_misspelt_source_or_work_item(control_url):
    with job_instance("stage", work_item="north") as job:
        job.items("orders", [])
    run("by source", "stage", source="order")
    run("by item", "stage", work_item="nort")
    run("right", "stage", source="orders", work_item="north")
    hints = [text.rpartition(" ")[2] for _, _, text in problems()]
    assert hints == ["'north'?", "'orders'?"]


def test_check_reports_a_folder_that_is_not_there_until_it_is_or_is_no_longer_read(
    control_url, tmp_path
):
    def load(folder, source="files"):
        with job_instance("load") as job:
            job.step("inbox", lambda step: len(step.files(source, tmp_path / folder / "*.csv")))

    (tmp_path / "incoming").mkdir()
    for mended in (lambda: load("incoming"), lambda: load("incoming", "other")):
        for _ in range(2):
            load("incomming")
            [(_, kind, text)] = problems()
            assert kind == "no_input"
            assert f"Did you mean '{tmp_path}/incoming'?" in text
        mended()
        assert problems() == []
