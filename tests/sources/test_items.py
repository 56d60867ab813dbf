from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest

from etlmanage import UsageError, job_instance
from tests.support.loads import Boom, statuses
from tests.support.rows import numbers, put


def take(keys, **options):
    taken = []
    with job_instance("load", **options) as job:
        for item in job.items("keys", keys):
            with item:
                taken.append(item.key)
    return taken


def test_each_key_is_loaded_once_and_an_unfinished_one_comes_first(target):
    def load(keys, fail=None):
        with job_instance("load", target=target) as job:
            for item in job.items("keys", keys):
                with item:
                    seen.append((item.key, item.id, item.attempt))
                    put(item, [item.key])
                    if item.key == fail:
                        raise Boom

    seen = []
    with pytest.raises(Boom):
        load([1, 2, 1, 3], fail=2)
    load([4, 3, 1])  # 2 is no longer listed, and is still owed
    assert [(key, attempt) for key, _, attempt in seen] == [(1, 1), (2, 1), (2, 2), (4, 1), (3, 1)]
    assert seen[1][1] == seen[2][1]
    assert numbers(target) == [1, 2, 3, 4]


def test_odd_keys_are_each_their_own_item_and_keep_their_type(control_url):
    texts = ["a", "A", "a ", "ä", "ae", "😀", "x" * 1000, "x" * 999 + "y", "nul\0", "\udcff", "%"]
    keys = [*texts, 7, 2.5, date(2024, 1, 1), ("de", 1), Decimal("1.10"), UUID(int=1), b"\xfe"]
    with pytest.raises(ValueError), job_instance("load") as job:
        for item in job.items("keys", keys):
            with pytest.raises(Boom), item:
                raise Boom
        raise ValueError
    again = take([])  # from the ledger alone
    assert again == keys
    assert list(map(type, again)) == list(map(type, keys))
    assert take(keys) == []


def test_other_spellings_of_a_key_are_the_same_item(control_url):
    noon = datetime(2024, 1, 1, 12, tzinfo=timezone.utc)
    assert len(take([7, date(2024, 1, 1), ("de", 1), noon])) == 4
    elsewhere = noon.astimezone(timezone(timedelta(hours=2)))
    assert take(["7", 7.0, "2024-01-01", ["de", 1], elsewhere]) == []


def test_a_stream_is_read_only_as_far_as_it_is_loaded_and_a_look_loses_nothing(control_url):
    stream = iter(range(5))
    with job_instance("load") as job:
        plan = job.items("keys", stream)
        with next(iter(plan)):
            assert next(stream) == 1
        assert [one.key for one in plan.pending] == [2, 3, 4]
        assert statuses("load") == ["done"]
        for item in plan:
            with item:
                pass
    assert take(range(5)) == [1]


def test_two_workers_never_hold_one_key(control_url):
    with job_instance("load", concurrent=True) as job:
        mine = []
        for item in job.items("keys", [1, 2, 3]):
            with item:
                mine.append(item.key)
                if item.key == 1:
                    assert take([1, 2], concurrent=True) == [2]
    assert mine == [1, 3]


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("abc", "must be a list"),
        (7, "must be a list"),
        ([1, None], "identifies nothing"),
        ([1, float("nan")], "identifies nothing"),
        ([1, object()], "Use text, numbers"),
        ([1, "x" * 5000], "the limit is"),
    ],
)
def test_bad_keys_are_refused_before_any_is_loaded(control_url, keys, cause):
    with pytest.raises(UsageError, match=cause):
        take(keys)
    assert statuses("load") == []
