"""Each way on that `check` advises is taken as it is printed, and the rows are compared."""

import shlex

import pytest

from etlmanage import ControlDb, SourceError
from etlmanage.monitor.problems import KINDS
from tests.checks.scenes import SCENES
from tests.support import cli
from tests.support.days import problems
from tests.support.scenes import Site, gist, printed_commands

pytest_plugins = ["tests.support.days"]

WAYS = [
    pytest.param(scene, way, id=f"{scene.name}-{number}-{way.command or 'by hand'}")
    for scene in SCENES
    for number, way in enumerate(scene.ways, 1)
]


@pytest.fixture
def site(days, tmp_path, new_database, backups):
    made = Site(
        days.source, days.target, folder=tmp_path, new_database=new_database, backups=backups
    )
    with made.cleanup:
        yield made


def test_every_kind_of_problem_has_a_scene():
    assert {scene.kind for scene in SCENES} == set(KINDS)


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize(("scene", "way"), WAYS)
def test_the_advice_does_what_it_says(site, scene, way):
    if scene.is_keyed:
        site.with_keys()
    scene.arrange(site)
    found = [problem for problem in ControlDb().check() if problem.kind == scene.kind]
    assert found, cli("check").stdout
    move = found[0].move
    advised, listed = printed_commands(move), [way for way in scene.ways if way.command]
    assert list(map(gist, advised)) == [way.command for way in listed], move
    assert way.says in move
    assert ": etlmanage " not in found[0].text, "an error's own advice may be cut short"

    if way.before:
        way.before(site)
    if way.command:
        command = advised[listed.index(way)]
        assert shlex.join(shlex.split(command)) == command, "a shell would read it otherwise"
        result = cli(*shlex.split(command), input="y\n")
        assert result.exit_code == 0, f"{command}: {result.output}"
    if way.after:
        way.after(site)

    for _ in range(2 if way.command == "accept" else 1):  # what is accepted must not come back
        site.tick()
        total = None if site.consumer is None else site.total()
        outcome = (sorted(site.rows("v")), total, problems())
        assert outcome == (list(way.rows), way.total, list(way.left)), cli("check").stdout


@pytest.mark.servers("sqlite")
def test_the_error_too_names_a_job_that_has_no_work_item_beside_one_that_has(days):
    name = "it's a job, too"
    days.run(job={"name": name, "work_item": "de"})
    with pytest.raises(SourceError, match="already_loaded") as stop:
        days.run(job={"name": name})
    assert cli(*shlex.split(printed_commands(str(stop.value))[-1])).exit_code == 0
    days.run(job={"name": name})
    assert (days.rows(), problems()) == (sorted([1, 2, 3, 4] * 2), [])
