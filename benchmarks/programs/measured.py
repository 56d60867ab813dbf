"""How a program of the overhead benchmark is driven. It imports nothing that the floor does not."""

import sys
import time


def serve(run):
    """`run(n)` does the work n times: once and report peak memory, or as often as stdin asks."""
    if sys.argv[-1] == "once":
        run(1)
        with open("/proc/self/status") as status:
            print(next(line.split()[1] for line in status if line.startswith("VmHWM")))
        return
    for line in sys.stdin:
        began = time.perf_counter()
        run(int(line))
        print(time.perf_counter() - began, "seconds", flush=True)


def with_driver(url):
    return url.replace("postgresql://", "postgresql+psycopg://")
