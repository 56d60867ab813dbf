"""The finding `emptied`, and the right set-ups that resemble it."""

import pandas as pd
import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, LedgerMismatch
from tests.support import sql
from tests.support.history import ok
from tests.support.orders import by_hand, create_copy, kinds

pytest_plugins = ["tests.support.orders", "tests.support.release"]


def accept(*which):
    return ok("accept", *which, "--reason", "it is right")


@pytest.mark.parametrize("table", ["copy", "bare"])
@pytest.mark.parametrize("way", ["write", "by hand"])
def test_a_truncated_table_stops_the_job_and_one_command_loads_it_again(orders, table, way):
    create_copy(orders.target, "bare", is_indexed=False)
    body = (lambda w: w.write(table, w.read())) if way == "write" else lambda w: by_hand(w, table)
    how = {"tables": [table], "body": body}
    orders.load(**how)
    sql(orders.target, f"DELETE FROM {table}")
    orders.add(25)
    for _ in range(2):
        with pytest.raises(LedgerMismatch, match=r"None of the rows .* replay orders --all"):
            orders.load(**how)
    assert kinds() == ["emptied"]
    ok("replay", "orders", "--all")
    orders.load(**how)
    assert (orders.copied(table), ControlDb().check()) == ([1, 11, 21, 25], [])


@pytest.mark.servers("sqlite", "postgresql")
def test_a_table_that_pandas_makes_anew_is_noticed_and_reset(orders):
    def to_sql(window):
        frame = pd.DataFrame(window.read()).assign(increment_id=window.id)
        frame.to_sql("made", window.connection, if_exists="append", index=False)

    how = {"tables": ["made"], "body": to_sql}
    orders.load(**how)
    sql(orders.target, "DROP TABLE made")
    with pytest.raises(LedgerMismatch, match="emptied"):
        orders.load(**how)
    ControlDb().reset("orders")
    orders.load(**how)
    assert orders.copied("made") == [1, 11, 21]


def test_retention_staging_tenants_and_the_jobs_own_deletions_are_no_emptying(orders):
    for tenant in ("north", "south"):
        orders.load(work_item=tenant)
    for n in (1, 11):
        sql(orders.target, f"DELETE FROM copy WHERE n = {n}")
        orders.load(work_item="north")
    ControlDb().retract("orders", work_item="north", all=True)
    for _ in range(2):
        orders.load(work_item="north")
    orders.add(25)
    orders.load(work_item="north")
    sql(orders.target, "DELETE FROM copy WHERE n = 21")
    with pytest.raises(LedgerMismatch, match=r"orders \[south\]"):  # though the table has rows
        orders.load(work_item="south")
    accept("orders", "--work-item", "south")
    assert orders.load(work_item="south") == [22]
    sql(orders.target, "DELETE FROM copy")
    with pytest.raises(LedgerMismatch):
        orders.load(work_item="south")
    assert (orders.load(work_item="south", transient="copy"), kinds()) == ([], [])


@pytest.mark.each_server
@pytest.mark.servers("postgresql", "mariadb")
def test_a_role_that_may_not_read_the_table_loads_as_before(orders, server):
    orders.load(body=by_hand)
    role = sa.make_url(writer := server.new_role(orders.target, "INSERT, UPDATE"))
    to = role.username if server.name == "postgresql" else f"'{role.username}'@'%'"
    for table in ("etl_receipt", "etl_receipt_owner"):
        sql(server.admin_url(orders.target), f"GRANT SELECT ON {table} TO {to}")
    for n in (25, 26):
        orders.add(n)
        orders.at(target=writer).load(body=by_hand)
    assert (orders.copied(), kinds()) == ([1, 11, 21, 25, 26], [])
