"""Whether `job.chunked` and the Talend import stream."""

from benchmarks.harness import finished, new_database, ratio, table
from tests.support import sql

GOALS = {
    "Peak memory over ten million chunked items, against 100,000": "flat",
    "Peak memory importing a million Talend runs, against 10,000": "bounded",
}
TALEND = """
    CREATE TABLE job_instance_status AS
    SELECT n AS job_instance_id, 'job_' || n % 50 AS job_name, md5(n::text) AS job_guid,
        timestamp '2020-01-01' + n * interval '1 minute' AS job_started_at,
        timestamp '2020-01-02' + n * interval '1 minute' AS job_ended_at, 0 AS return_code
    FROM generate_series(1, {runs}) n
"""


def run(bench):
    table(GOALS, [measure(bench, server) for server in bench.servers])


def measure(bench, server):
    def peak(program, *args):
        control = new_database(server)
        finished(bench.command("etlmanage", "db", "upgrade", "--url", control))  # not in the peak
        return int(finished(bench.program(program, control, *args, "once")).lines[-1])

    def chunked(items):
        return peak("chunked.py", new_database(server), items)

    def imported(runs):
        talend = bench.postgres.new_database()
        sql(talend, TALEND.format(runs=runs))
        sql(talend, "ALTER TABLE job_instance_status ADD PRIMARY KEY (job_instance_id)")
        return peak("talend.py", talend, runs)

    return [
        ratio(chunked(10_000_000), chunked(100_000)),
        ratio(imported(1_000_000), imported(10_000)),
    ]
