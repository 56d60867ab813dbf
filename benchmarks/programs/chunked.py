import sys

from measured import serve

from etlmanage import job_instance

url, target, items = sys.argv[1:4]


def run(_):
    with job_instance("chunked", url=url, target=target) as job:
        counts = job.chunked(
            "squares",
            read=lambda step: iter(range(int(items))),
            process=lambda n: {"n": n, "square": n * n},
            write=lambda step, rows: step.count(total=len(rows)),
        )
    assert counts["output"] == int(items)


serve(run)
