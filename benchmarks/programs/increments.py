import sys
from itertools import islice

from measured import serve

from etlmanage import job_instance


def run(times):
    for window in islice(windows, times):
        with window:
            pass


with job_instance("empty", url=sys.argv[1], target=sys.argv[2]) as job:
    windows = iter(job.offset_windows("numbers", start=0, end=10**9, size=1))
    serve(run)
