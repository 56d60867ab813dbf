"""What the benchmarks share: servers, the peers' environments, taking turns, and the table."""

import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import ROOT, Scripts, sql

PROGRAMS = Path(__file__).parent / "programs"
PEERS = {
    "dbos": "dbos==3.9.0",
    "dlt": "dlt[postgres,sql-database,parquet]==1.31.0 connectorx adbc-driver-postgresql "
    "psycopg[binary] pymysql",
    "reladiff": "reladiff[postgresql]==0.6.0",
    # The last release whose program is on PyPI. Later ones fetch it from GitHub when first run.
    "sling": f"sling-linux-{'arm64' if platform.machine() == 'aarch64' else 'amd64'}==1.4.11",
}
QUIET = {
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    "PYTHONDONTWRITEBYTECODE": None,  # an installed package has its bytecode
    "ETLMANAGE_URL": None,
}


class Bench(Scripts):
    def __init__(self, sqlite, postgres, times=1):
        self._folder = tempfile.TemporaryDirectory()
        super().__init__(self._folder.name)
        self.postgres, self.times = postgres, times
        self.servers = (sqlite, postgres)

    def __exit__(self, *_):
        super().__exit__()
        self._folder.cleanup()

    def program(self, name, *args, peer=None, **env):
        python = peer_python(peer) if peer else sys.executable
        return self.command(python, PROGRAMS / name, *args, env=QUIET | env)

    def fsync_seconds(self):
        """What a commit costs at least. The dearer it is, the closer every ratio comes to 1."""
        with open(self.folder / "fsync", "wb", buffering=0) as file:
            return medians({"": lambda: timed(lambda: (file.write(b"x"), os.fsync(file)))}, 50)[""]


def new_database(server):
    """SQLite in WAL mode for everyone, as etlmanage sets it for itself."""
    url = server.new_database()
    if server.name == "sqlite":
        sql(url, "PRAGMA journal_mode = WAL")
    return url


def peer_python(name):
    folder = ROOT / "build" / "peers" / name
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", *PEERS[name].split()], check=True
        )
        (folder / "installed").touch()
    return python


def finished(process):
    assert process.wait(timeout=None) == 0, process.output  # a timeout would round times up
    process.close()  # or a whole run would hold thousands of files open
    return process


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def medians(measures, rounds):
    """Take turns, so that a busy moment hits all alike. The first round only warms up."""
    found = [{name: measure() for name, measure in measures.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(one[name] for one in found[1:]) for name in measures}


def ratio(value, base):
    return f"{value / base:.2f}"


def table(goals, columns):
    """Print one row for each goal. Each column has the cells of one server."""
    for (measure, goal), *cells in zip(goals.items(), *columns, strict=True):
        print(f"| {measure} | {goal} | {' | '.join(cells)} |", flush=True)
