"""A real Airflow on the loopback address, with the DAGs of docs/how-to/airflow.md."""

import json
import os
import re
import secrets
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from tests.support import ROOT, Scripts, free_port

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "SCARF_ANALYTICS": "false",
    "OTEL_SDK_DISABLED": "true",
    "AIRFLOW__METRICS__OTEL_ON": "False",
    "AIRFLOW__METRICS__STATSD_ON": "False",
    "AIRFLOW__TRACES__OTEL_ON": "False",
    "AIRFLOW__SENTRY__SENTRY_ON": "False",
}


def eventually(look, what):
    deadline = time.monotonic() + 180
    while time.monotonic() < deadline:
        with suppress(OSError):  # the server is not up yet, or does not know the DAG
            if found := look():
                return found
        time.sleep(0.5)
    raise AssertionError(f"gave up waiting for {what}")


class Airflow(Scripts):
    def __init__(self, folder, env):
        super().__init__(folder)
        port = free_port()
        self.url, self.control = f"http://127.0.0.1:{port}", f"sqlite:///{folder}/control.db"
        self._token = None
        inherited = ("AIRFLOW", "ETLMANAGE", "OPENLINEAGE")
        self.env = {
            **{name: None for name in os.environ if name.startswith(inherited)},
            **NO_TELEMETRY,
            **env,
            "ETLMANAGE_URL": self.control,
            "ETL_HOME": folder,
            "PYTHONPATH": folder,
            "AIRFLOW_HOME": folder,
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": port,
            "AIRFLOW__API__BASE_URL": self.url,
            "AIRFLOW__API_AUTH__JWT_SECRET": secrets.token_hex(32),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "AIRFLOW__CORE__PARALLELISM": 2,
            "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": 1,
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "True",
        }
        page = (ROOT / "docs" / "how-to" / "airflow.md").read_text()
        for code, name in re.findall(r"(?ms)^```python\n(# (\S+\.py)\n.*?)^```", page):
            self.write(code, f"dags/{name}" if name.endswith("_dag.py") else name)
        shutil.copy(Path(__file__).with_name("reports.py"), folder)
        (folder / ".venv").symlink_to(sys.prefix)

    def cli(self, *args, **env):
        return self.command(Path(sys.executable).with_name("airflow"), *args, env=self.env | env)

    def start(self):
        for command in (("db", "migrate"), ("dags", "reserialize")):
            assert (process := self.cli(*command)).wait() == 0, process.output
        self.cli("api-server")
        self._token = eventually(lambda: self.call("GET", "/auth/token"), "the API")["access_token"]
        self.cli("scheduler", "--skip-serve-logs")  # that server would listen on every address

    def call(self, method, path, **body):
        path = path if path.startswith("/") else f"/api/v2/dags/{path}"
        headers = {"Content-Type": "application/json"}
        headers.update({"Authorization": f"Bearer {self._token}"} if self._token else {})
        data = json.dumps(body).encode() if body else None
        request = Request(self.url + path, data, headers, method=method)
        with build_opener(ProxyHandler({})).open(request, timeout=30) as answer:
            return json.load(answer)

    def trigger(self, run_id, date=None, dag="report"):
        self.call("POST", f"{dag}/dagRuns", dag_run_id=run_id, logical_date=date)

    def ending(self, run_id, dag="report"):
        """The state in which the task ends."""

        def look():
            state = self.call("GET", f"{dag}/dagRuns/{run_id}/taskInstances/build")["state"]
            return state in ("success", "failed", "skipped") and state

        return eventually(look, f"the end of {run_id}")

    def journal(self, run_id):
        lines = (self.folder / "journal").read_text().splitlines()
        return [line.partition(" ")[2] for line in lines if line.startswith(f"{run_id} ")]
