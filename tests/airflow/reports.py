"""The functions that the manual's DAGs import. What they do depends on the run id."""

import os
import time
from pathlib import Path

FOLDER = Path(os.environ["ETL_HOME"])


def note(line):
    with open(FOLDER / "journal", "a") as journal:
        print(line, file=journal)


def extract(step):
    note(f"{step.params['run_id']} extracts")
    return step.params["run_id"]


def publish(step, extracted):
    run_id = step.params["run_id"]
    if (FOLDER / f"{run_id}.broken").exists():
        raise OSError("the report server is down")
    if run_id == "skips":
        from airflow.sdk.exceptions import AirflowSkipException

        raise AirflowSkipException("nothing to publish")
    if run_id == "hangs":
        note("hangs waits")
        time.sleep(300)
    note(f"{run_id} publishes {extracted}")
