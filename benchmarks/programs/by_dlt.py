"""dlt's sql_table, with its defaults or with the remedies that its manual gives."""

import os
import sys
from datetime import datetime

import dlt
from dlt.sources.sql_database import sql_table

source, target, state, mode = sys.argv[1:5]
day = [datetime.fromisoformat(bound) for bound in sys.argv[5:]]

cursor, hints = {}, {}
if mode == "remedies":
    cursor = {"lag": 600, "on_cursor_value_missing": "include"}
    hints = {"write_disposition": "merge", "primary_key": "id"}
if day:
    cursor = {"initial_value": day[0], "end_value": day[1]}

events = sql_table(
    source.replace("postgresql://", "postgresql+psycopg2://"),
    table="events",
    incremental=dlt.sources.incremental("updated_at", **cursor),
)
events.apply_hints(**hints)
pipeline = dlt.pipeline(
    state.rpartition("/")[2] + os.environ["JOB"],
    pipelines_dir="pipelines",
    destination=dlt.destinations.postgres(target),
    dataset_name="warehouse",
)
if pipeline.has_pending_data:  # a run that finds a killed one's files only finishes those
    pipeline.run()
pipeline.run(events)
