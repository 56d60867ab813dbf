"""What `verify` may cost, and how it is withdrawn."""

import pytest

from etlmanage import ControlDb
from etlmanage.checks.target_changed import verify
from etlmanage.ledger import increments
from etlmanage.sources.windows import recount
from tests.support.days import problems
from tests.support.history import ok, refused
from tests.support.processes import ROOT

pytest_plugins = ["tests.support.days"]
pytestmark = pytest.mark.servers("sqlite")


@pytest.fixture
def most_read(monkeypatch):
    """The sizes of the lists of whole records that are read from the ledger."""
    sizes, where = [], increments.where
    monkeypatch.setattr(
        increments, "where", lambda *args: sizes.append(len(found := where(*args))) or found
    )
    return sizes


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_verify_reads_only_its_range_and_a_page_at_a_time(days, most_read, monkeypatch):
    monkeypatch.setattr(verify, "PAGE", 7)
    monkeypatch.setattr(recount, "PAGE", 7)
    monkeypatch.setattr(recount, "WINDOWS_PER_PORTION", 1)
    days.run(size="3h")
    days.erase(3), days.add(5)
    since = ControlDb().verify("copy", start="2024-01-01T13:00", end="2024-01-01T19:00")
    most_read.clear()
    days.run(size="3h")
    assert (max(most_read), len(ControlDb().verified("copy", since).increments)) == (3, 3)
    assert (days.rows(), problems()) == ([1, 2, 4, 5], [])
    since = ControlDb().verify("copy")
    most_read.clear()
    days.run(size="3h")
    assert (max(most_read), len(ControlDb().verified("copy", since).increments)) == (7, 24)
    assert problems() == ["target_changed"]


def test_cancel_withdraws_it(days):
    days.run()
    days.erase(1)
    assert "No verify" in refused("verify", "copy", "--cancel")
    since = ControlDb().verify("copy")
    assert "cancelled" in ok("verify", "copy", "--cancel")
    days.run()
    found = ControlDb().verified("copy", since)
    assert (found.increments, found.waiting, problems()) == ([], [], [])


KILLED = """
    import os, sys
    from etlmanage.checks.target_changed.verify import Verify
    from etlmanage.sources.windows.recount import Recount
    from tests.support.days import Days

    owner, name = {"source": (Recount, "of_range"), "target": (Verify, "_verify_page")}[sys.argv[3]]
    setattr(owner, name, lambda *_: os.kill(os.getpid(), 9))  # as for want of memory
    Days(*sys.argv[1:3], until=4).run()
"""


@pytest.mark.parametrize("side", ["source", "target"])
def test_a_verify_that_kills_its_run_kills_no_further_one(days, script, side):
    days.run()
    since = ControlDb().verify("copy", source="s")
    runs = [script.run(KILLED, days.source, days.target, side, check=False, cwd=ROOT) for _ in "12"]
    assert [run.returncode for run in runs] == [-9, 0]
    assert "etlmanage verify copy --cancel" in runs[1].stderr
    assert (ControlDb().verified("copy", since).waiting, problems()) == (["s"], [])
    ControlDb().verify("copy")
    days.until = 4
    days.run()
    assert ControlDb().verified("copy", since).waiting == []
