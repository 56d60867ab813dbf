"""pandas_before.py, wrapped: no order is lost or repeated, and every run is on record.

The table `sales` gains one column: ALTER TABLE sales ADD COLUMN increment_id BIGINT
"""

import os

import pandas as pd
import sqlalchemy as sa

from etlmanage import job_instance

shop = sa.create_engine(os.environ["SOURCE_URL"])
warehouse = sa.create_engine(os.environ["WAREHOUSE_URL"])
orders = sa.Table("orders", sa.MetaData(), autoload_with=shop)

with job_instance("load_sales", target=warehouse, tables=["sales"]) as job:
    for window in job.time_windows(
        "orders", db=shop, column=orders.c.created_at, timezone="UTC", start="2024-01-01"
    ):
        with window:
            sales = pd.read_sql(orders.select().where(window.where()), window.source)
            sales["total_cents"] = sales.pop("quantity") * sales.pop("price_cents")
            sales["increment_id"] = window.id
            sales.to_sql("sales", window.connection, if_exists="append", index=False)
            window.count(input=len(sales), output=len(sales))
