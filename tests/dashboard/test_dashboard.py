"""The dashboard: its access to the database, its guards, and its command."""

import os
import signal
import socket
import threading
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from etlmanage import EtlManageError
from etlmanage.dashboard import create_app, deadline, reader
from etlmanage.db import close_all
from etlmanage.ledger.schema import tables
from tests.dashboard.visits import get, job_path, load, only_sqlite, times
from tests.support import cli, engine, sql, wait_until
from tests.support.runs import wait_until_frozen


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
def test_a_role_that_may_only_select_is_enough(server, control_url):
    run = load("a", times("2024-01-01", "2024-01-03"))
    client = create_app(server.new_role(control_url, "SELECT")).test_client()
    for path in (
        "/",
        "/graph",
        job_path(control_url, "a"),
        f"/instances/{run}",
        f"/increments/{run + 1}",
    ):
        get(path, client=client)


@pytest.mark.servers("postgresql")
def test_a_role_that_may_read_only_the_views_is_told_what_it_needs(server, control_url):
    load("a", lambda job: [])
    url = server.new_role(control_url, "SELECT")
    client = create_app(url).test_client()
    names = ", ".join([*tables.metadata.tables, tables.VERSION_TABLE])
    sql(control_url, f"REVOKE SELECT ON {names} FROM {sa.make_url(url).username}")
    on_a_page = get("/", 503, client)
    close_all()
    with pytest.raises(EtlManageError) as at_the_start:
        create_app(url)
    for text in (on_a_page, str(at_the_start.value)):
        assert "permission denied for table" in text and "Grant its role SELECT" in text
        assert "written to" not in text


@pytest.mark.each_server
@pytest.mark.empty_control
def test_database_is_neither_created_nor_migrated(control_url):
    with pytest.raises(EtlManageError, match="holds no control database"):
        create_app()
    if control_url.startswith("sqlite"):
        assert not os.path.exists(sa.make_url(control_url).database)
    sql(control_url, "CREATE TABLE etl_version (version_num VARCHAR(32))")
    sql(control_url, "INSERT INTO etl_version VALUES ('0000')")
    with pytest.raises(EtlManageError, match="etlmanage db upgrade"):
        create_app()
    assert sql(control_url, "SELECT * FROM etl_version") == [("0000",)]


@pytest.mark.servers("postgresql")
def test_outage_is_a_clear_page_without_the_password(server, control_url):
    load("a", lambda job: [])
    password = sa.make_url(control_url).password or "hunter22"
    client = create_app(sa.make_url(control_url).set(password=password)).test_client()
    server.stop()
    page = get("/", 503, client)
    assert "Check that the server is up" in page and password not in page
    server.start()
    assert "No job has a problem" in get("/", client=client)


@contextmanager
def locked(url):
    """Nobody can read the instances."""
    statements = {
        "sqlite": ["PRAGMA locking_mode = EXCLUSIVE", "BEGIN EXCLUSIVE"],
        "postgresql": ["LOCK TABLE etl_instance"],
        "mysql": ["LOCK TABLES etl_instance WRITE"],
    }
    close_all()  # SQLite gives this lock only to the one connection that is open
    with engine(url).connect() as connection:
        for statement in statements[connection.dialect.name]:
            connection.exec_driver_sql(statement)
        yield


@contextmanager
def frozen(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        wait_until_frozen(server.process)
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def expect_no_answer_during(trouble, monkeypatch):
    run = load("a", lambda job: [])
    client, threads = create_app().test_client(), threading.active_count()
    with trouble, monkeypatch.context() as patch:
        patch.setattr(reader, "TRANSACTION_SECONDS", 0.05)
        for path in ["/", "/jobs/1", f"/instances/{run}", f"/increments/{run}"] * 3:
            assert "There is no answer from the control database" in get(path, 503, client)
        assert threading.active_count() <= threads + deadline.MOST_OVERDUE
        assert client.head("/static/layout.css").status_code == 200
    wait_until(lambda: client.get("/").status_code == 200)


def test_a_locked_table_is_a_clear_page(control_url, monkeypatch):
    expect_no_answer_during(locked(control_url), monkeypatch)


@pytest.mark.servers("mariadb")  # it is one process
def test_a_frozen_server_is_a_clear_page(server, control_url, monkeypatch):
    expect_no_answer_during(frozen(server), monkeypatch)


def test_bad_addresses_get_clear_pages(control_url):
    load("a", times("2024-01-01", "2024-01-02", timezone="Pacific/Auckland"))
    client, job, huge = create_app().test_client(), job_path(control_url, "a"), 2**63 - 1
    for path, status, text in [
        (f"/jobs/{huge}", 404, "There is no job"),
        (f"/instances/{huge}", 404, "There is no instance"),
        (f"/increments/{huge}", 404, "No increment or instance"),
        (f"/increments/{huge + 1}", 404, "There is no page"),
        ("/?health=sick", 400, "must be one of"),
        (f"/?q={huge + 1}", 200, "No job, step, increment or instance matches"),
        ("/?q=%00", 200, "No job, step, increment or instance matches"),
        (f"{job}?runs_before=soon", 400, "must be a whole number"),
        (f"{job}?source=1&before={huge}", 200, "No increments on this page"),
        (f"{job}?source=1&before=-{huge}", 200, "No increments on this page"),
    ]:
        assert text in get(path, status, client)
    assert "only reads" in client.post("/").text


@only_sqlite
def test_only_its_own_names_are_answered(control_url):
    load("secret_job", lambda job: [])
    client = create_app(allow_hosts=["ETL.example:8443"]).test_client()
    for host in ("localhost:1", "LOCALHOST.", "127.0.0.1:8765", "[::1]:8765", "etl.example"):
        assert "secret_job" in client.get("/", headers={"Host": host}).text
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example:80", ""):
        response = client.get("/", headers={"Host": host})
        assert response.status_code == 400 and "secret_job" not in response.text
        assert "--allow-host" in response.text
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]


@only_sqlite
@pytest.mark.empty_control
def test_command_names_what_keeps_it_from_starting(control_url, script):
    assert "holds no control database" in cli("dashboard", "--port", 0).stderr
    load("a", lambda job: [])
    assert "--host is empty" in cli("dashboard", "--host", "", "--port", 0).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("dashboard", "--port", taken.getsockname()[1])
    assert result.exit_code == 1 and "Choose another with --port" in result.stderr
    without = """
        import sys
        sys.modules["waitress"] = None
        from etlmanage.cli import main
        main(["dashboard", "--port", "0"])
    """
    assert "pip install '.[dashboard]'" in script.run(without, check=False).stderr
