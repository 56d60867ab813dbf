import sys

from measured import serve

from etlmanage import job_instance

url, source, target, way = sys.argv[1:5]


def run(_):
    with job_instance("large", url=url, target=target, tables=["notes"]) as job:
        for window in job.offset_windows("notes", db=source, column="notes.id", start=0):
            with window:
                rows = window.read()
                window.write("notes", rows if way == "copy" else ({**row} for row in rows))


serve(run)
