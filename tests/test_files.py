import hashlib
import os
import time
from pathlib import Path
from uuid import uuid4

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from etlmanage import ControlDb, SourceError, UsageError, WorkFailed, job_instance
from tests.support import wait_until
from tests.support.loads import Boom, ledger, statuses
from tests.support.rows import create_table, numbers, put

# DuckDB is slow to open, so only the tests that turn on the kind of target add it.
pytestmark = pytest.mark.servers("sqlite", "postgresql", "mariadb")

LAST_YEAR = time.time() - 365 * 24 * 3600
opened = []


class Tagged(MemoryFileSystem):
    """An object store with ETags, which notes what is read."""

    protocol = "tagged"
    find = fsspec.AbstractFileSystem.find  # through ls and info, as an object store lists

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("tagged://"))

    def ls(self, path, detail=True, **options):
        return [self.info(name) if detail else name for name in super().ls(path, detail=False)]

    def info(self, path, **options):
        found = super().info(path)
        if found["type"] == "file":
            found["ETag"] = hashlib.md5(self.store[found["name"]].getvalue()).hexdigest()
        return found

    def _open(self, path, mode="rb", **options):
        opened.extend([path] * (mode == "rb"))
        return super()._open(path, mode, **options)


fsspec.register_implementation("tagged", Tagged, clobber=True)


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


def load(target, pattern, *, during=None, settle=0, on_change="fail", **options):
    """Load the numbers in each file, two to a chunk. Returns the files' names."""
    names = []
    with job_instance("load", target=target, **{"tables": ["loaded"], **options}) as job:
        for file in job.files("inbox", pattern, settle=settle, on_change=on_change):
            with file, file.open("r") as text:
                names.append(os.path.basename(file.path))
                for chunk in file.chunks(text.read().split(), 2):
                    put(file, [int(word) for word in chunk])
                    if during:
                        during(file)
    return names


def names(pattern, settle=0):
    found = []
    with job_instance("look") as job:
        for file in job.files("inbox", pattern, settle=settle):
            with file:
                found.append(os.path.basename(file.path))
    return found


def test_files_are_known_by_path_and_content_never_by_time(target, inbox):
    (inbox / "b.csv").write_text("\ufeff1 2 3", encoding="utf-8")
    (inbox / "empty-1.csv").touch()
    (inbox / "folder.csv").mkdir()
    assert load(target, inbox / "*.csv") == ["b.csv", "empty-1.csv"]

    (inbox / "a.csv").write_text("4")
    os.utime(inbox / "a.csv", (LAST_YEAR, LAST_YEAR))
    (inbox / "empty-2.csv").touch()
    os.utime(inbox / "empty-1.csv")
    (inbox / "copy").write_bytes((inbox / "b.csv").read_bytes())
    (inbox / "copy").replace(inbox / "b.csv")
    assert load(target, inbox / "*.csv") == ["a.csv", "empty-2.csv"]
    assert numbers(target) == [1, 2, 3, 4]

    (inbox / "a.csv").write_text("5")  # the same size and modification time as before
    os.utime(inbox / "a.csv", (LAST_YEAR, LAST_YEAR))
    with pytest.raises(SourceError, match=r"a\.csv has other content.*on_change"):
        load(target, inbox / "*.csv")
    assert load(target, inbox / "*.csv", on_change="new") == ["a.csv"]
    assert load(target, inbox / "*.csv") == []
    assert numbers(target) == [1, 2, 3, 4, 5]


def test_a_file_that_is_still_written_is_left_for_a_later_run(target, inbox):
    def append(file):
        with file.path.open("a") as text:
            text.write(" 3")

    (inbox / "a.csv").write_text("1 2")
    assert load(target, inbox / "*.csv", settle="1h") == []
    with pytest.raises(SourceError, match="changed while it was read"):
        load(target, inbox / "*.csv", during=append)
    assert (numbers(target), statuses("load")) == ([], ["failed"])
    assert load(target, inbox / "*.csv", settle="1h") == []
    assert load(target, inbox / "*.csv") == ["a.csv"]
    assert numbers(target) == [1, 2, 3]


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_a_half_loaded_file_that_was_mended_starts_over(target, inbox):
    (inbox / "a.csv").write_text("1 2 3 4 bad")
    with pytest.raises(ValueError):
        load(target, inbox / "*.csv")
    assert numbers(target) == [1, 2, 3, 4]
    (inbox / "a.csv").write_text("1 2 5 6 7")
    load(target, inbox / "*.csv")
    assert (numbers(target), statuses("load")) == ([1, 2, 5, 6, 7], ["done"])


def test_another_folder_or_spelling_of_the_pattern_loads_nothing_twice(
    control_url, inbox, tmp_path, monkeypatch
):
    (inbox / "a.csv").write_text("1")
    (tmp_path / "link").symlink_to(inbox)
    (tmp_path / "release" / "in").mkdir(parents=True)
    (tmp_path / "release" / "in" / "a.csv").write_text("1")
    monkeypatch.chdir(tmp_path)
    assert names("[il]*/*.csv") == ["a.csv"]
    for pattern in ("./in/*.csv", "link/*.csv", inbox / "*", f"file://{inbox}/*.csv"):
        assert names(pattern) == []
    monkeypatch.chdir(inbox)
    assert names("*.csv") == []
    monkeypatch.chdir(tmp_path / "release")
    assert names("in/*.csv") == []


def test_odd_names_are_each_their_own_file(target, inbox):
    deep = Path(*["d" * 240] * 4)
    (inbox / deep).mkdir(parents=True)
    odd = ["a", "A", "a ", "ä b", "ae b", "😀", "100%41", "100A", "\udcff", "x[1]", "it's\n"]
    for n, name in enumerate([*odd, deep / "a", deep / "b"]):
        (inbox / name).write_text(str(n))

    def fail(file):
        raise Boom

    with pytest.raises(Boom):
        load(target, inbox / "\udcff", during=fail)
    assert load(target, inbox / "nothing") == ["\udcff"]  # found again through the ledger alone
    load(target, inbox / "**")
    assert load(target, inbox / "**") == []
    assert numbers(target) == list(range(len(odd) + 2))


def test_replaced_content_replaces_the_rows_even_from_a_to_b_and_back(target, inbox):
    for content in ("1 2 3", "4", "1 2 3"):
        (inbox / "a.csv").write_text(content)
        assert load(target, inbox / "*.csv", on_change="replace") == ["a.csv"]
        assert numbers(target) == [int(word) for word in content.split()]
    assert load(target, inbox / "*.csv", on_change="replace") == []
    assert [row["attempts"] for row in ledger("load")] == [3]


def test_a_replaced_file_is_followed_by_the_later_ones_if_the_job_upserts(target, inbox):
    options = {"on_change": "replace", "tables": (), "upserts": True}
    for name in "abc":
        (inbox / name).write_text("1")
    load(target, inbox / "*", **options)
    (inbox / "b").write_text("2")
    assert load(target, inbox / "*", **options) == ["b", "c"]


def test_a_skipped_file_is_loaded_once_it_is_mended_and_only_once(target, inbox):
    (inbox / "a.csv").write_text("1 bad")
    with pytest.raises(ValueError):
        load(target, inbox / "*.csv")
    [skipped] = ControlDb().skip("load", increment=ledger("load")[0]["id"], reason="unreadable")
    assert load(target, inbox / "*.csv") == []
    (inbox / "a.csv").write_text("1 2")
    assert load(target, inbox / "*.csv") == ["a.csv"]
    ControlDb().replay("load", increment=skipped.id)
    with pytest.raises(WorkFailed, match="other content now"):
        load(target, inbox / "*.csv", on_change="replace")
    assert (numbers(target), statuses("load")) == ([1, 2], ["skipped", "done"])


def test_a_file_that_is_gone_stops_its_load_but_its_replay_blocks_nothing(target, inbox):
    (inbox / "a.csv").write_text("1")
    load(target, inbox / "*.csv", during=lambda file: file.path.unlink())  # as if archived
    ControlDb().replay("load", increment=ledger("load")[0]["id"])
    (inbox / "b.csv").write_text("2")
    with pytest.raises(WorkFailed, match="file is gone, so its replay was dropped"):
        load(target, inbox / "*.csv")
    assert (numbers(target), statuses("load")) == ([1, 2], ["done", "done"])

    (inbox / "c.csv").write_text("bad")
    with pytest.raises(ValueError):
        load(target, inbox / "*.csv")
    (inbox / "c.csv").unlink()
    with pytest.raises(SourceError, match=r"file is gone.*etlmanage skip load --increment"):
        load(target, inbox / "*.csv")


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_run_over_loaded_files_reads_none_again(control_url, inbox, script, scheme):
    for n in range(30):
        (inbox / f"{n}.csv").write_text(str(n))
    assert len(names(inbox / "*.csv")) == 30
    os.utime(inbox / "7.csv")
    wait_until(lambda: time.time() > (inbox / "7.csv").stat().st_ctime + 0.1)
    assert names(inbox / "*.csv") == []  # reads what was touched, and notes its new times
    (inbox / "new.csv").touch()
    watched = """
        import sys
        from etlmanage import job_instance
        sys.addaudithook(lambda event, args: event == "open" and print(args[0]))
        with job_instance("look") as job:
            plan = job.files("inbox", sys.argv[1], settle=0)
            assert len(plan) == 1
            for file in plan:
                with file:
                    pass
    """
    read = script.run(watched, f"{scheme}{inbox}/*.csv").lines
    assert {path for path in read if path.endswith(".csv")} == {str(inbox / "new.csv")}


@pytest.mark.parametrize("scheme", ["memory", "tagged"])
def test_files_behind_a_url(control_url, new_database, scheme):
    target, folder = new_database(), f"/{uuid4()}"
    create_table(target)
    store, pattern = fsspec.filesystem(scheme), f"{scheme}://{folder}/**/*.csv"
    store.pipe({f"{folder}/a.csv": b"1 2 3", f"{folder}/2024/ä b.csv": b"4"})
    assert load(target, pattern, settle="1h") == []
    assert load(target, pattern) == ["ä b.csv", "a.csv"]
    store.pipe(f"{folder}/a.csv", b"1 2 3")
    opened.clear()
    assert load(target, pattern) == []
    assert opened == []

    store.pipe(f"{folder}/a.csv", b"5 6 7")
    with pytest.raises(SourceError, match="changed while it was read"):
        change = {f"{folder}/a.csv": b"7 8 9"}
        load(target, pattern, on_change="replace", during=lambda _: store.pipe(change))
    assert numbers(target) == [1, 2, 3, 4]
    load(target, pattern, on_change="replace")
    assert numbers(target) == [4, 7, 8, 9]


@pytest.mark.servers("sqlite")
def test_bad_arguments_name_the_cause(control_url, inbox, caplog):
    for pattern, cause in (
        ("", "Give a path"),
        (None, "Give a path"),
        (inbox, "is a folder"),
        ("nosuch://user:hunter22@host/*.csv", "cannot be listed"),
    ):
        with pytest.raises(UsageError, match=cause) as caught:
            names(pattern)
        assert "hunter22" not in str(caught.value)
    with pytest.raises(UsageError, match="fail, new, replace"), job_instance("look") as job:
        job.files("inbox", "*.csv", on_change="ignore")
    assert names(inbox / "unmounted" / "*.csv") == []
    assert "unmounted is missing" in caplog.text
