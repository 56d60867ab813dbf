"""An empty DBOS workflow."""

import sys

from dbos import DBOS
from measured import serve

DBOS(
    config={
        "name": "bench",
        "system_database_url": sys.argv[1],
        "enable_otlp": False,
        "log_level": "ERROR",
    }
)


@DBOS.workflow()
def empty():
    pass


def run(times):
    for _ in range(times):
        empty()


DBOS.launch()
serve(run)
