"""Fixtures. Every database is real, and every server is started here on the loopback address.

Databases
    server        A run each for sqlite, postgresql and mariadb. Has `.name`, `.new_database()`.
    new_database  `new_database()` is the URL of an empty database there, dropped after the test.
    control_url   One with the schema, also exported as ETLMANAGE_URL. With
                  `@pytest.mark.empty_control` it is empty.
    target_url    An empty one. Adds a fourth run, "duckdb": a DuckDB target, with SQLite as server.
    target        `target_url` with the table of tests/support/rows.py, and `control_url` set.
    lake          A folder of Delta tables, with a control database. See tests/support/lakes.py.
    backups       `restore = backups.take(url)` takes a real backup.

    `@pytest.mark.servers("postgresql", "duckdb")` picks among those runs. "pgbouncer" is
    PostgreSQL behind a transaction pooler, and runs only where it is named. So does "firebird",
    a target like DuckDB, unless --firebird is given.

    A rule is tested once, so only a test's first run is made without --matrix. Mark a test of
    what differs between servers with `@pytest.mark.each_server`.

Servers, started on first use and shared by the session (see tests/support/servers.py)
    postgres, mariadb, pgbouncer, firebird
        `.new_database()` is owned by an ordinary role; `.admin_url(url)` gives the superuser and
        `.new_role(url, "SELECT")` a further role. `.stop(crash=)`, `.start()`, `.restart(crash=)`;
        a server that a test leaves stopped is started again. `pgbouncer.through(url)`.

Processes (see tests/support/processes.py)
    script        `script.run(source, *args, check=True, env=, cwd=)` and `script.spawn(...)` take
                  source text or a Path; `script.write(source)` gives a Path; `script.command(...)`
                  starts any program. They work in `tmp_path` and return a process with
                  `.wait_for(text)`, `.send(line)`, `.signal(n)`, `.kill()`, `.wait()`, `.pid`,
                  `.returncode`, `.lines`, `.stdout`, `.stderr`, `.output`. None outlives the test.

Plain functions: `from tests.support import cli, engine, sql, wait_until`.

A missing server binary skips its tests, or fails them when CI is set. TEST_MYSQL_BIN names the
bin folder of another MariaDB or MySQL installation to test on.
"""

import gc
import os
import signal
from collections import Counter
from contextlib import contextmanager
from functools import cache
from itertools import filterfalse

import pytest
from hypothesis import HealthCheck, settings

from etlmanage.db import close_all
from tests.support import MariaDb, MissingProgram, PgBouncer, Postgres, Scripts, Sqlite
from tests.support.backups import Backups
from tests.support.controls import Controls
from tests.support.firebird import Firebird
from tests.support.rows import create_table

SERVERS = ["sqlite", "postgresql", "mariadb"]
FIXTURE_OF_RUN = {
    "sqlite": "sqlite",
    "duckdb": "sqlite",
    "firebird": "sqlite",
    "postgresql": "postgres",
    "mariadb": "mariadb",
    "pgbouncer": "pgbouncer",
}
SERVER_PARAMETERS = ("_run", "on", "store", "driver")
"""What picks a test's `server`, its mirror's `pair`, its store of files, and its driver."""
NOT_QUICK = {
    *("postgres", "postgresql", "mariadb", "pgbouncer", "duckdb", "sftp", "ftp", "s3", "http"),
    *("script", "browser", "release", "broker", "end_to_end", "firebird", "unknown"),
    *("lake", "delta", "delta-s3", "second_release"),
}
"""Names of fixtures, parameters and folders."""

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=50,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")

_running = []
_controls = cache(Controls)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only what needs no server or process")
    parser.addoption(
        "--firebird", action="store_true", help="only the tests of any target, with Firebird as it"
    )
    parser.addoption("--target-url", help="run the conformance suite on this database of yours")
    parser.addoption("--matrix", action="store_true", help="every test on every server, as in CI")
    parser.addoption("--exhaustive", action="store_true", help="that, and the longest sweeps")


def pytest_collection_modifyitems(config, items):
    def is_quick(item):
        choices = set(map(str, item.callspec.params.values())) if hasattr(item, "callspec") else ()
        slow = NOT_QUICK.intersection([*item.fixturenames, *choices, item.path.parent.name])
        return not slow

    def is_on_firebird(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        names = [*item.fixturenames, *map(str, given.values())]
        return given.get("_run") == "firebird" and "release" not in names  # which refused it

    def is_exhaustive(item):
        marker = item.get_closest_marker("exhaustive")
        return marker and (not marker.args or item.callspec.params["_run"] in marker.args)

    def deselect(condition):
        config.hook.pytest_deselected(items=list(filter(condition, items)))
        items[:] = filterfalse(condition, items)

    if config.getoption("firebird"):
        items[:] = filter(is_on_firebird, items)
    if not config.getoption("exhaustive"):
        deselect(is_exhaustive)
    if not config.getoption("matrix"):
        deselect(lambda item: item.get_closest_marker("matrix"))
        repeats = _repeats_on_other_servers(items)
        deselect(lambda item: item in repeats)
    if config.getoption("quick"):
        deselect(lambda item: not is_quick(item))


def _repeats_on_other_servers(items):
    """The runs of each test on any server but its first, unless it is marked `each_server`."""
    first_servers, repeats = {}, set()
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("each_server"):
            servers = [item.callspec.params.get(name) for name in SERVER_PARAMETERS]
            if servers != first_servers.setdefault(item.function, servers):
                repeats.add(item)
    return repeats


def pytest_configure(config):
    if config.getoption("exhaustive") or config.getoption("firebird"):
        config.option.matrix = True
    # No test server has a certificate, and PyMySQL reads the system's store for each connection.
    os.environ.update(SSL_CERT_FILE=os.devnull, SSL_CERT_DIR=os.devnull)
    config.addinivalue_line("markers", "servers(*names): run only on these databases")
    config.addinivalue_line("markers", "each_server: it differs between servers, so make all runs")
    config.addinivalue_line("markers", "matrix: it repeats what others test, and needs --matrix")
    config.addinivalue_line("markers", "exhaustive(*names): these runs, or all, need --exhaustive")
    config.addinivalue_line("markers", "empty_control: control_url has no schema yet")
    # A shell starts background commands with SIGINT ignored, and scripts would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_xdist_auto_num_workers():
    return os.cpu_count() + 1  # many tests wait for a lease, a lock or a server


def pytest_collection_finish():
    gc.freeze()  # or each collection walks pandas, Dask and all that the tests have imported
    gc.set_threshold(20_000)


def pytest_generate_tests(metafunc):
    if "server" not in metafunc.fixturenames:
        return
    runs = [*SERVERS, "duckdb"] if "target_url" in metafunc.fixturenames else SERVERS
    if "target_url" in metafunc.fixturenames and metafunc.config.getoption("firebird"):
        runs = ["firebird"]
    if marker := metafunc.definition.get_closest_marker("servers"):
        if unknown := set(marker.args) - set(FIXTURE_OF_RUN):
            raise ValueError(f"unknown servers {unknown}: choose from {list(FIXTURE_OF_RUN)}")
        runs = [
            run for run in dict.fromkeys([*runs, "pgbouncer", "firebird"]) if run in marker.args
        ]
    metafunc.parametrize("_run", runs)


@contextmanager
def _started(server, config):
    if config.getoption("quick"):
        pytest.skip("it starts a server")
    try:
        with server:
            _running.append(server)
            yield server
            _running.remove(server)
    except MissingProgram as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))


@pytest.fixture(scope="session")
def sqlite():
    with Sqlite() as server:
        yield server


@pytest.fixture(scope="session")
def postgres(pytestconfig):
    with _started(Postgres(), pytestconfig) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb(pytestconfig):
    with _started(MariaDb(), pytestconfig) as server:
        yield server


@pytest.fixture(scope="session")
def firebird(pytestconfig):
    with _started(Firebird(), pytestconfig) as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres, pytestconfig):
    with _started(PgBouncer(postgres), pytestconfig) as server:
        yield server


@pytest.fixture
def server(request, _run):
    return request.getfixturevalue(FIXTURE_OF_RUN[_run])


@pytest.fixture(autouse=True)
def _databases_to_drop():
    """Isolate each test. Set up first, so it cleans up once the test's processes have ended."""
    _forget_settings()
    databases = []
    yield databases
    _forget_settings()
    close_all()
    for server in _running:
        server.start()
    for server, url in databases:
        server.drop_database(url)


def _forget_settings():
    for name in list(os.environ):
        if name.startswith(("ETLMANAGE_", "OPENLINEAGE")):
            del os.environ[name]


@pytest.fixture
def new_database(server, _databases_to_drop):
    def create():
        url = server.new_database()
        _databases_to_drop.append((server, url))
        return url

    return create


@pytest.fixture
def control_url(request, server, new_database, _databases_to_drop):
    if request.node.get_closest_marker("empty_control") or "release" in request.fixturenames:
        url = new_database()
    else:
        controls = _controls(server)
        _databases_to_drop.append((controls, url := controls.take()))
    os.environ["ETLMANAGE_URL"] = url
    return url


@pytest.fixture
def target_url(_run, new_database, tmp_path, request):
    if _run == "firebird":
        return request.getfixturevalue("firebird").new_database()
    return f"duckdb:///{tmp_path}/warehouse.duckdb" if _run == "duckdb" else new_database()


@pytest.fixture
def target(control_url, target_url):
    create_table(target_url)
    return target_url


@pytest.fixture
def backups(server, tmp_path):
    with Backups(server, tmp_path) as made:
        yield made


@pytest.fixture
def script(tmp_path):
    with Scripts(tmp_path) as scripts:
        yield scripts


@pytest.fixture(scope="session")
def moto():
    from tests.support.file_servers import Moto

    with Moto() as server:
        yield server


@pytest.fixture
def s3_lake(moto):
    from tests.support.lakes import on_s3

    with on_s3(moto) as made:
        yield made


@pytest.fixture
def lake(request, tmp_path):
    from tests.support.lakes import Lake

    os.environ["ETLMANAGE_URL"] = f"sqlite:///{tmp_path}/control.db"
    if getattr(request, "param", None) == "s3":
        return request.getfixturevalue("s3_lake")
    return Lake(f"delta+file://{tmp_path}/the lake")


def pytest_terminal_summary(terminalreporter, config):
    skipped = terminalreporter.stats.get("skipped", [])
    if skipped and not config.getoption("quick"):
        reasons = Counter(one.longrepr[2].removeprefix("Skipped: ") for one in skipped)
        for reason, count in reasons.most_common():
            terminalreporter.line(f"{count:,} skipped: {reason}")
        terminalreporter.line("On Debian, .ci/run installs what is missing and runs them all.")
