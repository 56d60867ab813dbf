"""Bad input gets one clear error before the block runs; any error of the block can be recorded."""

import sys
import traceback

import pytest
import sqlalchemy as sa

from etlmanage import DatabaseError, EtlManageError, UsageError, job_instance
from etlmanage.db import Role, open_database
from tests.support import engine
from tests.support.runs import endings, runs


def refusal(name="load", **options):
    """The message of the error, which has no password in all that Python would print of it."""
    with pytest.raises(EtlManageError) as raised, job_instance(name, **options):
        pytest.fail("the block ran")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
    return str(raised.value)


# URLs.


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("", "cannot be read"),
        ("control.db", "sqlite:///path/to/file.db"),
        ("host=db.test password=hunter2", "cannot be read"),
        ('"postgresql://etl:hunter2@db.test/dwh"', "cannot be read"),
        ("jdbc:postgresql://db.test/dwh?password=hunter2", "cannot be read"),
        ("postgresql://etl:hunter2/dwh", "cannot be read"),
        ("postgresql://etl:a@hunter2@db.test/dwh", "%40"),
        ("postgresql://etl:a@hunter2/b@db.test/dwh", "%40"),
        ("postgresql://etl:a@hunter2?b@db.test/dwh", "%40"),
        ("mysql://etl:hunter2@db.test:99999/dwh", "port"),
        ("postgresql+pg8000://etl:hunter2@db.test/dwh", "not work through the driver"),
        ("postgresql+nosuch://etl:hunter2@db.test/dwh", "no driver"),
        ("oracle://etl:hunter2@db.test/dwh", "Use SQLite, PostgreSQL or MariaDB"),
        ("duckdb:///control.duckdb", "cannot be the control database"),
        ("sqlite://", "in memory"),
        ("sqlite:///:memory:", "in memory"),
        ("sqlite://control.db", "sqlite:///path/to/file.db"),
        (5432, "URL or a SQLAlchemy Engine"),
    ],
)
def test_a_wrong_url_is_refused_without_connecting(url, says):
    with pytest.raises(EtlManageError, match=says) as raised:
        open_database(url, Role.CONTROL)
    assert "hunter2" not in str(raised.value)


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    with pytest.raises(DatabaseError, match=r"no driver.*\[mysql\]"):
        open_database("mysql://etl@db.test/dwh", Role.CONTROL)


def test_a_file_that_cannot_be_the_control_database_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, " * 100)
    for name in ("notes.txt", "missing/control.db", ""):
        assert f"{tmp_path / name}: " in refusal(url=f"sqlite:///{tmp_path / name}")
    assert (tmp_path / "notes.txt").read_text() == "not a database, " * 100
    same = f"sqlite:///{tmp_path}/one.db"
    assert "a file of its own" in refusal(url=same, target=same)


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
def test_a_server_that_refuses_is_quoted(control_url):
    url = sa.make_url(control_url)
    assert "etl" in refusal(url=url.set(password="hunter2"))
    assert "nowhere" in refusal(url=url.set(database="nowhere"))
    assert "no_such_option" in refusal(url=url.update_query_dict({"no_such_option": "1"}))
    assert "the target" in refusal(target=url.set(password="hunter2"))
    assert endings(control_url) == [("failed", 1)]


@pytest.mark.servers("postgresql")
def test_urls_work_as_people_write_them(control_url):
    rest = control_url.removeprefix("postgresql")
    for url in (f"postgres{rest}", f"PostgreSQL{rest}", f" postgres+psycopg{rest}\r\n"):
        with job_instance("load", url=url):
            pass
    assert len(runs(control_url)) == 3


# Arguments.

CIRCLE = {}
CIRCLE["self"] = CIRCLE


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"name": ""}, "not empty"),
        ({"name": "  "}, "not empty"),
        ({"name": None}, "not empty"),
        ({"name": "load\n"}, "control characters"),
        ({"name": "a\ud800"}, "control characters"),
        ({"name": "x" * 501}, "Shorten it to 500"),
        ({"name": print}, "needs the name"),
        ({"work_item": ""}, "identifies nothing"),
        ({"work_item": "x" * 1025}, "1,024"),
        ({"work_item": object()}, "Use text"),
        ({"params": ["day"]}, "takes a dict"),
        ({"params": {"a": object()}}, "holds a object"),
        ({"params": CIRCLE}, "reference to itself"),
        ({"params": {"a": "x" * 65_536}}, "limit is 65,536"),
        ({"version": "x" * 256}, "limit is 255"),
        ({"external_id": "x" * 1025}, "limit is 1,024"),
        ({"wait": "soon"}, "wait"),
        ({"wait": -1}, "wait"),
        ({"expect_every": "often"}, "expect_every"),
        ({"tables": ["events"]}, "Pass target="),
        ({"cleanup": "events"}, "must be a function"),
        ({"atomic": True}, "Pass target="),
        ({"resume": "false"}, "True or False"),
        ({"concurrent": "no"}, "True or False"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_bad_argument_is_refused_before_anything_is_recorded(options, says, tmp_path):
    assert says in refusal(url=f"sqlite:///{tmp_path}/control.db", **options)
    assert list(tmp_path.iterdir()) == []


def test_a_bad_setting_is_named(tmp_path, monkeypatch):
    bad = [("LEASE", "soon"), ("LEASE", "0"), ("LEASE", "nan"), ("ATOMIC", "maybe")]
    for name, value in bad:
        with monkeypatch.context() as patch:
            patch.setenv(f"ETLMANAGE_{name}", value)
            assert f"ETLMANAGE_{name} is {value!r}" in refusal(url=f"sqlite:///{tmp_path}/c.db")


def test_what_is_at_a_limit_is_stored_whole_and_what_is_past_it_refused(control_url):
    wide = "\N{ELEPHANT}"  # four bytes
    given = {"work_item": wide * 1024, "version": wide * 255, "external_id": wide * 1024}
    with job_instance(wide * 500, params={"a": wide * 65_000}, **given) as job:
        with pytest.raises(UsageError, match="limit is 4,096"):
            len(job.items("long", ["x" * 4097]))
        for item in job.items("keys", [wide * 4096]):
            with item:
                item.checkpoint("x" * 1_048_000)
                with pytest.raises(UsageError, match="limit is 1,048,576"):
                    item.checkpoint("x" * 1_048_576)
        job.count(input=2**63 - 1)
        for bad in ({"input": 1}, {"output": 1.5}, {"output": "3"}, {"x" * 129: 1}):
            with pytest.raises(UsageError):
                job.count(**bad)
    [run] = runs(control_url)
    assert {name: getattr(run, name) for name in given} == given
    assert (run.job, run.count_input, run.status) == (wide * 500, 2**63 - 1, "succeeded")


# Errors that are hard to put into words.


class NoText(Exception):
    def __str__(self):
        raise RuntimeError


class NoAttributes(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class NoRepr:
    def __repr__(self):
        raise RuntimeError


def long_chain():
    error = ValueError("first")
    for n in range(2000):
        cause, error = error, ValueError(n)
        error.__cause__ = cause
    return error


def test_anything_that_python_can_raise_is_recorded(control_url):
    cases = [
        (ValueError("a\0b"), "ValueError: a\\x00b"),
        (OSError("caf\udce9 \N{ELEPHANT}"), "OSError: caf\\udce9 \N{ELEPHANT}"),
        (ValueError("%s %(x)s :name \\ ' \""), "ValueError: %s %(x)s :name \\ ' \""),
        (ValueError("start" + "\N{ELEPHANT}" * 3_000_000 + "end"), "end"),
        (NoText(), "NoText: (its text cannot be shown)"),
        (NoAttributes("odd"), "NoAttributes: odd"),
        (SyntaxError("odd", (None, "line", "column", 5)), "SyntaxError: odd"),
        (SystemExit(NoRepr()), "SystemExit: (its text cannot be shown)"),
        (SystemExit(10**30), f"Exited with {10**30}."),
        (long_chain(), "ValueError: 1999"),
    ]
    if sys.version_info >= (3, 11):
        group = ExceptionGroup("tasks", [KeyError("id"), NoText()])  # noqa: F821
        cases.append((group, "the first being KeyError: 'id'"))
    for error, says in cases:
        caught = None
        try:
            with job_instance("load", params={"text": "a\0\ud800"}) as job:
                for item in job.items("keys", ["key"]):
                    with item:
                        raise error
        except BaseException as raised:
            caught = raised
        run = runs(control_url)[-1]
        assert (caught is error, run.status, run.return_code) == (True, "failed", 1), says
        assert run.message.endswith(says)
        assert len(run.message) <= 2000
        assert 0 < len(run.traceback) <= 60_000


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_a_postgresql_database_in_another_encoding_records_any_error(postgres, encoding):
    name = f"in_{encoding.lower()}"
    with engine(postgres.admin_url(), isolation_level="AUTOCOMMIT").connect() as connection:
        create = f"CREATE DATABASE {name} OWNER etl TEMPLATE template0 ENCODING '{encoding}'"
        connection.exec_driver_sql(create)
    with pytest.raises(KeyError), job_instance("load", url=postgres.url(name)):
        raise KeyError("\N{ELEPHANT}")
    assert endings(f"{postgres.url(name)}?client_encoding=utf8") == [("failed", 1)]


@pytest.mark.parametrize("kind", ["base", "none", "removed"])
def test_a_module_that_is_no_kind_of_target_is_no_url(kind, tmp_path):
    with pytest.raises(DatabaseError, match="no driver for the target"):
        with job_instance("a", url=f"sqlite:///{tmp_path}/control.db", target=f"{kind}+x://y"):
            pass
