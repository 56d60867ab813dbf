"""A table that is copied day by day, for tests of checks, which name this in `pytest_plugins`."""

import re
import shlex
from dataclasses import dataclass

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from tests.support.databases import sql
from tests.support.processes import cli

S = sa.table("s", *map(sa.column, ("id", "v", "at", "who")))


def time_type(url):
    return "DATETIME" if url.startswith(("sqlite", "mysql", "mariadb")) else "TIMESTAMP"


def plain(window):
    window.write("o", window.read())


def through_python(window):
    window.write("o", list(window.read()))


@dataclass
class Days:
    """The source's `s (id, v, at, who)` is copied into the target's `o` by the job `copy`."""

    source: str
    target: str
    keyed: bool = False
    until: int = 3
    """The last day that a run loads."""

    def create_source(self, name="s", key="PRIMARY KEY"):
        columns = f"id INT NOT NULL {key}, v INT, at {time_type(self.source)}, who VARCHAR(9)"
        sql(self.source, f"CREATE TABLE {name} ({columns})")

    def create_copy(self, name="o", *, keyed=False):
        key, at = "NOT NULL PRIMARY KEY" if keyed else "", time_type(self.target)
        columns = f'id INT {key}, v INT, "at" {at}, who VARCHAR(9), increment_id BIGINT'
        is_mariadb = self.target.startswith(("mysql", "mariadb"))
        sql(
            self.target,
            f"CREATE TABLE {name} ({columns.replace(chr(34), '') if is_mariadb else columns})",
        )

    def with_keys(self):
        """Before the first run."""
        sql(self.target, "DROP TABLE o")
        self.create_copy(keyed=True)
        self.keyed = True
        return self

    def add(self, id, day=1, *, v=None, who="de", table="s", hour=12):
        at = f"2024-01-{day:02} {hour:02}:00:00"
        values = {"id": id, "v": id if v is None else v, "who": who}
        sql(
            self.source,
            f"INSERT INTO {table} (id, v, at, who) VALUES (:id, :v, '{at}', :who)",
            **values,
        )
        self.until = max(self.until, day)

    def move(self, id, day, **values):
        changes = "".join(f", {name} = :{name}" for name in values)
        at = f"'2024-01-{day:02} 12:00:00'"
        sql(self.source, f"UPDATE s SET at = {at}{changes} WHERE id = {id}", **values)
        self.until = max(self.until, day)

    def purge(self, *ids):
        """In the source."""
        sql(self.source, f"DELETE FROM s WHERE id IN ({', '.join(map(str, ids))})")

    def erase(self, *ids):
        """In the target."""
        sql(self.target, f"DELETE FROM o WHERE id IN ({', '.join(map(str, ids))})")

    def windows(self, job, name="s", **options):
        days = {"start": "2024-01-01", "end": f"2024-01-{self.until + 1:02}", "size": "1d"}
        tracked = {"db": self.source, "column": f"{name}.at", "timezone": "UTC", "lag": 0}
        return job.time_windows(name, **days | tracked | options)

    def job(self, name="copy", **options):
        declared = {"keys": {"o": "id"}} if self.keyed else {"tables": ["o"]}
        return job_instance(name, target=self.target, **declared | options)

    def run(self, body=plain, *, job=None, **plan):
        """Returns the day of each window that was handed out. `job` has options of the job."""
        handed = []
        with self.job(**job or {}) as instance:
            for window in self.windows(instance, **plan):
                with window:
                    handed.append(window.start.day)
                    body(window)
        return handed

    def sum(self, name="sums", **upstream):
        """Run a consumer that stores one sum for each increment. Returns their total."""
        with job_instance(name, target=self.target, tables=["sums"]) as job:
            for taken in job.upstream("copy", **upstream):
                with taken:
                    total = sa.text("SELECT sum(v) FROM o WHERE increment_id = :id")
                    found = taken.connection.scalar(total, {"id": taken.key})
                    taken.write("sums", [{"total": int(found or 0)}])
        return self.total()

    def total(self):
        return sum(total for (total,) in sql(self.target, "SELECT total FROM sums"))

    def rows(self, column="id", table="o"):
        return [value for (value,) in sql(self.target, f"SELECT {column} FROM {table} ORDER BY id")]


def problems(job=None):
    """The kinds that `check` reports."""
    return [problem.kind for problem in ControlDb().check(job)]


def problem(kind):
    [found] = [found for found in ControlDb().check() if found.kind == kind]
    return found


def commands(text):
    """The arguments of each command that a message advises, in its order."""
    found = re.findall(r"etlmanage (\w+ .*?)(?:[.,;] |\.?$)", str(text), re.MULTILINE)
    return [shlex.split(command) for command in found]


def follow(text, verb):
    """Run the first such command that a message advises."""
    words = next(words for words in commands(text) if words[0] == verb)
    result = cli(*words, input="y\n")
    assert result.exit_code == 0, f"{words}: {result.output}"


@pytest.fixture
def days(control_url, target_url, new_database):
    """Rows 1 and 2 lie on day 1, row 3 on day 2, and row 4 on day 3. Nothing is loaded yet."""
    made = Days(new_database(), target_url)
    made.create_source()
    made.create_copy()
    sql(target_url, "CREATE TABLE sums (total BIGINT, increment_id BIGINT)")
    for id, day in ((1, 1), (2, 1), (3, 2), (4, 3)):
        made.add(id, day)
    return made


@pytest.fixture(params=["tables", "keys"])
def either(request, days):
    """`days`, with and without keys."""
    return days.with_keys() if request.param == "keys" else days
