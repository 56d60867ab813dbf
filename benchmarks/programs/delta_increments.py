"""One-row increments into a Delta table, in one run. It prints the seconds that each took."""

import sys
import time

from etlmanage import job_instance

control, lake, count = sys.argv[1:]

with job_instance("rows", url=control, target=f"delta+file://{lake}", tables=["rows"]) as job:
    began = time.perf_counter()
    for window in job.offset_windows("rows", start=0, end=int(count), size=1):
        with window:
            window.write("rows", [{"n": window.start}])
        ended = time.perf_counter()
        print(ended - began)
        began = ended
