"""The tables of a mirror on its job's page."""

import re

import pytest

from etlmanage import WorkFailed
from tests.dashboard.visits import cells, get, job_path, only_sqlite, words
from tests.support.mirrors import Pair


def table_rows(page):
    """The words of each row, with any age as AGO."""
    listed = page.split('id="tables"')[1].split("</table>")[0]
    rows = re.sub(r"(?s)<time.*?</time>", "AGO", listed).split("<tr>")[2:]
    return [words(row) for row in rows]


def test_each_table_has_its_rows_times_and_findings(control_url, tmp_path):
    pair = Pair(f"sqlite:///{tmp_path}/shop.db", f"sqlite:///{tmp_path}/dwh.db").with_orders(1200)
    pair.change(*(f'CREATE TABLE "{name}" (v INTEGER)' for name in ("a<b>", "gone", "refusing")))
    pair.change("INSERT INTO gone VALUES (1)")
    pair.mirror()
    pair.change(
        "UPDATE orders SET v = 0 WHERE id <= 2",
        "DELETE FROM orders WHERE id > 1195",
        "DROP TABLE gone",
        "INSERT INTO refusing VALUES (1)",
    )
    pair.in_target("CREATE TRIGGER no BEFORE INSERT ON refusing BEGIN SELECT raise(ABORT, ''); END")
    for _ in range(2):  # the second finds no change in the orders
        with pytest.raises(WorkFailed):
            pair.mirror()
    assert table_rows(page := get(job_path(control_url, "shop"))) == [
        "refusing failed 0 AGO AGO 0 0",
        "gone table_gone 1 AGO AGO 1 0",
        "a<b> 0 AGO AGO 0 0",
        "orders 1,195 AGO AGO 2 7",
    ]
    assert "4 tables with 1,196 rows" in words(page)


@only_sqlite
def test_a_table_leads_to_its_increments(control_url, new_database):
    pair = Pair(new_database(), new_database()).with_orders()
    pair.change("CREATE TABLE left_out (v INTEGER)")
    pair.mirror()
    pair.change("DELETE FROM orders WHERE id = 1")
    pair.mirror("orders")
    page = get(job_path(control_url, "shop"))
    assert table_rows(page)[0].startswith("left_out no longer mirrored") and not cells(page)
    assert cells(get(re.search(r'href="([^"#]*)[^"]*">orders</a>', page)[1])) == ["done", "done"]
