"""`make applications`: mirror the tables that Airflow, procrastinate and pgbench make.

They are installed in an environment of their own, whose `bin` folder is the argument. Each of the
four targets gets all tables, is verified, and follows a change of rows and of a column.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from etlmanage.db import close_all
from tests.airflow.cluster import NO_TELEMETRY
from tests.support import MariaDb, Postgres
from tests.support.mirrors import Pair, run
from tests.support.real_schemas import mirror_and_verify

JOBS = """
    SELECT procrastinate_defer_jobs_v1(array_agg(
        ROW('mail', 'send', i, NULL, NULL, jsonb_build_object('to', i), now())
        ::procrastinate_job_to_defer_v1))
    FROM generate_series(1, 20) i
"""
CHANGES = [
    "SELECT procrastinate_fetch_job_v2(NULL, (SELECT procrastinate_register_worker_v1()))",
    "ALTER TYPE procrastinate_job_status ADD VALUE 'postponed_until_further_notice'",
    "UPDATE procrastinate_jobs SET status = 'postponed_until_further_notice' WHERE id = 2",
    "DELETE FROM procrastinate_jobs WHERE id = 3",
    "ALTER TABLE slot_pool ADD COLUMN owners TEXT[] DEFAULT '{ann,bob}'",
    "ALTER TABLE pgbench_branches ALTER COLUMN bbalance TYPE NUMERIC(20, 2)",
]
CHANGED = {
    *("procrastinate_jobs", "procrastinate_events", "procrastinate_workers", "slot_pool"),
    *("pgbench_accounts", "pgbench_branches", "pgbench_history", "pgbench_tellers"),
}


def call(*command, **env):
    """Run a program without telemetry, and without any settings of a real Airflow."""
    inherited = {name: os.environ[name] for name in os.environ if not name.startswith("AIRFLOW")}
    done = subprocess.run(
        command, env=inherited | NO_TELEMETRY | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def install(programs, postgres, folder):
    """Return the URL of a new database with the three applications' tables."""
    url = postgres.new_database()
    airflow = {
        "AIRFLOW_HOME": folder,
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": url.replace("://", "+psycopg2://"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "True",
    }
    call(programs / "airflow", "db", "migrate", **airflow)
    call(programs / "airflow", "dags", "reserialize", **airflow)
    schema = "from procrastinate.schema import SchemaManager; print(SchemaManager.get_schema())"
    run(url, subprocess.check_output([programs / "python", "-c", schema], text=True), JOBS)
    call(postgres.bin / "pgbench", "--initialize", "--partitions=3", url)
    run(url, "DELETE FROM pgbench_accounts WHERE aid % 10 > 0")
    return url


def main(programs):
    with Postgres() as postgres, MariaDb() as mariadb, TemporaryDirectory() as folder:
        os.environ["ETLMANAGE_URL"] = f"sqlite:///{folder}/control.db"
        source = install(programs, postgres, folder)
        targets = {
            "postgresql": postgres.new_database(),
            "mariadb": mariadb.new_database(),
            "sqlite": f"sqlite:///{folder}/copy.db",
            "duckdb": f"duckdb:///{folder}/copy.duckdb",
        }
        for job, target in targets.items():
            results = mirror_and_verify(Pair(source, target), None, job)
            rows = sum(result.rows for result in results.values())
            print(f"{job}: {len(results)} tables with {rows:,} rows are equal")

        call(postgres.bin / "pgbench", "--transactions=200", "--random-seed=1", source)
        for change in CHANGES:
            run(source, change)
        for job, target in targets.items():
            results = mirror_and_verify(Pair(source, target), None, job)
            changed = {name for name, result in results.items() if result.inserted}
            assert changed == CHANGED, changed ^ CHANGED
            print(f"{job}: {len(changed)} tables have followed")
        close_all()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
