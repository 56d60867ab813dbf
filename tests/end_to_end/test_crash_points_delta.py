"""The sweeps of test_crash_points.py in a Delta table. Most of them need --exhaustive."""

import os
import signal
from dataclasses import replace
from importlib import import_module

import pytest

from etlmanage import ControlDb, LedgerMismatch
from tests.end_to_end import test_crash_points as sweep
from tests.support.crashes import run_in_fork, warm_up
from tests.support.lakes import ON_S3_TOO, Lake

pytest_plugins = ["tests.support.crashes"]
pytestmark = [pytest.mark.timeout(1200), ON_S3_TOO]
exhaustive = pytest.mark.exhaustive
kills = sweep.kills


class Scene(sweep.Scene):
    @property
    def table(self):
        """One for each job, as a second that loads the same input into a table is refused."""
        return self.job.removeprefix("old ")

    def instance(self, **options):
        return super().instance(**{**options, "tables": [self.table]})

    def put(self, job, holder, numbers):
        same = {"job": self.job, "version": self.version, "run": job.id}
        holder.write(self.table, [{"n": n, **same} for n in numbers])

    def rows(self):
        found = Lake(self.target).rows(self.table)
        return [sweep.Loaded(**one) for one in found if one["job"] == self.job]


def warm_up_without_deltalake(script, scene):
    """The forks of a process that has used it would leave their commits to yet another process."""
    import_module("etlmanage.targets.delta.write")
    import_module("pandas")  # or pyarrow does, in each fork
    (folder := scene.folder / "warm").mkdir(exist_ok=True)
    sweep.chunked_load(sweep.Scene(scene.control, f"folder+file://{folder}", folder, "elsewhere"))
    assert run_in_fork(script, scene, 0) == 0


def with_environment(environment, function, *args):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        return function(*args)


@pytest.fixture
def helper(helper, lake):
    def call(function, *args):
        function = warm_up_without_deltalake if function is warm_up else function
        return helper(with_environment, dict(os.environ), function, *args)

    return call


@pytest.fixture
def scene(lake, tmp_path):
    return Scene(f"sqlite:///{tmp_path}/control.db", lake.url, tmp_path)


def test_a_killed_load_resumes(scene, kills):
    for killed in kills(sweep.chunked_load, scene, commits=(0, 6)):
        sweep.assert_loaded_once(sweep.chunked_load, killed)


@exhaustive
@pytest.mark.parametrize(
    ("script", "commits"), [(sweep.load, (8, 4)), (sweep.chunked_load, (6, 6))]
)
def test_a_load_killed_at_any_commit_resumes(scene, kills, script, commits):
    sweep.test_a_killed_load_resumes_without_gaps_or_duplicates(scene, kills, script, commits)


@exhaustive
def test_a_kill_while_the_lake_and_its_table_are_made_does_no_harm(scene, kills):
    def anew(scene):
        return replace(scene, target=f"{scene.target}/{scene.job}")

    for killed in kills(sweep.load, scene, commits=(0, 6), prepare=anew):
        sweep.assert_loaded_once(sweep.load, killed)


@exhaustive
def test_a_killed_recovery_is_recovered(scene, kills, helper):
    def kill_after_the_first_chunk(scene):
        assert helper(run_in_fork, sweep.chunked_load, scene, 6, "target") == -signal.SIGKILL
        return scene

    script = sweep.chunked_load
    script(replace(scene, job="first_use"))
    for killed in kills(script, scene, commits=(6, 6), prepare=kill_after_the_first_chunk):
        sweep.assert_loaded_once(script, killed)


@exhaustive
@pytest.mark.parametrize(
    "test",
    [
        sweep.test_a_killed_replay_leaves_the_old_rows_or_the_new_and_is_finished,
        sweep.test_a_killed_retraction_is_finished,
        sweep.test_a_killed_reset_is_finished,
        sweep.test_a_killed_relabelling_is_finished,
        sweep.test_a_killed_recount_loads_its_late_row_once,
    ],
    ids=lambda test: test.__name__.split("_")[3],
)
def test_a_killed_command_is_finished(scene, kills, test):
    test(scene, kills)


@exhaustive
@pytest.mark.parametrize(
    ("script", "commits"), [(sweep.sourceless, (4, 6)), (sweep.in_steps, (8, 4))]
)
def test_a_killed_run_without_a_source_is_resumed(scene, kills, script, commits):
    sweep.test_a_killed_run_is_resumed_unless_its_last_commit_is_in_the_target(
        scene, kills, script, commits, sweep.NUMBERS
    )


@exhaustive
def test_a_killed_mending_is_finished(scene, kills):
    sweep.test_a_killed_mending_adds_its_late_rows_once_and_keeps_a_purged_one(scene, kills, False)


def stop_at_the_restore(scene):
    with pytest.raises(LedgerMismatch, match="restored"):
        sweep.load(scene)


@exhaustive
def test_a_restore_is_noticed_though_the_run_that_finds_it_is_killed(scene, kills):
    def restore(scene):
        sweep.load(scene)
        (table := Lake(scene.target).table(scene.table)).restore(table.version() - 1)
        return scene

    for killed in kills(stop_at_the_restore, scene, commits=(0, 2), prepare=restore):
        stop_at_the_restore(killed)
        assert ControlDb(scene.control).reconcile(killed.job, killed.target).reopened == 1
        sweep.load(killed)
        assert sweep.numbers(killed.rows()) == sweep.NUMBERS
