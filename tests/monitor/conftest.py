"""The fixture `receiver`: ETLMANAGE_NOTIFY names it, and it keeps the alerts."""

import os

import pytest

from tests.monitor.backend import Receiver


@pytest.fixture
def receiver(control_url):
    with Receiver() as made:
        os.environ["ETLMANAGE_NOTIFY"] = made.address
        yield made
