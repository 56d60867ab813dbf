"""A script's own insert into a table of `keys=` is refused, however it spells the table."""

import pytest
import sqlalchemy as sa

from etlmanage import UsageError, job_instance
from tests.support import sql

pytestmark = pytest.mark.each_server

COLUMNS = "(id INT NOT NULL PRIMARY KEY, note VARCHAR(80), increment_id BIGINT)"
ROW = "(id) VALUES (1)"

REFUSED = {
    "everywhere": [
        f"INSERT INTO o {ROW}",
        f"insert/* it's */into\n-- o's\no{ROW}",
        "MERGE INTO o USING other ON 1 = 0 WHEN NOT MATCHED THEN INSERT (id) VALUES (1)",
    ],
    "sqlite": [
        *(f"INSERT INTO {name} {ROW}" for name in ("main.o", "MAIN . [O]", "`o`", "'o'")),
        f'INSERT OR REPLACE INTO"main"."o"{ROW}',
        f"WITH a AS (SELECT '\\') REPLACE INTO o {ROW}",
    ],
    "postgresql": [
        *(f"INSERT INTO {name} {ROW}" for name in ("public.O", '"public"/**/."o"', "DB.public.o")),
        f"SELECT E'\\'', $a$'$a$; INSERT /* a /* b */ ' */ INTO o {ROW}",
        f"WITH a AS (INSERT INTO o {ROW} RETURNING id) SELECT * FROM a",
        f"DO $$ BEGIN INSERT INTO o {ROW}; END $$",
        "COPY o (id) FROM STDIN",
    ],
    "mariadb": [
        *(f"INSERT INTO {name} {ROW}" for name in ("DB.o", "`DB` . `o`", "/*!50000 o */")),
        "INSERT LOW_PRIORITY IGNORE o SET id = 1",
        f"REPLACE # it's\n o {ROW}",
        f"EXECUTE IMMEDIATE 'INSERT INTO o {ROW}'",
        "LOAD DATA LOCAL INFILE 'rows.csv' INTO TABLE o",
    ],
    "duckdb": [f"INSERT INTO {name} {ROW}" for name in ("main.o", '"O"', '"DB".o', '"DB".main.o')],
    "firebird": [f'INSERT INTO "O" {ROW}', f"UPDATE OR INSERT INTO O {ROW}"],
}
DATABASE = {
    "postgresql": "current_database()",
    "duckdb": "current_database()",
    "mariadb": "schema()",
}
on_each = pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb", "firebird")


@pytest.fixture
def dwh(target):
    for name in ("o", "other"):
        sql(target, f"CREATE TABLE {name} {COLUMNS}")
    return target


@on_each
def test_each_spelling_is_refused(_run, dwh):
    database = sql(dwh, f"SELECT {DATABASE[_run]}")[0][0] if _run in DATABASE else ""
    schema = {"postgresql": "public", "mariadb": database, "firebird": None}.get(_run, "main")
    for declared in ("o", f"{schema}.o") if schema else ("o",):
        with job_instance(declared, target=dwh, keys={declared: "id"}) as job:
            for statement in (*REFUSED["everywhere"], *REFUSED[_run]):
                with pytest.raises(UsageError, match="only write"):
                    job.connection.exec_driver_sql(statement.replace("DB", database))
            for given in (schema, "translated"):
                table = sa.Table("o", sa.MetaData(), sa.Column("id", sa.Integer), schema=given)
                options = {"schema_translate_map": {"translated": schema}}
                with pytest.raises(UsageError, match="only write"):
                    job.connection.execute(table.insert(), {"id": 1}, execution_options=options)
    assert sql(dwh, "SELECT id FROM o") == []


@on_each
def test_literals_and_comments_are_not_refused(dwh):
    with job_instance("load", target=dwh, keys={"o": "id"}) as job:
        job.connection.exec_driver_sql(
            "INSERT INTO other (id, note) /* INSERT INTO o (id) */ "
            "VALUES (1, 'it''s: INSERT INTO o (id)') -- INSERT INTO o (id)"
        )
    assert sql(dwh, "SELECT note FROM other") == [("it's: INSERT INTO o (id)",)]


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_another_table_of_that_name_is_not_refused(_run, dwh):
    if _run == "mariadb":  # whose names of tables differ by case
        names, statements = ["O"], [f"CREATE TABLE O {COLUMNS}"]
    elif _run == "sqlite":
        names, statements = ["stage.o"], []
    else:
        names, statements = ["stage.o"], ["CREATE SCHEMA stage", f"CREATE TABLE stage.o {COLUMNS}"]
    if _run == "postgresql":
        names.append('"O"')
        statements.append(f'CREATE TABLE "O" {COLUMNS}')
    for statement in statements:
        sql(dwh, statement)
    with job_instance("load", target=dwh, keys={"o": "id"}) as job:
        run = job.connection.exec_driver_sql
        if _run == "sqlite":
            run("ATTACH ':memory:' AS stage")
            run(f"CREATE TABLE stage.o {COLUMNS}")
        for name in names:
            run(f"INSERT INTO {name} {ROW}")
            assert run(f"SELECT id FROM {name}").all() == [(1,)]
    assert sql(dwh, "SELECT id FROM o") == []


@pytest.mark.servers("postgresql", "duckdb")
def test_a_bare_name_means_what_the_search_path_says(_run, dwh):
    sql(dwh, "CREATE SCHEMA stage")
    sql(dwh, f"CREATE TABLE stage.o {COLUMNS}")
    default = "public" if _run == "postgresql" else "main"
    with job_instance("load", target=dwh, keys={"stage.o": "id"}) as job:
        run = job.connection.exec_driver_sql
        run(f"INSERT INTO o {ROW}")
        run("SET search_path = 'stage'")
        with pytest.raises(UsageError, match="only write"):
            run(f"INSERT INTO o {ROW}")
        run(f"SET search_path = '{default}'")
    assert sql(dwh, "SELECT id FROM stage.o") == []
