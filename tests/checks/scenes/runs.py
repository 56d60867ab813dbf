"""Runs that did not succeed, did not come, or had nothing to read."""

import os
import sys
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import sqlalchemy as sa

from etlmanage import ControlDb, EtlManageError, Stopped, job_instance
from etlmanage.ledger.schema import tables
from tests.support import engine, sql
from tests.support.days import plain
from tests.support.history import ok
from tests.support.loads import Boom
from tests.support.processes import Process
from tests.support.scenes import (
    ALL,
    EITHER,
    ITEM,
    Scenes,
    Site,
    Way,
    by_hand,
    copy_days,
    copy_files,
    in_step,
    send_mail,
)

scenes = Scenes()
REPEATS = "the next run does that again"
LONG_AGO = datetime.now(timezone.utc) - timedelta(days=3)


def in_control(statement):
    sql(os.environ["ETLMANAGE_URL"], statement)


def two_steps(site, job):
    """The first writes row 1. The second commits row 2, and then writes row 3."""

    def second(step):
        if step.position is None:
            step.write("o", [{"id": 2, "v": 2}])
            step.checkpoint("half")
        site.fail_if_broken()
        step.write("o", [{"id": 3, "v": 3}])

    job.step("first", lambda step: step.write("o", [{"id": 1, "v": 1}]))
    job.step("second", second)


def fail_on_day_2(site, error=Boom):
    def body(window):
        plain(window)
        if site.is_broken and window.start.day == 2:
            raise error

    site.body, site.is_broken, site.consumer = body, True, {}
    site.tick()


RUN_AGAIN = (
    Way("show", ALL, 10, says="run it again", before=Site.repair),
    Way("abandon", ALL, 10, before=Site.repair),
)


@scenes.add("failed", *RUN_AGAIN, keys=EITHER)
def in_a_window(site):
    fail_on_day_2(site)


@scenes.add("failed", Way("show", ALL, before=Site.repair), Way("abandon", ALL, before=Site.repair))
def in_a_window_of_a_job_that_cannot_clear(site):
    def body(window):
        by_hand(window)
        site.fail_if_broken()

    site.options["tables"], site.body, site.is_broken = [], body, True
    site.tick()


@scenes.add("stopped", *RUN_AGAIN)
def by_a_signal(site):
    fail_on_day_2(site, Stopped)


KILLED_ON_DAY_2 = """
import os, sys
from tests.support.days import Days, plain

def body(window):
    plain(window)
    if window.start.day == 2:
        os.kill(os.getpid(), 9)

Days(*sys.argv[1:3]).run(body, job={"work_item": sys.argv[3]})
"""


@scenes.add("dead", *RUN_AGAIN)
def killed(site):
    Process(sys.executable, "-c", KILLED_ON_DAY_2, site.source, site.target, ITEM).wait()
    site.consumer = {}


@scenes.add("rolled_back", Way("show", ALL, says="run it again"), Way("abandon", ALL))
def inside_an_atomic_job(site):
    with suppress(Boom), job_instance("all", target=site.target, atomic=True):
        site.load()
        raise Boom
    ok("retire", "all")


@scenes.add("failed", Way("show", ALL, says="run it again."))
def before_its_work(site):
    nowhere = f"sqlite:///{site.folder}/no/such.db"
    with suppress(EtlManageError), job_instance("copy", target=nowhere, work_item=ITEM):
        pass


def fail_in_second_step(site):
    site.script, site.is_broken = two_steps, True
    site.tick()
    site.repair()


@scenes.add(
    "failed",
    Way("show", [1, 2, 3], says="with the same params"),
    Way("abandon", [1, 1, 2, 3], says=REPEATS),
)
def in_a_step_with_params(site):
    site.options["params"] = {"day": 1}
    fail_in_second_step(site)


@scenes.add(
    "failed",
    Way("show", [1, 2], left=["failed", "failed"]),
    Way("resume", [1, 2, 3]),
    Way("abandon", [1, 1, 2, 3], says=REPEATS),
)
def in_a_step_without_params(site):
    fail_in_second_step(site)


@scenes.add(
    "failed",
    Way("show", [1, 2], says="run it again"),
    Way("abandon --keep-rows", [1, 1, 2], says=REPEATS),
)
def after_a_checkpoint_of_a_job_that_cannot_clear(site):
    def script(site, job):
        if job.position is None:
            job.connection.exec_driver_sql("INSERT INTO o (id, v) VALUES (1, 1)")
            job.checkpoint("half")
        site.fail_if_broken()
        job.connection.exec_driver_sql("INSERT INTO o (id, v) VALUES (2, 2)")

    site.options["tables"], site.script, site.is_broken = [], script, True
    site.tick()
    site.repair()


def lose_control_database(site):
    os.environ["ETLMANAGE_URL"] = site.new_database()
    ok("reconcile", "copy", "--target", site.target)


@scenes.add(
    "unknown",
    Way("resume", [*ALL, 9], says="If it did not succeed"),
    Way("abandon", [*ALL, 9, 9], says="If it did:"),  # so the further run is new work
)
def with_finished_steps(site):
    def script(site, job):
        copy_days(site, job)
        job.step("after", lambda step: step.write("o", [{"id": 9, "v": 9}]))

    site.script = script
    site.tick()
    lose_control_database(site)


@scenes.add("unknown", Way("resume", [1, 2, 3]), Way("abandon", [1, 1, 2, 3], says=REPEATS))
def with_unfinished_work(site):
    site.options["params"] = {"day": 1}
    fail_in_second_step(site)
    lose_control_database(site)


@scenes.add(
    "increments",
    Way(None, ALL, 10, says="The next run tries again", before=Site.repair),
    Way("skip", [1, 2, 4], 7, says="To give up"),
    keys=EITHER,
)
def a_window_that_always_fails(site):
    fail_on_day_2(site)


@scenes.add(
    "increments",
    Way(None, ALL, says="The next run tries again", before=Site.repair),
    Way("skip", [1, 2, 4], says="To give up"),
)
def in_the_source_of_a_step(site):
    site.script = in_step("each day")
    fail_on_day_2(site)
    site.consumer = None


@scenes.add("increments", Way("skip", ALL, says="To give up"))
def of_a_consumer_that_cannot_follow_a_replay(site):
    site.others = [send_mail]
    site.tick()
    ControlDb().replay("copy", start="2024-01-01", end="2024-01-02")
    site.tick()


@scenes.add(
    "held_back",
    Way(None, [*ALL, 5], says="End that transaction", before=lambda site: site.cleanup.close()),
)
def by_an_open_transaction(site):
    site.tick()
    writer = site.cleanup.enter_context(engine(site.source).begin())
    writer.exec_driver_sql("INSERT INTO s VALUES (5, 5, '2024-01-04 12:00:00', 'de')")
    site.until, site.plan = 4, {"lag": None}
    site.tick()
    is_held = tables.source.c.held_since.is_not(None)
    in_control(sa.update(tables.source).where(is_held).values(held_since=LONG_AGO))


@scenes.add("overdue", Way(None, ALL, says="Check its scheduler"), Way("retire", ALL))
def not_started(site):
    site.options["expect_every"] = "1h"
    site.tick()
    in_control(sa.update(tables.instance).values(started_at=LONG_AGO, ended_at=LONG_AGO))


@scenes.add(
    "overdue", Way("show", ALL, says="It is running", after=lambda site: site.cleanup.close())
)
def still_running(site):
    site.options["expect_every"] = "1h"
    site.cleanup.enter_context(site.job(**site.options))
    in_control(sa.update(tables.job).values(created_at=LONG_AGO))


def only_sum(site, name="copy", **upstream):
    with job_instance("sums", target=site.target, tables=["sums"]) as job:
        assert not job.upstream(name, **upstream).pending
    site.consumer = upstream


@scenes.add("no_input", Way(None, ALL, 10, says="run that job"))
def upstream_job_has_never_run(site):
    only_sum(site)


@scenes.add("no_input", Way(None, ALL, 10, says="run that job"))
def upstream_work_item_has_never_run(site):
    with job_instance("copy", work_item="other"):
        only_sum(site, work_item=ITEM)


@scenes.add("no_input", Way(None, ALL, 10, says="run that job"))
def upstream_source_is_not_there(site):
    with site.job(**site.options):
        only_sum(site, source="s")


@scenes.add(
    "no_input", Way(None, ALL, 10, says="run that job", before=lambda site: run_awaited(site))
)
def awaited_job_has_never_run(site):
    site.consumer = {"wait_for": ["other"]}
    site.tick()


def run_awaited(site):
    with job_instance("other", work_item=ITEM) as job:
        for window in site.windows(job):
            with window:
                pass


@scenes.add("no_input", Way("retire --undo", ALL, 10))
def upstream_job_is_retired(site):
    site.consumer = {"work_item": ITEM}
    site.tick()
    with job_instance("copy", work_item="other"):
        ControlDb().retire("copy", work_item=ITEM)


@scenes.add("no_input", Way("retire --undo", ALL))
def the_job_of_an_upstream_step_is_retired(site):
    site.script = in_step("days")
    site.tick()
    with job_instance("sums") as job:
        assert job.upstream("copy/days").pending
    ControlDb().retire("copy")


@scenes.add("no_input", Way(None, ALL, says="create or mount the folder", before=Site.put_files))
def folder_is_missing(site):
    site.script = copy_files
    site.tick()
