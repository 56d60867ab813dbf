"""The flights by `write()`, with all counting on, or taken out."""

import sys

from etlmanage import job_instance
from etlmanage.checks.emptied import Emptied
from etlmanage.writing.writer import Writer

how, source, target, control, size = sys.argv[1:]
if how == "off":
    Emptied.before_loading = Writer.note_target_rows = lambda *_: None

with job_instance("flights", url=control, target=target, tables=["keyed_flights"]) as job:
    tracked = {"db": source, "column": "live_flights.updated_at", "timezone": "UTC"}
    days = {"start": "2013-01-01", "end": "2014-01-02", "size": size}
    for window in job.time_windows("flights", recount=how == "on", **tracked, **days):
        with window:
            window.write("keyed_flights", window.read())
