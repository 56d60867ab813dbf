"""Whether `job.chunked` streams."""

from benchmarks.harness import finished, new_database, ratio, table


def run(bench):
    goals = {"Peak memory over ten million chunked items, against 100,000": "flat"}
    table(goals, [[measure(bench, server)] for server in bench.servers])


def measure(bench, server):
    def peak(items):
        urls = new_database(server), new_database(server)
        finished(bench.program("instance.py", urls[0], "once"))  # or Alembic would set the peak
        return int(finished(bench.program("chunked.py", *urls, items, "once")).lines[-1])

    return ratio(peak(10_000_000), peak(100_000))
