"""Migrations, table definitions and schema/ say the same, and a migration can be interrupted."""

import re
import signal

import pytest
import sqlalchemy as sa

from etlmanage import job_instance
from etlmanage.db.types import for_ddl
from etlmanage.ledger.schema import migrate, tables, views
from etlmanage.model.records import SourceKind
from tests.support import ROOT, engine, generate, sql
from tests.support.history import ok, refused, succeed

pytestmark = pytest.mark.each_server

VIEWS = {view.name for view in views.ALL}


def described(url):
    def without_order(parts):
        return sorted(sorted((k, _text(v)) for k, v in part.items()) for part in parts)

    with engine(url).connect() as connection:
        found = sa.inspect(connection)
        options = found.get_table_options if url.startswith("mysql") else lambda _: {}
        return {
            name: [
                without_order(found.get_columns(name)),
                without_order([found.get_pk_constraint(name), options(name)]),
                without_order(found.get_foreign_keys(name)),
                without_order(found.get_indexes(name)),
                without_order(found.get_unique_constraints(name)),
                without_order(found.get_check_constraints(name)),
            ]
            for name in found.get_table_names()
            if name != "etl_version"
        }


def _text(value):
    if isinstance(value, dict):
        return str({name: str(part) for name, part in value.items()})
    return repr(value)


def view_names(url):
    return set(sa.inspect(engine(url)).get_view_names())


def apply(url, script):
    with engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
        for statement in re.split(r"(?m);$", script)[:-1]:
            connection.exec_driver_sql(statement, execution_options={"no_parameters": True})


def test_generated_files_are_current():
    stale = [
        str(path.relative_to(ROOT))
        for path, text in generate.files().items()
        if not path.exists() or path.read_text(encoding="utf-8") != text
    ]
    assert not stale, "run: make schema"


def test_migrations_definitions_and_the_shipped_sql_agree(new_database):
    migrated, defined, scripted = new_database(), new_database(), new_database()
    ok("db", "upgrade", "--url", migrated)
    for_ddl(tables.metadata).create_all(engine(defined))
    apply(scripted, ok("db", "sql", "--url", scripted))

    assert set(described(migrated)) == set(tables.metadata.tables)
    assert described(migrated) == described(defined) == described(scripted)
    assert view_names(migrated) == view_names(scripted) == {*VIEWS, migrate.TALEND_VIEW}
    assert "up to date" in ok("db", "upgrade", "--url", scripted)
    assert succeed("first", url=scripted) == 1


def test_every_kind_of_source_fits_its_column():
    assert max(map(len, SourceKind)) <= tables.source.c.kind.type.length


def test_the_typed_views_have_the_columns_of_the_sql(control_url):
    ok("db", "upgrade")
    with engine(control_url).connect() as connection:
        for view in views.ALL:
            found = connection.execute(sa.text(f"SELECT * FROM {view.name}"))
            assert list(found.keys()) == views.names(view)


def test_the_manual_names_every_table_and_view_and_only_real_columns():
    page = (ROOT / "docs" / "reference" / "schema.md").read_text()
    assert not [name for name in (*VIEWS, *tables.metadata.tables) if f"`{name}`" not in page]
    statuses = {"failed", "queued", "skipped", "missing"}
    for view in views.ALL:
        [line] = re.findall(rf"(?m)^\| `{view.name}` .*", page)
        assert set(re.findall(r"`(\w+)`", line)) <= {view.name, *views.names(view), *statuses}


@pytest.mark.parametrize("at", ["CREATE TABLE etl_source", "CREATE VIEW etl_lineage"])
@pytest.mark.empty_control
def test_the_next_start_finishes_a_killed_migration(control_url, script, at):
    killed = script.run(
        """
        import os, signal, sys
        from sqlalchemy import Engine, event
        from etlmanage import ControlDb

        @event.listens_for(Engine, "after_cursor_execute")
        def die(connection, cursor, statement, *_):
            if sys.argv[1] in statement:
                os.kill(os.getpid(), signal.SIGKILL)

        ControlDb().upgrade()
        """,
        at,
        check=False,
    )
    assert killed.returncode == -signal.SIGKILL

    with job_instance("first"):
        assert sql(control_url, "SELECT job, status FROM etl_job_status") == [("first", "running")]
    assert view_names(control_url) >= VIEWS


def test_upgrade_restores_a_dropped_view_and_keeps_the_records(control_url):
    succeed("a")
    sql(control_url, "DROP VIEW etl_failures")
    assert "up to date" in ok("db", "upgrade")
    assert view_names(control_url) >= VIEWS
    assert sql(control_url, "SELECT job FROM etl_instances") == [("a",)]


@pytest.mark.parametrize("kind", ["TABLE", "VIEW"])
@pytest.mark.empty_control
def test_someone_elses_job_instance_status_is_left_alone(control_url, kind):
    sql(control_url, f"CREATE {kind} job_instance_status AS SELECT 7 AS theirs")
    assert "db sql --talend" in ok("db", "upgrade")
    assert sql(control_url, "SELECT theirs FROM job_instance_status") == [(7,)]


def test_a_newer_schema_is_refused(control_url):
    ok("db", "upgrade")
    sql(control_url, "UPDATE etl_version SET version_num = '9999'")
    assert "Upgrade etlmanage" in refused("db", "upgrade")


def test_db_sql_needs_no_database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ok("db", "sql", "--dialect", "MySQL") == ok("db", "sql", "--url", "mariadb://nowhere/x")
    assert ok("db", "sql", "--dialect", "postgres", "--talend").count("CREATE ") == 1
    assert "sqlite, postgresql, mariadb" in refused("db", "sql", "--dialect", "oracle")
    assert not list(tmp_path.iterdir())
