"""The graph of jobs, and how fresh each job is on the other pages."""

import random
import re
from itertools import combinations

import pytest

from etlmanage import ControlDb, job_instance
from etlmanage.dashboard import limits
from etlmanage.dashboard.drawing.graph import lay_out
from tests.dashboard.visits import get, job_path, load, times, words
from tests.support.history import consume, fail, succeed


def boxes(page):
    """By job, what its box says and where it leads."""
    found = re.findall(r'class="box .*?href="(.*?)".*?<b>(.*?)</b>(.*?)</a>', page, re.DOTALL)
    return {name: (words(text), href) for href, name, text in found}


def links(page):
    found = re.findall(r'class="link ([^"]*)"\s+data-from="(.*?)" data-to="(.*?)"', page)
    return {(source, target): kinds.split() for kinds, source, target in found}


def revenue():
    with job_instance("revenue") as job:
        for taken in job.upstream("core", wait_for=["rates"]):
            with taken:
                pass


@pytest.fixture
def warehouse(etl):
    """orders, whose second day has failed, feeds core, and that revenue, which waits for rates."""
    etl.set_time("2024-03-03 02:00")
    load("rates", times("2024-03-01", None, lag=0, whole=True))
    load("orders", times("2024-03-01", None, lag=0, whole=True), fail=[1])
    consume("core", "orders")
    revenue()
    return etl


def test_blocked_job_is_not_healthy_and_names_the_cause(warehouse):
    overview = get("/")
    assert re.findall(r'<article class="(\w+)', overview) == ["broken", *["blocked"] * 2, "healthy"]
    assert "1 job needs attention" in overview and "revenue" not in get("/?health=healthy")
    assert words(overview).count("Blocked by orders") == 2
    assert re.findall(r'"As of">\s*<time [^>]*title="(\S+)', overview) == [
        *["2024-03-02"] * 3,
        "2024-03-03",
    ]
    path = job_path(warehouse.url, "revenue")
    assert "Blocked by orders" in words(get(path))
    assert "As of a day ago 2024-03-02 00:00" in words(get(path))
    load("orders", times("2024-03-01", None, lag=0, whole=True))
    assert "Blocked by" not in get(path) + get("/")
    warehouse.advance("15d")
    assert "As of 16 days ago" in words(get(path))  # and not "a month ago"


def test_graph_has_each_job_once_with_its_state_and_links(warehouse):
    succeed("invoices", work_item="DE")
    fail("invoices", work_item="FR")
    succeed("gone")
    warehouse.retire("gone")
    page = get("/graph")
    paths = {name: job_path(warehouse.url, name) for name in ("orders", "core", "revenue", "rates")}
    assert boxes(page) == {
        "orders": ("broken as of 2024-03-02 00:00", paths["orders"]),
        "core": ("blocked as of 2024-03-02 00:00", paths["core"]),
        "revenue": ("blocked as of 2024-03-02 00:00", paths["revenue"]),
        "rates": ("healthy as of 2024-03-03 00:00", paths["rates"]),
        "invoices": ("1 of 2 broken as of unknown", "/?q=invoices"),
    }
    assert 'title="revenue, blocked by orders"' in page
    assert links(page) == {
        ("orders", "core"): ["held"],
        ("core", "revenue"): ["held"],
        ("rates", "revenue"): ["awaited"],
    }


def test_graph_narrows_to_one_job_or_to_the_problems(warehouse, monkeypatch):
    assert set(boxes(get("/graph?job=core"))) == {"orders", "core", "revenue"}
    assert set(boxes(get("/graph?job=rates"))) == {"rates", "revenue"}
    assert set(boxes(get("/graph?show=problems"))) == {"orders", "core", "revenue"}
    assert "There is no job named" in get("/graph?job=other", 404)
    monkeypatch.setattr(limits, "LINKS", 2)
    page = get("/graph")
    assert "3 links are too many to draw" in page and len(boxes(page)) == 4
    assert len(links(get("/graph?job=core"))) == 2


def test_graph_without_jobs_or_without_problems_says_so(etl):
    assert "No job is in use." in get("/graph")
    succeed("a")
    assert "No job has a problem." in get("/graph?show=problems")


@pytest.mark.parametrize("count", [5, 200])
def test_boxes_do_not_overlap_and_each_path_joins_its_two(count):
    chance = random.Random(1)
    names = [f"job_{number}" + "x" * chance.randrange(40) for number in range(count)]
    pairs = [(chance.choice(names[:place]), names[place]) for place in [*range(1, count)] * 2]
    pairs.append(pairs[0][::-1])  # two jobs may consume each other
    layout = lay_out(names, pairs)
    for box in layout.boxes.values():
        assert 0 <= box.x <= layout.width - box.width and 0 <= box.y <= layout.height - box.height
    for a, b in combinations(sorted(layout.boxes.values(), key=lambda box: box.x), 2):
        assert a.x + a.width < b.x or abs(a.y - b.y) > a.height
    for (source, target), path in zip(pairs, layout.paths, strict=True):
        x, y, *_, end_x, end_y = map(int, re.findall(r"-?\d+", path))
        start, end = layout.boxes[source], layout.boxes[target]
        assert (x, y) == pytest.approx((start.x + start.width, start.y + start.height / 2), abs=2)
        assert (end_x, end_y) == pytest.approx((end.x, end.y + end.height / 2), abs=2)


def test_lineage_of_increments_has_wait_for_in_both_directions(control_url):
    days = times("2024-03-01", "2024-03-03")
    load("orders", days)
    load("rates", times("2024-02-29 12:00", "2024-03-03", "12h"))
    consume("core", "orders")
    revenue()
    consume("summary", "revenue")

    def ids(job):
        return sorted(row["id"] for row in ControlDb().increments(job))

    def tree(id):
        page = get(f"/increments/{id}")
        return re.findall(r'class="node (\w+).*?<b>(\w+)</b>', page, re.DOTALL)

    rates = ids("rates")
    for job in ("revenue", "summary"):
        page = words(get(f"/increments/{ids(job)[0]}"))
        awaited = re.findall(r"It waited for rates, increment (\d+)", page)
        assert list(map(int, awaited)) == rates[1:3]
    assert tree(rates[0]) == [("done", "rates")]
    assert tree(rates[3]) == [("done", "rates"), ("done", "revenue"), ("done", "summary")]
    assert f"Increment {ids('revenue')[1]} " in words(get(f"/increments/{rates[3]}"))
    ControlDb().replay("rates", increment=rates[3])
    assert tree(rates[3]) == [("queued", "rates"), ("waiting", "revenue"), ("waiting", "summary")]
