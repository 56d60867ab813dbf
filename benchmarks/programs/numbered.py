"""One run of a plain copy in windows of one number. Prints its seconds and its peak memory."""

import sys
import time

from etlmanage import job_instance

source, target, control = sys.argv[1:]
began = time.perf_counter()
with job_instance("copy", url=control, target=target, tables=["o"]) as job:
    for window in job.offset_windows("s", db=source, column="s.n", start=0, size=1):
        with window:
            window.write("o", window.read())
with open("/proc/self/status") as status:
    peak = next(line.split()[1] for line in status if line.startswith("VmHWM"))
print(time.perf_counter() - began, peak)
