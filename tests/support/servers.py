"""Throwaway database servers, run from the system's binaries on free loopback ports.

    with Postgres(durable=True) as server:
        url = server.new_database()
        server.restart(crash=True)

Without `durable`, a server still hands each commit to the operating system, so it survives its
own crash; it only leaves out the fsync.
"""

import glob
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from tests.support.databases import engine
from tests.support.waiting import wait_until

HOST = "127.0.0.1"
ADMIN = "admin"
OWNER = "etl"
PASSWORD = "s3cr%t@pw"  # both signs have to be escaped in a URL

# Waits for the end of its input, which comes however the process that started the server ends.
JANITOR = """
read _
if pid=$(cat "$1/pid") && kill -"$2" "$pid"; then
    for _ in $(seq 100); do kill -0 "$pid" || break; sleep 0.1; done
fi
rm -rf "$1"
"""


class MissingProgram(Exception):
    """A server's binary is not installed."""


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def find_program(*names, folders):
    for name in names:
        if found := shutil.which(name, path=os.pathsep.join(folders)):
            return Path(found)
    raise MissingProgram(f"{names[0]} is not installed; .ci/run names the Debian packages")


class Sqlite:
    """Database files in a temporary folder, with the interface of a server."""

    name = "sqlite"

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="etlmanage-sqlite-"))
        self._numbers = itertools.count(1)
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.folder)

    def new_database(self):
        return f"sqlite:///{self.folder}/db_{next(self._numbers)}.db"

    def drop_database(self, url):
        for file in self.folder.glob(Path(sa.make_url(url).database).name + "*"):
            file.unlink()


class Server:
    """A server process in a temporary folder. Both are gone once this process is.

    `settings` override the server's own: `Postgres(timezone="Asia/Kolkata")`.
    """

    name: str
    scheme: str
    system_user: str  # servers refuse to run as root
    admin_database: str
    stop_signal = signal.SIGTERM
    crash_signal = signal.SIGKILL

    def __init__(self, *, durable=False, **settings):
        self.durable = durable
        self.settings = settings
        self.process = None
        self._numbers = itertools.count(1)
        self._account = {}
        if os.geteuid() == 0:
            try:
                user = pwd.getpwnam(self.system_user)
            except KeyError:  # the binaries did not come from the system's package
                user = pwd.getpwnam("nobody")
            self._account = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix=f"etlmanage-{self.name}-"))
        self.log = self.folder / "log"
        self._janitor = subprocess.Popen(
            ["sh", "-c", JANITOR, "janitor", self.folder, str(self.crash_signal.value)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            if self._account:
                os.chown(self.folder, self._account["user"], self._account["group"])
            self._install()
            self.port = free_port()
            self.start()
            self._prepare()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop(crash=True)
        self._janitor.communicate(b"\n")  # a forked child may still hold the pipe open

    def start(self):
        """Start on the same port and data as before, unless running; return once it answers."""
        if self.process is not None:
            return
        self.process = self._spawn(*self._command())
        (self.folder / "pid").write_text(str(self.process.pid))
        wait_until(self._answers)

    def stop(self, *, crash=False):
        """Stop, dropping every connection. After `crash`, the next start has to recover."""
        if self.process is None:
            return
        self.process.send_signal(self.crash_signal if crash else self.stop_signal)
        self.process.wait()
        self.process = None
        (self.folder / "pid").unlink(missing_ok=True)

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()

    def url(self, database, user=OWNER):
        url = sa.URL.create(self.scheme, user, PASSWORD, HOST, self.port, database)
        return url.render_as_string(hide_password=False)

    def admin_url(self, url=None):
        """The superuser's URL for the database of `url`."""
        return self.url(sa.make_url(url).database if url else self.admin_database, ADMIN)

    def new_database(self, **how):
        """The URL of an empty database, for an ordinary role that owns it."""
        database = f"db_{next(self._numbers)}"
        self._create_database(database, **how)
        return self.url(database)

    def new_role(self, url, privileges="SELECT"):
        """The URL of the same database for a new role with `privileges` on all of its tables."""
        role, database = f"role_{next(self._numbers)}", sa.make_url(url).database
        self._create_role(role, database, privileges)
        return self.url(database, role)

    @contextmanager
    def _admin(self, database=None):
        url = self.url(database or self.admin_database, ADMIN)
        with engine(url, isolation_level="AUTOCOMMIT").connect() as connection:
            yield lambda statement: connection.execute(sa.text(statement))

    def _install(self):
        """Fill the folder before the first start."""

    def _prepare(self):
        """Set the server up after its first start."""

    def _spawn(self, *command):
        with self.log.open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._account,
            )

    def _run(self, *command):
        if self._spawn(*command).wait():
            raise RuntimeError(f"{command[0]} failed:\n{self.log.read_text()}")

    def _write(self, name, text):
        file = self.folder / name
        file.write_text(text)
        file.chmod(0o644)
        return file

    def _answers(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.name} did not start:\n{self.log.read_text()}")
        with suppress(sa.exc.OperationalError), self._admin():
            return True
        return False


class Postgres(Server):
    name = scheme = "postgresql"
    system_user = admin_database = "postgres"
    stop_signal = signal.SIGINT  # "fast" shutdown
    crash_signal = signal.SIGQUIT  # "immediate": no checkpoint, and no backend is orphaned

    def _install(self):
        debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
        self.bin = find_program("initdb", folders=os.get_exec_path() + debian).resolve().parent
        self._run(
            self.bin / "initdb",
            "--pgdata=data",
            f"--username={ADMIN}",
            f"--pwfile={self._write('password', PASSWORD)}",
            "--auth=md5",
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
        )

    def _command(self):
        settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 400,
            "max_prepared_transactions": 10,
            "timezone": "UTC",
            "fsync": self.durable,
            "full_page_writes": self.durable,
        } | self.settings
        return [self.bin / "postgres", "-D", "data", *(f"--{k}={v}" for k, v in settings.items())]

    def _prepare(self):
        with self._admin() as execute:
            execute(f"CREATE ROLE {OWNER} LOGIN PASSWORD '{PASSWORD}'")

    def _create_database(self, database, like="template1"):
        with self._admin() as execute:
            execute(f"CREATE DATABASE {database} OWNER {OWNER} TEMPLATE {like}")

    def _create_role(self, role, database, privileges):
        with self._admin(database) as execute:
            execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
            execute(f"GRANT {privileges} ON ALL TABLES IN SCHEMA public TO {role}")
            later = f"ALTER DEFAULT PRIVILEGES FOR ROLE {OWNER}"
            execute(f"{later} GRANT {privileges} ON TABLES TO {role}")
            if privileges.upper() != "SELECT":  # a writer draws ids
                execute(f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {role}")
                execute(f"{later} GRANT USAGE ON SEQUENCES TO {role}")

    def drop_database(self, url):
        database = sa.make_url(url).database
        with self._admin() as execute:
            prepared = execute(f"SELECT gid FROM pg_prepared_xacts WHERE database = '{database}'")
            for gid in prepared.scalars().all():
                with self._admin(database) as execute_there:
                    execute_there(f"ROLLBACK PREPARED '{gid}'")
            execute(f"DROP DATABASE IF EXISTS {database} WITH (FORCE)")


class MariaDb(Server):
    """MariaDB, or the MariaDB or MySQL installation whose bin folder TEST_MYSQL_BIN names.

    The owner of a database has the global PROCESS privilege; a new role does not.
    """

    name = "mariadb"
    scheme = system_user = admin_database = "mysql"

    def _install(self):
        chosen = os.environ.get("TEST_MYSQL_BIN")
        folders = [chosen] if chosen else [*os.get_exec_path(), "/usr/sbin"]
        self.program = find_program("mariadbd", "mysqld", folders=folders)
        self.is_mysql = self.program.name == "mysqld"
        if self.is_mysql:
            self._run(self.program, *self._options(), "--initialize-insecure")
        else:
            installer = find_program("mariadb-install-db", folders=folders)
            self._run(installer, *self._options(), "--skip-test-db")

    def _options(self, **more):
        settings = {"datadir": self.folder / "data", "tmpdir": self.folder}
        if not self.durable:
            settings |= {
                "innodb_flush_log_at_trx_commit": 2,
                "innodb_flush_method": "nosync",
                "innodb_doublewrite": 0,
                "loose_debug_no_sync": 1,
            }
        return ["--no-defaults", *(f"--{k}={v}" for k, v in (settings | more).items())]

    def _command(self):
        accounts = (
            f"CREATE USER IF NOT EXISTS {ADMIN}, {OWNER};\n"
            f"ALTER USER {ADMIN} IDENTIFIED BY '{PASSWORD}', {OWNER} IDENTIFIED BY '{PASSWORD}';\n"
            f"GRANT ALL ON *.* TO {ADMIN} WITH GRANT OPTION;\n"
            f"GRANT PROCESS ON *.* TO {OWNER};\n"
        )
        settings = {
            "bind_address": HOST,
            "port": self.port,
            "socket": self.folder / "socket",
            "init_file": self._write("accounts.sql", accounts),
            "skip_name_resolve": 1,
            "max_connections": 400,
            "character_set_server": "utf8mb4",
            "default_time_zone": "+00:00",
        }
        if self.is_mysql:
            # With its default binary log, only a superuser could create a trigger.
            settings |= {"mysqlx": "OFF", "disable_log_bin": 1}
        return [self.program, *self._options(**settings | self.settings)]

    def _create_database(self, database):
        with self._admin() as execute:
            execute(f"CREATE DATABASE {database}")
            execute(f"GRANT ALL ON {database}.* TO {OWNER}")

    def _create_role(self, role, database, privileges):
        with self._admin() as execute:
            execute(f"CREATE USER {role} IDENTIFIED BY '{PASSWORD}'")
            execute(f"GRANT {privileges} ON {database}.* TO {role}")

    def end_sessions(self, url):
        database = sa.make_url(url).database
        with self._admin() as execute:
            sessions = f"SELECT id FROM information_schema.processlist WHERE db = '{database}'"
            for session in execute(sessions).scalars().all():
                with suppress(sa.exc.OperationalError):  # it has ended by itself
                    execute(f"KILL {session}")

    def drop_database(self, url):
        self.end_sessions(url)
        with self._admin() as execute:
            execute("SET SESSION lock_wait_timeout = 20")
            execute(f"DROP DATABASE IF EXISTS {sa.make_url(url).database}")


class PgBouncer(Server):
    """A transaction pooler in front of `postgres`, which forgets all session state each time."""

    name = "pgbouncer"
    scheme = "postgresql"
    system_user = admin_database = "postgres"

    def __init__(self, postgres, **settings):
        super().__init__(**settings)
        self.postgres = postgres

    def _command(self):
        users = "".join(f'"{user}" "{PASSWORD}"\n' for user in (ADMIN, OWNER))
        settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "md5",
            "auth_file": self._write("users", users),
            "auth_user": ADMIN,  # looks up further roles in PostgreSQL
            "pool_mode": "transaction",
            "max_client_conn": 400,
            "server_reset_query_always": 1,
            "server_round_robin": 1,
            "server_login_retry": 1,
        } | self.settings
        lines = ["[databases]", f"* = host={HOST} port={self.postgres.port}", "[pgbouncer]"]
        lines += [f"{key} = {value}" for key, value in settings.items()]
        program = find_program("pgbouncer", folders=[*os.get_exec_path(), "/usr/sbin"])
        return [program, self._write("pgbouncer.ini", "\n".join(lines) + "\n")]

    def through(self, url):
        """The URL that reaches the same PostgreSQL database through the pooler."""
        url = sa.make_url(url)
        return self.url(url.database, url.username)

    def new_database(self):
        return self.through(self.postgres.new_database())

    def new_role(self, url, privileges="SELECT"):
        return self.through(self.postgres.new_role(url, privileges))

    def drop_database(self, url):
        self.postgres.drop_database(url)
