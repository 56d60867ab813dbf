import sys

from measured import serve

from etlmanage import job_instance


def run(times):
    for _ in range(times):
        with job_instance("empty", url=sys.argv[1]):
            pass


serve(run)
