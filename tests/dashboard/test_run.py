"""The pages of an instance and of an increment."""

import re
from contextlib import suppress

from etlmanage import ControlDb, job_instance
from tests.dashboard.visits import (
    get,
    job_path,
    load,
    times,
    words,
)
from tests.support import sql


def test_instance_shows_steps_counters_skipped_items_and_traceback(control_url):
    with suppress(ZeroDivisionError), job_instance("a", params={"password": "hunter22"}) as job:
        job.step("extract", lambda step: step.count(output=1234, pages=7))
        job.chunked(
            "clean",
            read=lambda _: ["1", "eleven"],
            process=int,
            write=lambda *_: None,
            skip=ValueError,
        )
        job.count(output=1 // 0)
    page = get(f"/instances/{job.id}")
    assert re.findall(r'class="name depth(\d)">(\w+)', page) == [
        ("0", "a"),
        ("1", "extract"),
        ("1", "clean"),
    ]
    bars = [tuple(map(float, bar)) for bar in re.findall(r'x="(.*)%" width="(.*)%"', page)]
    assert bars[0] == (0, 100) and 0 < bars[1][0] < bars[2][0] < 100
    for text in ("Output 1,23", "pages 7", "eleven", "invalid literal", "job.count(output=1 // 0)"):
        assert text in words(page)
    assert "Parameter password" in page and "hunter22" not in page
    assert "extract" in get(job_path(control_url, "a/extract"))


def test_failed_run_keeps_its_increment_after_a_retry(control_url):
    first = load("a", lambda job: job.items("s", ["k"]), fail=[0])
    load("a", lambda job: job.items("s", ["k"]))
    assert re.search(r'title="k: increment \d+, failed"', get(f"/instances/{first}"))


def test_lineage_leads_up_and_down_from_the_id_in_a_row(control_url):
    load("staging", times("2024-01-01", "2024-01-02"))
    load("core", lambda job: job.upstream("staging"))
    run = load("summary", lambda job: job.upstream("core"))
    ControlDb().replay("staging", start="2024-01-01", end="2024-01-02", reason="VAT fix")
    load("staging", times("2024-01-01", "2024-01-02"))
    staging, core, _ = sorted(id for (id,) in sql(control_url, "SELECT id FROM etl_increment"))
    page = get(f"/?q=+%23{core}+")
    assert re.findall(r"<b>(\w+)</b>", page) == ["staging", "core", "summary"]
    assert "2024-01-01 to 2024-01-02" in page and "has been replayed since" in page
    assert "Replay requested" in get(f"/increments/{staging}")
    assert f"<title>Instance {run} " in get(f"/increments/{run}")
