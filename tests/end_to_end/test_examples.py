"""Each script in examples/ runs as a process, and leaves the right rows."""

import json
import re
import shutil
from datetime import datetime
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from urllib.parse import parse_qs, urlsplit

import pytest
import sqlalchemy as sa

from etlmanage import job_instance
from tests.support import engine, sql, wait_until
from tests.support.examples import EXAMPLES, database_settings

DATA = EXAMPLES / "data"
# What an example uses is tested on every server elsewhere; only a few run on more than these.
pytestmark = pytest.mark.servers("sqlite", "postgresql")


@pytest.fixture
def example(script, control_url, target_url):
    def run(name, *args, source=None, check=True, **env):
        settings = database_settings(target_url, source) | env
        return script.run(EXAMPLES / f"{name}.py", *args, env=settings, check=check)

    return run


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
def test_wrapped_pandas_script_loads_the_same_rows_once(example, new_database, target_url):
    def columns(*names):
        numbers = (sa.Column(name, sa.BigInteger) for name in ("id", *names))
        return sa.MetaData(), sa.Column("created_at", sa.DateTime), *numbers

    shop = new_database()
    orders = sa.Table("orders", *columns("quantity", "price_cents"))
    orders.create(engine(shop))
    sa.Table("sales", *columns("total_cents", "increment_id")).create(engine(target_url))
    rows = [(datetime(2024, 3, 1, 9), 1, 2, 450), (datetime(2024, 3, 2, 17), 2, 3, 100)]
    sql(shop, orders.insert().values(rows))
    sales = "SELECT id, total_cents FROM sales ORDER BY id"

    example("pandas_before", source=shop)
    assert sql(target_url, sales) == [(1, 900), (2, 300)]
    sql(target_url, "DELETE FROM sales")

    for _ in range(2):
        example("pandas_after", source=shop)
        assert sql(target_url, sales) == [(1, 900), (2, 300)]


def let_settle(folder):
    """Wait out the five seconds for which `job.files` leaves a changed file alone."""
    changed = max(file.stat().st_ctime for file in folder.iterdir())
    wait_until(lambda: datetime.now().timestamp() > changed + 5.1)


def daily_payments(url):
    rows = sql(url, "SELECT customer, day, cents FROM daily_payments")
    return sorted((customer, str(day), cents) for customer, day, cents in rows)


def test_csv_drop_feeds_staging_and_core_once(example, target_url):
    let_settle(DATA / "payments")
    for _ in range(2):
        example("csv_drop", DATA / "payments")

    assert sql(target_url, "SELECT count(*) FROM staging_payments") == [(4,)]
    assert daily_payments(target_url) == [
        ("Bolts, Nuts & Co", "2024-03-01", 120_000),
        ("Café Nord", "2024-03-01", 1975),
        ("Café Nord", "2024-03-02", -250),
    ]


@pytest.mark.servers("sqlite")
def test_csv_drop_names_a_bad_file_and_follows_corrections(example, target_url, tmp_path):
    drop = tmp_path / "drop"
    drop.mkdir()
    (drop / "a.csv").write_text("customer,day,amount\nA,01/02/2024,1.00\n")
    (drop / "b.csv").write_text("customer,day,amount\nB,2024-02-01,1.234\n")
    spreadsheet = "\ufeffPayments;;\r\n\r\nAmount;Day;Customer\r\n3,50; 2024-02-01;C\r\n;;\r\n"
    (drop / "c.CSV").write_bytes(spreadsheet.encode())
    let_settle(drop)

    run = example("csv_drop", drop, check=False)
    assert run.returncode == 1
    assert "a.csv: line 2: write the day '01/02/2024' as YYYY-MM-DD" in run.stderr
    assert "b.csv: line 2: write the amount '1.234' like 1234.50" in run.stderr
    assert daily_payments(target_url) == [("C", "2024-02-01", 350)]

    for name in ("a.csv", "b.csv", "c.CSV"):
        (drop / name).write_text(f"customer,day,amount\n{name[0].upper()},2024-02-01,9\n")
    let_settle(drop)
    example("csv_drop", drop)
    assert daily_payments(target_url) == [(name, "2024-02-01", 900) for name in "ABC"]


@pytest.mark.servers("sqlite")
def test_csv_drop_sets_unreadable_files_aside_with_the_cause(example, target_url, tmp_path):
    text = "customer,day,amount\nZoë,2024-02-01,{}\n".format
    encoding = "encoding is not utf-8-sig.* set ENCODING in csv_drop.py"
    bad = {
        "huge": (text("1E+30").encode(), "too large"),
        "latin": (text(1).encode("latin-1"), encoding),
        "nul": (text("1\0").encode(), "NUL byte"),
        "part": (text("1.2345E+01").encode(), "not in whole cents"),
        "utf16": (text(1).encode("utf-16"), encoding),
        "utf16le": (text(1).replace("ë", "e").encode("utf-16-le"), encoding),
    }
    drop = tmp_path / "drop"
    drop.mkdir()
    for name, (content, _) in bad.items():
        (drop / f"{name}.csv").write_bytes(content)
    (drop / "z.csv").write_bytes(text("1.250E+01").encode())
    let_settle(drop)

    run = example("csv_drop", drop, check=False)
    assert run.returncode == 1
    for name, (_, cause) in bad.items():
        assert re.search(f"ERROR.*/{name}.csv: .*{cause}", run.stderr)
    assert daily_payments(target_url) == [("Zoë", "2024-02-01", 1250)]


class Feed(BaseHTTPRequestHandler):
    """Two events to a page. It fails once at each position in the server's `outages`."""

    def do_GET(self):
        token = parse_qs(urlsplit(self.path).query).get("after", ["at 0"])[0]
        start = int(token.removeprefix("at "))
        self.server.asked.append(start)
        if start in self.server.outages:
            self.server.outages.remove(start)
            self.send_error(503)
            return
        end = min(start + 2, self.server.events)
        events = [{"id": number, "kind": "click"} for number in range(start, end)]
        self.send_response(200)
        self.end_headers()
        page = {"events": events, "token": f"at {end}", "more": end < self.server.events}
        self.wfile.write(json.dumps(page).encode())


@pytest.fixture
def api():
    with HTTPServer(("127.0.0.1", 0), Feed) as server:
        Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def test_paged_api_goes_on_from_its_last_page(example, api, target_url):
    url = f"http://127.0.0.1:{api.server_port}/events"
    api.events, api.outages, api.asked = 5, {4}, []

    assert example("paged_api", url, check=False, no_proxy="*").returncode == 1
    example("paged_api", url, no_proxy="*")
    api.events = 6
    example("paged_api", url, no_proxy="*")

    assert sql(target_url, "SELECT id FROM events ORDER BY id") == [(n,) for n in range(6)]
    assert [start for start in api.asked if start < 5] == [0, 2, 4, 4]


@pytest.mark.servers("sqlite", "postgresql", "duckdb")
def test_employee_steps_stop_at_a_failure_and_resume_there(example, target_url):
    sql(target_url, "CREATE TABLE employees (last_name VARCHAR(99), department VARCHAR(99))")
    sql(
        target_url,
        """INSERT INTO employees VALUES ('Aa', 'sales'), ('Ab', 'it'), ('Ba', 'it'), ('Ca', NULL),
           ('de Da', 'sales'), ('Fa', 'it'), ('Ga', 'it')""",
    )
    copies = "SELECT last_name, increment_id FROM directory ORDER BY last_name"
    headcounts = "SELECT department, people FROM headcounts ORDER BY department"

    assert (
        "No department in the table directory for: Ca" in example("employees", check=False).stderr
    )
    copied = sql(target_url, copies)
    assert {name for name, _ in copied} == {"Aa", "Ab", "Ba", "Ca", "de Da", "Fa"}
    assert sql(target_url, headcounts) == []

    sql(target_url, "UPDATE directory SET department = 'it' WHERE department IS NULL")
    assert example("employees").lines == ["Copied 6 employees."]
    assert sql(target_url, copies) == copied
    assert sql(target_url, headcounts) == [("it", 4), ("sales", 2)]


def test_readings_job_starts_from_the_shell_and_over_http(
    example, script, control_url, target_url, tmp_path
):
    root = shutil.copytree(DATA / "readings", tmp_path / "readings")
    (root / "2024-04").mkdir()
    (root / "2024-04" / "east.log").write_text("".join(f"E-{n} 1\n" for n in range(1200)))

    def status(instance):
        query = "SELECT status FROM etl_instances WHERE id = :id AND job = 'readings'"
        return sql(control_url, query, id=instance)[0][0]

    assert status(int(example("readings", root, "2024-03").stdout)) == "succeeded"

    server = script.spawn(
        EXAMPLES / "readings_server.py", root, 0, env=database_settings(target_url)
    )
    port = int(server.wait_for("Listening").rpartition(":")[2])

    def post(month):
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("POST", f"/readings/{month}")
        with connection.getresponse() as response:
            answer = response.status, response.read()
        connection.close()
        return answer

    assert post("march")[0] == 404
    with job_instance("readings"):
        assert post("2024-04")[0] == 409
    code, body = post("2024-04")
    assert code == 202
    instance = json.loads(body)["instance_id"]
    wait_until(lambda: status(instance) != "running")

    assert status(instance) == "succeeded", server
    totals = "SELECT month, count(*), sum(kwh) FROM readings GROUP BY month ORDER BY month"
    assert sql(target_url, totals) == [("2024-03", 3, 740.75), ("2024-04", 1200, 1200)]


@pytest.mark.parametrize(("atomic", "orders_left"), [(None, 2), ("1", 0)], ids=["steps", "atomic"])
def test_workflow_keeps_finished_steps_unless_atomic(
    example, target_url, tmp_path, atomic, orders_left
):
    good, file = (DATA / "orders.json").read_bytes(), tmp_path / "orders.json"
    counts = "SELECT (SELECT count(*) FROM orders), (SELECT count(*) FROM order_lines)"

    file.write_bytes(good.replace(b'"quantity": 10', b'"quantity": -10'))
    run = example("orders_workflow", file, check=False, ETLMANAGE_ATOMIC=atomic)
    assert run.returncode == 1
    assert "constraint" in run.stderr.lower()
    assert sql(target_url, counts) == [(orders_left, 0)]

    file.write_bytes(good)
    example("orders_workflow", file, ETLMANAGE_ATOMIC=atomic)
    assert sql(target_url, counts) == [(2, 3)]
