"""One call on a table whose every row is of another increment. Prints seconds, then peak memory."""

import sys
import time

from measured import serve

from etlmanage import job_instance

url, target, what, size = *sys.argv[1:4], int(sys.argv[4])


def run(_):
    began = time.perf_counter()
    with job_instance("copy", url=url, target=target, keys={"o": "id"}) as job:
        if what == "delete":
            assert job.delete_missing("o", range(1, size)) == 1
        else:
            for window in job.offset_windows("ids", start=0, end=size + 1, size=1):
                with window:
                    assert window.write("o", ({"id": id, "v": 1} for id in range(size))) == size
    print(time.perf_counter() - began)


serve(run)
