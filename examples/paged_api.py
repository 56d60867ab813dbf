"""Follow an API's change feed by its sync token. Each page commits together with its token.

    WAREHOUSE_URL=sqlite:///warehouse.db python examples/paged_api.py https://HOST/events

The API answers `?after=TOKEN` with {"events": [{"id", "kind"}], "token": ..., "more": ...}.
"""

import json
import os
import sys
from urllib.parse import urlencode
from urllib.request import urlopen

import sqlalchemy as sa

from etlmanage import job_instance

warehouse = sa.create_engine(os.environ["WAREHOUSE_URL"])
events = sa.Table(
    "events",
    sa.MetaData(),
    sa.Column("id", sa.BigInteger),
    sa.Column("kind", sa.Text),
    sa.Column("increment_id", sa.BigInteger, index=True),
)
events.create(warehouse, checkfirst=True)


def fetch(token):
    with urlopen(f"{sys.argv[1]}?{urlencode({'after': token})}", timeout=30) as response:
        return json.load(response)


with job_instance("load_events", target=warehouse, tables=["events"]) as job:
    for feed in job.cursor("feed", start=""):
        with feed:
            more = True
            while more:
                page = fetch(feed.position)
                rows = [dict(event, increment_id=feed.id) for event in page["events"]]
                if rows:
                    feed.connection.execute(events.insert(), rows)
                feed.count(input=len(rows), output=len(rows))
                feed.checkpoint(page["token"])
                more = page["more"]
