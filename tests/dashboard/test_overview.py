"""The overview and the search."""

import re
import signal
from contextlib import suppress
from datetime import datetime, timedelta, timezone

import sqlalchemy as sa

from etlmanage import ControlDb, job_instance
from etlmanage.dashboard import create_app
from etlmanage.ledger import tables
from tests.dashboard.visits import everything, get, job_path, words
from tests.support import sql

HOLDS = """
    from etlmanage import job_instance
    with job_instance("held") as job:
        for item in job.items("keys", ["k"]):
            with item:
                print(job.id, item.id)
                input()
"""


def test_overview_puts_the_worst_first_and_says_what_check_says(control_url):
    for name in ("a_fine", "b_gone"):
        with job_instance(name):
            pass
    ControlDb().retire("b_gone")
    with job_instance("y_late", expect_every=1):
        pass
    sql(control_url, "UPDATE etl_job SET expect_seconds = 0 WHERE name = 'y_late'")
    with suppress(ValueError), job_instance("z_broken", work_item="DE"):
        raise ValueError("bad row")
    with job_instance("m_busy"):
        page, problems = words(get("/")), ControlDb().check()
    assert re.findall(r"\b[a-z]_[a-z]+", page)[0] == "z_broken"
    order = ["z_broken", "y_late", "m_busy", "a_fine", "b_gone"]
    assert sorted(order, key=page.index) == order
    assert [one.kind for one in problems] == ["overdue", "failed"]
    assert all(one.text in page and one.move in page for one in problems)
    assert "2 jobs need attention" in page
    assert "z_broken" in get("/?q=+BROKEN+de") and "y_late" not in get("/?q=broken")
    assert "y_late" in get("/?health=late") and "z_broken" not in get("/?health=late")


def test_death_is_shown_and_nothing_is_written(control_url, script):
    process = script.spawn(HOLDS)
    run, item = process.wait_for().split()
    paths = ["/", job_path(control_url, "held"), f"/instances/{run}", f"/increments/{item}"]

    client = create_app().test_client()

    def states():
        before = everything(control_url)
        found = [get(path, client=client) for path in paths]
        assert everything(control_url) == before
        attention = "needs attention" in found[0]
        return attention, [re.search(r'class="pill (\w+)', page)[1] for page in found]

    def set_lease(days):
        until = datetime.now(timezone.utc) + timedelta(days=days)
        sql(control_url, sa.update(tables.instance).values(lease_expires_at=until))

    process.signal(signal.SIGSTOP)
    set_lease(-1)
    assert states() == (False, ["running"] * 4)  # paused, not dead
    process.kill()
    for days in (1, -1):
        set_lease(days)
        assert states() == (True, ["dead", "dead", "dead", "failed"])
