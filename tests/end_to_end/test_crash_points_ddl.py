"""SIGKILL at each commit in the target, while a plain copy creates its table and then widens it."""

import itertools
import signal

import pytest

from etlmanage import ControlDb, job_instance
from etlmanage.db import close_all
from tests.support import mirrors
from tests.support.crashes import run_in_fork, warm_up

pytest_plugins = ["tests.support.crashes"]
pytestmark = pytest.mark.timeout(600)

NARROW = ("id INTEGER PRIMARY KEY, price DECIMAL(4,1)", "(0, 1.5)")
WIDE = ("id INTEGER PRIMARY KEY, price DECIMAL(9,3), note VARCHAR(9)", "(1, 1234.125, 'new')")


def copy(scene):
    control, source, target, name, end = scene
    with job_instance(name, url=control, target=target, keys={name: "id"}) as job:
        column = {"db": source, "column": f"{name}.id", "lag": 0, "recount": False}
        for window in job.offset_windows("ids", start=0, end=end, **column):
            with window:
                window.write(name, window.read())


@pytest.mark.servers("sqlite", "postgresql", "mariadb")
@pytest.mark.parametrize("killed_end", [1, 2], ids=["creating", "widening"])
def test_a_copy_that_is_killed_around_its_ddl_ends_right(
    helper, control_url, new_database, killed_end
):
    source, target = new_database(), new_database()

    def ready_for(name, end):
        columns, row = NARROW if end == 1 else WIDE
        mirrors.run(
            source,
            f"DROP TABLE IF EXISTS {name}",
            f"CREATE TABLE {name} ({columns})",
            f"INSERT INTO {name} (id, price) VALUES {NARROW[1]}",
            *([f"INSERT INTO {name} VALUES {row}"] if end == 2 else []),
        )
        return control_url, source, target, name, end

    helper(warm_up, copy, ready_for("warm_up", 1))
    for point in itertools.count(1):
        name = f"point{point}"
        for end in (1, 2):
            scene = ready_for(name, end)
            if end == killed_end:
                code = helper(run_in_fork, copy, scene, point, "target")
            copy(scene)
        rows = mirrors.run(target, f"SELECT id, price, note FROM {name} ORDER BY id")
        assert rows == [(0, 1.5, None), (1, 1234.125, "new")]
        assert mirrors.key(target, name) == ["id"]
        assert {found["kind"] for found in ControlDb().findings(name)} <= {"source_changed"}
        if code != -signal.SIGKILL:
            break
    helper(close_all)
    assert code == 0 and point > 4
