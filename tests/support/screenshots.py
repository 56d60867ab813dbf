"""Makes docs/images/ anew: `python -m tests.support.screenshots`.

The jobs really run, on made-up input and a clock that this script moves.
"""

import logging
import os
import random
import tempfile
import threading
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from werkzeug.serving import make_server

from etlmanage import WorkFailed, job_instance
from etlmanage.dashboard import create_app
from etlmanage.testing import Sandbox
from tests.support import ROOT
from tests.support.browser import chromium
from tests.support.mirrors import Pair, series

DAYS = 170
chance = random.Random(4)


def play(etl):
    """Half a year of a small warehouse."""

    def work(part, rows, seconds):
        rows = int(rows * chance.uniform(0.85, 1.15))
        etl.advance(seconds * chance.uniform(0.85, 1.2))
        part.count(input=rows + chance.randrange(rows // 20 + 1), output=rows)

    def run(name, **options):
        return job_instance(name, url=etl.url, version="2.3", cleanup=lambda _: None, **options)

    def orders(day):
        with suppress(WorkFailed), run("load_orders", expect_every="26h") as job:
            for window in job.time_windows(
                "orders", start="2025-01-06", size="1d", lag=0, whole=True
            ):
                with suppress(OSError), window:
                    if f"{window.start:%m-%d}" == "02-19":
                        window.skip("The shop was closed.")
                        continue
                    weekend = 0.35 if window.start.weekday() > 4 else 1
                    work(window, (9000 + 60 * day) * weekend, 40 + day / 3)
                    if day in (121, DAYS - 1):
                        raise ConnectionResetError("shop-db closed the connection")

    def rates():
        with run("load_rates") as job:
            for window in job.time_windows("ecb", start="2024-12-30", size="1d", lag=0, whole=True):
                with window:
                    work(window, 30, 1)

    def consumer(name, of, rows, seconds, **options):
        with run(name) as job:
            for increment in job.upstream(of, **options):
                with increment:
                    work(increment, rows, seconds)

    def nightly(day):
        with run("nightly_export", params={"day": f"{etl.now:%Y-%m-%d}"}) as job:
            job.step("extract", work, 52000, 95)
            job.partitions("by_region", lambda s, _: work(s, 9000, 30), "NESW", workers=1)
            job.step("publish", lambda step: work(step, 4, 12))

    def invoices(day, country):
        with run("import_invoices", work_item=country, expect_every="26h") as job:
            for item in job.items("inbox", [f"{country}-{day}-{n}.csv" for n in range(3)]):
                with item:
                    work(item, chance.randrange(200, 2500), 6)

    def clicks():
        with run("load_clicks") as job:
            for window in job.time_windows("clicks", start="2025-06-14", size="1h", lag=0):
                with window:
                    work(window, 900 + 700 * (14 - abs(window.start.hour - 14)), 2)

    etl.set_time("2025-01-07 02:00")
    first = etl.now
    for day in range(DAYS):
        etl.set_time(first + timedelta(days=day))
        if day == 62:
            etl.replay("load_orders", start="2025-02-03", end="2025-02-10", reason="VAT fix")
        if day == 9:
            etl.replay("load_orders", start="2024-12-30", end="2025-01-03", reason="Backfill")
        orders(day)
        if day >= DAYS - 32:
            consumer("core_orders", "load_orders", 14000, 20)
            consumer("daily_summary", "core_orders", 40, 4)
            rates()
            consumer("revenue", "core_orders", 300, 3, wait_for=["load_rates"])
            nightly(day)
            invoices(day, "DE")
            if day < DAYS - 3:
                invoices(day, "FR")
            consumer("core_invoices", "import_invoices", 1200, 2)
        if day >= DAYS - 11:
            clicks()
            consumer("sessions", "load_clicks", 800, 1)
    etl.advance("25m")


def play_mirror(etl, folder):
    """A week of a shop's tables, in which one loses a column. Returns the job's page."""
    shop = Pair(f"sqlite:///{folder}/shop.db", f"sqlite:///{folder}/dwh.db").with_orders(48211)
    for name, rows in {"customers": 9120, "countries": 249, "products": 1730}.items():
        shop.change(f"CREATE TABLE {name} AS SELECT i AS id, 0 AS v, '' AS fax FROM {series(rows)}")
    for day in range(1, 8):
        etl.advance("1d")
        shop.change(
            f"UPDATE orders SET v = 0 WHERE id % 97 = {day}",
            f"INSERT INTO orders SELECT i, i, 'new' FROM {series(310, start=50000 + 1000 * day)}",
            f"UPDATE customers SET v = 1 WHERE id % 400 = {day}",
            f"DELETE FROM products WHERE id = {min(day, 4)}",
        )
        if day == 6:
            shop.change("ALTER TABLE customers DROP COLUMN fax")
        shop.mirror(job={"url": etl.url})
    etl.advance("25m")
    [status] = etl.status("shop")
    return f"/jobs/{status['job_id']}"


def shoot(url, pictures, folder):
    """`pictures` has for each name a path, a colour scheme, and the element that ends it."""
    server = make_server("127.0.0.1", 0, create_app(url), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with chromium() as browser:
        for name, (path, scheme, last) in pictures.items():
            size = {"width": 1200, "height": 1400}
            page = browser.new_page(viewport=size, color_scheme=scheme, device_scale_factor=1.25)
            page.goto(f"http://127.0.0.1:{server.port}{path}", wait_until="networkidle")
            box = page.locator(last).bounding_box()
            clip = {"x": 0, "y": 0, **size, "height": box["y"] + box["height"] + 15}
            page.screenshot(path=folder / f"{name}.png", clip=clip)
    server.shutdown()


if __name__ == "__main__":
    logging.disable()
    os.environ["ETLMANAGE_LEASE"] = "86400"  # the clock jumps while jobs run
    with tempfile.TemporaryDirectory() as temporary:
        sandbox = Sandbox(Path(temporary))
        play(sandbox)
        pictures = {
            "dashboard": ("/", "light", ".jobs"),
            "dashboard-job": ("/jobs/1", "dark", "#source-1"),
            "dashboard-graph": ("/graph", "light", ".graph:last-of-type"),
        }
        shoot(sandbox.url, pictures, ROOT / "docs" / "images")
        mirror = {"dashboard-mirror": (play_mirror(sandbox, temporary), "light", "#tables")}
        shoot(sandbox.url, mirror, ROOT / "docs" / "images")
