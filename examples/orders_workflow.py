"""Fill a parent and a child table, either step by step or all at once.

    export WAREHOUSE_URL=sqlite:///warehouse.db
    python examples/orders_workflow.py examples/data/orders.json

If a line is bad, the orders stay, and the next run loads only the lines. With ETLMANAGE_ATOMIC=1
in the environment, the same script leaves both tables untouched.
"""

import json
import os
import sys
from pathlib import Path

import sqlalchemy as sa

from etlmanage import job_instance

path = Path(sys.argv[1]).resolve()
warehouse = sa.create_engine(os.environ["WAREHOUSE_URL"])
metadata = sa.MetaData()
orders = sa.Table(
    "orders",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("customer", sa.Text, nullable=False),
)
order_lines = sa.Table(
    "order_lines",
    metadata,
    sa.Column("order_id", sa.ForeignKey(orders.c.id), nullable=False),
    sa.Column("product", sa.Text, nullable=False),
    sa.Column("quantity", sa.Integer, sa.CheckConstraint("quantity > 0"), nullable=False),
)
metadata.create_all(warehouse)


def insert(step, table, rows):
    if rows:
        step.connection.execute(table.insert(), rows)
    step.count(output=len(rows))


with job_instance("load_orders", params={"file": str(path)}, target=warehouse) as job:
    found = json.loads(path.read_bytes())
    heads = [{"id": order["id"], "customer": order["customer"]} for order in found]
    lines = [dict(line, order_id=order["id"]) for order in found for line in order["lines"]]
    job.step("orders", lambda step: insert(step, orders, heads))
    job.step("lines", lambda step: insert(step, order_lines, lines))
