"""Dataset names, by OpenLineage's conventions."""

import pytest
from sqlalchemy import URL

from etlmanage.db import urls
from etlmanage.monitor.lineage import names


@pytest.mark.parametrize(
    ("address", "table", "expected"),
    [
        ("postgresql://me@DB/dwh", "Orders", "postgres://db:5432 dwh.public.orders"),
        ("postgresql://me@[::1]:6432/dwh?sslmode=require", "s.t", "postgres://[::1]:6432 dwh.s.t"),
        ("postgresql:///dwh?host=/run/pg&port=5433", "t", "postgres://localhost:5433 dwh.public.t"),
        ("postgresql://me:***@db/dwh", "t", "postgres://db:5432 dwh.public.t"),
        ("mariadb://me@db/shop", "Orders", "mysql://db:3306 shop.Orders"),
        ("mysql://me@db:3307/shop", "other.orders", "mysql://db:3307 other.orders"),
        ("mssql://me@db/shop", "orders", "mssql://db:1433 shop.dbo.orders"),
        ("mssql://me@db?database=shop", "orders", "mssql://db:1433 shop.dbo.orders"),
        ("postgresql://me@db?dbname=dwh", "t", "postgres://db:5432 dwh.public.t"),
        ("oracle://me@db?service_name=sales", "hr.orders", "oracle://db:1521 sales.hr.orders"),
        ("oracle://HR@db:1522/?service_name=sales", "t", "oracle://db:1522 sales.hr.t"),
        ("oracle://me[hr]@db/orcl", "t", "oracle://db:1521 orcl.hr.t"),
        ("sqlite:////data/shop.db", "main.orders", "sqlite:///data/shop.db orders"),
        ("duckdb:////data/a+b.duckdb", "s.t", "duckdb:///data/a+b.duckdb s.t"),
        ("delta+file:///data/lake/", "orders", "file /data/lake/orders"),
        ("delta+s3://bucket/lake?region=x", "orders", "s3://bucket lake/orders"),
    ],
)
def test_a_table(address, table, expected):
    assert " ".join(names.table(address, table)) == expected


@pytest.mark.parametrize(
    "login", ["Trusted_Connection=yes", "UID=me;PWD=hunter22", "PWD={a}};Server=hunter22};UID=me"]
)
@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("DRIVER={ODBC Driver 18};SERVER=DB1;DATABASE=shop", "mssql://db1:1433 shop.dbo.t"),
        ("Server=tcp:db2, 1444; Database={a;b}}};", "mssql://db2:1444 a;b}.dbo.t"),
        ("Address=db3;Port=1445;Database=shop;Database=other", "mssql://db3:1445 shop.dbo.t"),
        ("Server=(local);Database=shop", "mssql://localhost:1433 shop.dbo.t"),
        ("DSN=sales", "mssql://sales:1433 dbo.t"),
    ],
)
def test_a_table_behind_an_odbc_connection_string(login, place, expected):
    address = urls.shown(URL.create("mssql+pyodbc", query={"odbc_connect": f"{login};{place}"}))
    assert "hunter22" not in address
    assert " ".join(names.table(address, "t")) == expected


@pytest.mark.parametrize("text", ["Server=db PWD=hunter22", "Server={db;PWD=hunter22"])
def test_a_malformed_connection_string_keeps_its_password_out_of_the_name(text):
    assert "hunter" not in urls.shown(URL.create("mssql+pyodbc", query={"odbc_connect": text}))


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("/data/in/a.csv", "file /data/in"),
        ("s3://key:hunter22@bucket/in/a.csv", "s3://bucket in"),
        ("gcs://bucket/a.csv", "gs://bucket /"),
        ("sftp://me:hunter22@files:2222/out/a.csv", "file://files /out"),
        ("https://files/out/a.csv?sig=a/b", "https://files /out"),
        ("abfss://box@me.dfs.core.windows.net/in/a", "abfss://box@me.dfs.core.windows.net /in"),
        ("zip://a.csv::s3://bucket/in/all.zip", "s3://bucket in"),
        ("/data/api_key=k-51Hq7/in/a.csv", "file /data/api_key=***/in"),
    ],
)
def test_the_folder_of_a_file(location, expected):
    assert " ".join(names.folder_of(location)) == expected


@pytest.mark.parametrize(
    ("tracked_by", "table"),
    [
        ("orders.id", "orders"),
        ("shop.orders.at in Unix ms", "shop.orders"),
        ("order lines.changed at", "order lines"),
        ("shop.order-lines.id", "shop.order-lines"),
        ("coalesce(orders.updated_at, orders.created_at)", "orders"),
        ("util.zone('a.b', shop.orders.at)", "shop.orders"),
        ("1.5 * orders.id", "orders"),
        ("created_at", None),
    ],
)
def test_the_table_of_a_tracked_column(tracked_by, table):
    assert names.tracked_table(tracked_by) == table
