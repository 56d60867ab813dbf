"""Scenes: a set-up that has a problem, with what must come of each way on that `check` advises."""

import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from etlmanage import EtlManageError, Stopped, job_instance
from tests.support.backups import Backups
from tests.support.days import Days, S, plain
from tests.support.loads import Boom

ITEM = "it's $5, or. more"
"""The usual work item. A shell would make a mess of it, and so would a reader of sentences."""

_COMMAND = re.compile(r"""etlmanage (\w+(?:'[^']*'|"'"|[^'"])*?)(?=[.,;] |\.?$)""")
_SWITCHES = ("--all", "--allow-shrink", "--cancel", "--keep-rows", "--undo")


def printed_commands(move):
    """Each command as a person would copy it: up to the end of its clause."""
    return _COMMAND.findall(move)


def gist(command):
    """A command's verb and switches, such as `replay --all`."""
    verb, *words = shlex.split(command)
    return " ".join([verb, *(word for word in words if word in _SWITCHES)])


def copy_days(site, job):
    for window in site.windows(job, **site.plan):
        with window:
            site.body(window)


def copy_files(site, job):
    for file in job.files("the files", f"{site.folder}/in/*", settle=0):
        with file, file.open("r") as lines:
            file.write("o", [{"id": int(line), "v": int(line)} for line in lines])


def in_step(name):
    return lambda site, job: job.step(name, partial(copy_days, site))


def send_mail():
    """A consumer that cannot take its output back."""
    with job_instance("mail") as job:
        for taken in job.upstream("copy"):
            with taken:
                pass


def by_hand(window):
    """For a job that declares no table."""
    insert = sa.text(f"INSERT INTO o (id, v, increment_id) VALUES (:id, :v, {window.id})")
    for row in window.source.execute(sa.select(S).where(window.where())):
        window.connection.execute(insert, row._asdict())


@dataclass
class Site(Days):
    """`Days` with a schedule. A scene changes the script by changing these fields."""

    folder: Path | None = None
    new_database: Callable | None = None
    backups: Backups | None = None
    script: Callable = copy_days
    body: Callable = plain
    plan: dict = field(default_factory=dict)
    """Options of the windows."""
    options: dict = field(default_factory=lambda: {"work_item": ITEM})
    """Options of the job."""
    consumer: dict | None = None
    """Options of `upstream()`, if the job `sums` runs after the copy."""
    others: list[Callable] = field(default_factory=list)
    """Further jobs that run after the copy."""
    is_broken: bool = False
    kept: dict = field(default_factory=dict)
    """What a scene leaves for its ways on."""
    cleanup: ExitStack = field(default_factory=ExitStack)

    def load(self):
        with self.job(**self.options) as job:
            self.script(self, job)

    def tick(self):
        """Run the jobs as a scheduler does: whatever fails is left for `check` to report."""
        with suppress(EtlManageError, Stopped, Boom):
            self.load()
        if self.consumer is not None:
            with suppress(EtlManageError):
                self.sum(**self.consumer)
        for run in self.others:
            with suppress(EtlManageError):
                run()

    def put_files(self):
        """With the same rows as the source."""
        (self.folder / "in").mkdir()
        (self.folder / "in/a").write_text("1\n2\n")
        (self.folder / "in/b").write_text("3\n4\n")

    def fail_if_broken(self):
        if self.is_broken:
            raise Boom

    def repair(self):
        self.is_broken = False


@dataclass(frozen=True)
class Way:
    """One way on, and how things stand after it and a further run."""

    command: str | None
    """Its `gist`. None for advice to change something by hand."""
    rows: Sequence[int]
    """The column `v` of the target's rows, sorted."""
    total: int | None = None
    """The consumer's."""
    left: Sequence[str] = ()
    """The kinds of problem that `check` still reports."""
    says: str = ""
    """The words of the advice that state its price or condition, or what to do by hand."""
    before: Callable[[Site], object] | None = None
    """What the advice leaves to the person."""
    after: Callable[[Site], object] | None = None
    """What happens between the command and the further run."""


@dataclass(frozen=True)
class Scene:
    name: str
    kind: str
    arrange: Callable[[Site], object]
    ways: Sequence[Way]
    """Those with a command are in the order of the message."""
    is_keyed: bool


class Scenes(list):
    def add(self, kind, *ways, keys=(False,)):
        """A decorator for the function that brings a site into the problem."""

        def register(arrange):
            for is_keyed in keys:
                name = f"{kind}-{arrange.__name__}{'-keys' if is_keyed else ''}"
                self.append(Scene(name, kind, arrange, ways, is_keyed))
            return arrange

        return register


KEYS, EITHER = (True,), (False, True)
ALL = (1, 2, 3, 4)
"""The rows that the source has at first."""
CANNOT_CLEAR, STUCK = "mail cannot take its output back", ("failed", "increments")
"""What a replay's advice says if `send_mail` is a consumer, and what `check` reports after it."""
