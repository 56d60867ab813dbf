"""A pandas load with a hand-kept watermark. pandas_after.py is the same script, wrapped.

This one loses an order that commits late, and repeats orders if it dies before its last line.
It needs SOURCE_URL (with a table `orders`) and WAREHOUSE_URL (with a table `sales`).
"""

import os
from datetime import datetime
from pathlib import Path

import pandas as pd
import sqlalchemy as sa

shop = sa.create_engine(os.environ["SOURCE_URL"])
warehouse = sa.create_engine(os.environ["WAREHOUSE_URL"])
orders = sa.Table("orders", sa.MetaData(), autoload_with=shop)

watermark = Path("watermark.txt")
last = datetime.fromisoformat(watermark.read_text() if watermark.exists() else "2024-01-01")

sales = pd.read_sql(orders.select().where(orders.c.created_at > last), shop)
sales["total_cents"] = sales.pop("quantity") * sales.pop("price_cents")
sales.to_sql("sales", warehouse, if_exists="append", index=False)

if len(sales):
    watermark.write_text(sales["created_at"].max().isoformat())
