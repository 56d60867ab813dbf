"""A short chaos run on each server, and proof that its check can fail.

See docs/internals/chaos.md.
"""

import copy
import sys

import pytest

from tests.chaos.check import Evidence, breaches
from tests.chaos.conductor import WEIGHTS
from tests.support import ROOT, Scripts

pytestmark = [pytest.mark.matrix, pytest.mark.timeout(600)]

BRIEF_KINDS = [kind for kind in WEIGHTS if kind != "stall"]
SKIPPED, REPEATED, UNTRUE, NO_CAUSE = (
    "No input is skipped",
    "No row is loaded twice",
    "The record is true",
    "It stops only with cause",
)


def chaos(folder, *arguments):
    with Scripts(ROOT) as scripts:
        run = scripts.command(sys.executable, "-m", "tests.chaos", "--keep", folder, *arguments)
        run.wait(timeout=500)
        print(run.output)
    return run.returncode, Evidence.load(folder / "evidence.json")


def broken(evidence):
    return {promise for promise, problems in breaches(evidence).items() if problems}


def brief_chaos(folder, server, faults):
    code, evidence = chaos(folder, "--server", server, "--faults", faults, "--kinds", *BRIEF_KINDS)
    assert (code, broken(evidence)) == (0, set())
    assert len(evidence.noted("fault")) >= faults
    assert {"succeeded", "dead"} <= {run["status"] for run in evidence.instances}
    return evidence


@pytest.mark.parametrize(
    ("name", "faults"),
    [("postgresql", 30), ("mariadb", 20), pytest.param("duckdb", 10, marks=pytest.mark.exhaustive)],
)
def test_the_promises_hold_under_random_faults(tmp_path, name, faults):
    brief_chaos(tmp_path, name, faults)


def test_the_promises_hold_on_sqlite_and_the_check_sees_each_kind_of_breach(tmp_path):
    evidence = brief_chaos(tmp_path, "sqlite", 15)

    def broken_by(damage):
        damaged = copy.deepcopy(evidence)
        damage(damaged)
        return broken(damaged)

    def set_status(evidence, old, new):
        roots = (run for run in evidence.instances if run["parent_id"] is None)
        for run in [run for run in roots if run["status"] == old]:
            run["status"] = new

    for job in evidence.rows.keys() - {"untargeted"}:
        assert SKIPPED in broken_by(lambda e, job=job: e.rows[job].pop(0))
        assert REPEATED in broken_by(lambda e, job=job: e.rows[job].append(e.rows[job][0]))
    assert broken_by(lambda e: e.events.append(dict(e.noted("done")[0]))) == {REPEATED}
    dead = next(run["id"] for run in evidence.instances if run["status"] == "dead")
    assert broken_by(lambda e: e.rows["atomic"][0].update(root=dead)) == {UNTRUE}
    assert broken_by(lambda e: set_status(e, "dead", "running")) == {UNTRUE}
    assert broken_by(lambda e: set_status(e, "dead", "succeeded")) == {UNTRUE}
    assert broken_by(lambda e: set_status(e, "succeeded", "dead")) == {UNTRUE}
    assert broken_by(lambda e: e.increments[0].update(count_output=-1)) == {UNTRUE}
    assert broken_by(lambda e: e.noted("exit")[-1].update(errors=[])) == {NO_CAUSE}


def test_without_the_fencing_the_check_finds_rows_that_are_loaded_twice(tmp_path):
    code, evidence = chaos(
        tmp_path, "--no-fencing", "--kinds=overtake", "--jobs=chunks", "--faults=9"
    )
    assert code == 1
    assert any("is there 2 times" in problem for problem in breaches(evidence)[REPEATED])
