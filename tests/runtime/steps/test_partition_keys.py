"""Which partitions a resumed run works on, when it is given other keys than before."""

from datetime import date

import pytest

from etlmanage import ControlDb, UnfinishedRun, WorkFailed, job_instance
from tests.support.rows import numbers, put
from tests.support.steps import fail, load, unresolved

with_and_without_params = pytest.mark.parametrize("params", [None, {"env": "prod"}])


@pytest.fixture
def nightly(target):
    """Each key is a table with a source. A broken one fails, after a checkpoint if `halfway`."""

    def run(keys, broken=(), *, halfway=False, **options):
        ran = []

        def table(step, key):
            ran.append(key)
            for item in step.items("rows", [1]):
                with item:
                    if item.position is None:
                        put(item, [key])
                        item.checkpoint("head") if halfway else None
                    if key in broken:
                        fail()
                    put(item, [key + 1])

        with job_instance("nightly", target=target, **options) as job:
            job.partitions("tables", table, keys, workers=1)
        return sorted(ran)

    return run


@with_and_without_params
def test_a_broken_key_that_is_removed_is_dropped_and_a_new_one_runs(nightly, target, params):
    with pytest.raises(WorkFailed):
        nightly([10, 20], broken=[20], params=params)
    assert nightly([10, 30], broken=[20], params=params) == [10, 30]
    assert (numbers(target), ControlDb().check()) == ([10, 11, 30, 31], [])
    assert ControlDb().status()[0]["open_increments"] == 0

    assert nightly([10, 20, 30], params=params) == [10, 20, 30]
    assert numbers(target) == [10, 11, 20, 21, 30, 31]


@with_and_without_params
def test_a_removed_key_that_is_half_done_is_finished(nightly, target, params):
    with pytest.raises(WorkFailed):
        nightly([10, 20], broken=[20], halfway=True, params=params)
    assert nightly([30], params=params) == [20, 30]
    assert numbers(target) == [10, 11, 20, 21, 30, 31]


def partitions(target, keys, broken=(), **options):
    def part(step, key):
        return fail() if key in broken else load(step, key)

    with job_instance("nightly", target=target, tables=["loaded"], **options) as job:
        partitions.id = job.id
        return job.partitions("p", part, keys, workers=1)


def test_keys_without_a_source_are_added_dropped_and_taken_back(target, control_url):
    day = {"params": {"day": 1}}
    with pytest.raises(WorkFailed):
        partitions(target, [1, 2, 3], broken=[2, 3], **day)
    with pytest.raises(WorkFailed):
        partitions(target, [1, 3, 4], broken=[2, 3], **day)
    assert partitions(target, [1, 2, 4], broken=[3], **day) == {1: 1, 2: 2, 4: 4}
    assert (numbers(target), unresolved(control_url)) == ([1, 2, 4], [])


def test_finished_keys_that_are_no_longer_given_keep_their_results(target):
    with pytest.raises(WorkFailed):
        partitions(target, [1, 2], broken=[2], params={"day": 1})
    assert partitions(target, [2], params={"day": 1}) == {1: 1, 2: 2}
    assert numbers(target) == [1, 2]


def test_new_keys_in_place_of_finished_ones_may_cover_the_same_rows_and_need_a_word(target):
    with pytest.raises(WorkFailed):
        partitions(target, [1, 2], broken=[2], params={"day": 1})
    with pytest.raises(UnfinishedRun, match=r"without nightly/p/1.*etlmanage resume") as raised:
        partitions(target, [3], params={"day": 1})
    assert f"resume {partitions.id}" in str(raised.value)
    ControlDb().resume(partitions.id)
    partitions(target, [3], params={"day": 1})
    assert numbers(target) == [1, 3]


def test_without_params_tuesdays_keys_do_not_push_mondays_aside(target):
    with pytest.raises(WorkFailed):
        partitions(target, [1], broken=[1])
    with pytest.raises(UnfinishedRun, match="other keys"):
        partitions(target, [2])
    partitions(target, [1, 2])
    assert numbers(target) == [1, 2]


def test_keys_that_only_look_alike_are_told_apart_on_resume(control_url):
    keys = ["a", "A", "a ", "in", "in/x", "ä\n", 7, (1, 2), date(2024, 1, 1)]
    ran = []

    def part(step, key):
        return fail() if key in ("A", "in", 7) else key

    with pytest.raises(WorkFailed), job_instance("nightly", params={"day": 1}) as job:
        job.partitions("p", part, iter(keys))
    keys.remove("in")
    with job_instance("nightly", params={"day": 1}) as job:
        results = job.partitions("p", lambda step, key: ran.append(key) or key, keys, workers=1)

    assert ran == ["A", 7]
    assert list(results.items()) == [(key, key) for key in keys]
