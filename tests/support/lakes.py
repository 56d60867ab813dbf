"""Folders of Delta tables, on disk and on moto's S3."""

import os
from contextlib import contextmanager
from unittest.mock import patch

import pyarrow as pa
import pytest
from deltalake import DeltaTable, QueryBuilder

SECRET = "not-a-real-secret-7f3a"


class Lake:
    def __init__(self, url):
        self.url = url

    def path(self, table):
        return f"{self.url.removeprefix('delta+').removeprefix('file://')}/{table}"

    def table(self, name="loaded"):
        return DeltaTable(self.path(name))

    def rows(self, name="loaded", where="true"):
        if not DeltaTable.is_deltatable(self.path(name)):
            return []
        query = QueryBuilder().register("t", self.table(name))
        return pa.table(query.execute(f"SELECT * FROM t WHERE {where}").read_all()).to_pylist()

    def numbers(self, name="loaded"):
        return sorted(row["n"] for row in self.rows(name))


@contextmanager
def on_s3(moto):
    """deltalake reads only the environment, which then leads it nowhere but to `moto`."""
    with moto.bucket() as bucket:
        others = {name: text for name, text in os.environ.items() if not name.startswith("AWS_")}
        settings = {
            **bucket.ENVIRONMENT,
            "AWS_ENDPOINT_URL": bucket.endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        with patch.dict(os.environ, others | settings, clear=True):
            yield Lake(f"delta+{bucket.url}/lake")


ON_S3_TOO = pytest.mark.parametrize(
    "lake", ["disk", pytest.param("s3", marks=pytest.mark.exhaustive)], indirect=True
)
