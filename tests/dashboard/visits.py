"""Fetching pages, reading what they say, and jobs for them to show."""

import html
import json
import os
import re
from contextlib import suppress
from functools import lru_cache

import pytest

from etlmanage import WorkFailed, job_instance
from etlmanage.dashboard import create_app
from etlmanage.ledger.schema import tables
from tests.support import engine, sql

only_sqlite = pytest.mark.servers("sqlite")


@lru_cache(maxsize=1)
def client_for(url):
    return create_app(url).test_client()


def get(path, status=200, client=None):
    response = (client or client_for(os.environ["ETLMANAGE_URL"])).get(path, follow_redirects=True)
    assert response.status_code == status, response.text
    return response.text


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())


def job_path(url, name):
    return f"/jobs/{sql(url, 'SELECT id FROM etl_job WHERE name = :name', name=name)[0][0]}"


def cells(page):
    """The state of each cell of the first ledger, "-" for an empty one."""
    drawn = page.split('class="legend"')[0]
    return [state or "-" for state in re.findall(r'class="cell ?(\w*)', drawn)]


def link(page, text):
    """Where the last button with that text leads."""
    found = re.findall(rf'href="([^"#]*)[^"]*">{text}</a>', page)
    return html.unescape(found[-1]) if found else None


def trend(page):
    return json.loads(re.search(r'id="trend-data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])


def load(name, plan, *, fail=(), skip=()):
    """Work through a plan, failing or skipping the increments at these places."""
    with suppress(WorkFailed), job_instance(name, cleanup=lambda _: None) as job:
        for place, one in enumerate(plan(job)):
            with suppress(KeyError), one:
                if place in fail:
                    raise KeyError("no such customer")
                if place in skip:
                    one.skip("a holiday")
                else:
                    one.count(output=10)
    return job.id


def times(start, end, size="1d", **options):
    return lambda job: job.time_windows("s", start=start, end=end, size=size, **options)


def everything(url):
    with engine(url).connect() as connection:
        return [connection.execute(table.select()).all() for table in tables.metadata.sorted_tables]
