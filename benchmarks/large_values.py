"""Whether the memory of a copy is bounded in bytes. The source is PostgreSQL."""

from benchmarks.harness import finished, new_database, ratio, table
from tests.support import sql

MB = 10**6
GOALS = {
    "Peak memory copying 400 values of 5 MB, against 40": "flat",
    "The same, with a dict of each row in between": "flat",
    "What 400 such values add to the peak of a copy of tiny ones, in MB": "128",
    "The same, with a dict of each row in between, in MB": "128",
    "What 200 values of 1 MB add, after 40 tiny ones, in MB": "128",
}


def run(bench):
    def source(*parts):
        url = bench.postgres.new_database()
        sql(url, "CREATE TABLE notes (id serial PRIMARY KEY, note text)")
        for rows, size in parts:
            note = f"repeat(md5(n::text), {size // 32})"
            sql(url, f"INSERT INTO notes (note) SELECT {note} FROM generate_series(1, {rows}) n")
        return url

    tiny = (40, 32)
    sources = [source(tiny), source((40, 5 * MB)), source((400, 5 * MB)), source(tiny, (200, MB))]
    table(GOALS, [measure(bench, server, *sources) for server in bench.servers])


def measure(bench, server, tiny, few, many, mixed):
    def peak(source, way):
        control, target = new_database(server), new_database(server)
        finished(bench.command("etlmanage", "db", "upgrade", "--url", control))  # not in the peak
        sql(target, "CREATE TABLE notes (id INT, note TEXT, increment_id BIGINT)")
        copy = bench.program("large_values.py", control, source, target, way, "once")
        kilobytes = int(finished(copy).lines[-1])
        assert sql(target, "SELECT count(*) FROM notes") == sql(
            source, "SELECT count(*) FROM notes"
        )
        sql(target, "DROP TABLE notes")
        return kilobytes * 1024 / MB

    ways = ("copy", "dicts")
    base, most = peak(tiny, "copy"), {way: peak(many, way) for way in ways}
    return [
        *(ratio(most[way], peak(few, way)) for way in ways),
        *(f"{most[way] - base:.0f}" for way in ways),
        f"{peak(mixed, 'copy') - base:.0f}",
    ]
