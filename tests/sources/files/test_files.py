import hashlib
import os
import re
import shutil
import sys
import time
from pathlib import Path
from uuid import uuid4

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from etlmanage import ControlDb, ReplayRefused, SourceError, UsageError, WorkFailed, job_instance
from tests.support import sql, wait_until
from tests.support.file_loads import load, names
from tests.support.loads import Boom, ledger, statuses
from tests.support.rows import create_table, numbers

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
def test_bad_arguments_name_the_cause(control_url, inbox):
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


def test_a_missing_folder_is_on_record_until_it_is_there(control_url, inbox):
    def recorded():
        return tuple(sql(control_url, "SELECT missing_folder, nearest_folder FROM etl_source")[0])

    (inbox / "orders" / "new").mkdir(parents=True)
    assert names(inbox / "order" / "new" / "*.csv") == []
    assert recorded() == (str(inbox / "order" / "new"), str(inbox / "orders" / "new"))
    assert names(inbox / "unmounted" / "a.csv") == []
    assert recorded() == (str(inbox / "unmounted"), None)
    assert names(inbox / "*" / "later" / "*.csv") == []
    assert recorded() == (None, None)


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("pattern", ["in/sub/*.csv", "in/**/*.csv", "in/*/a.csv"])
def test_a_closed_folder_stops_the_run(control_url, inbox, script, pattern):
    job = """
        import sys
        from etlmanage import job_instance
        with job_instance("look") as job:
            print(len(job.files("inbox", sys.argv[1], settle=0)))
    """
    # Root reads everything, unless it gives up these rights.
    rights = "-dac_override,-dac_read_search"
    plain_user = ["setpriv", "--bounding-set", rights, "--inh-caps", rights] * (os.getuid() == 0)
    command = (*plain_user, sys.executable, script.write(job), pattern)
    (inbox / "sub").mkdir()
    (inbox / "sub" / "a.csv").write_text("1")
    (inbox / "lost+found").mkdir(mode=0)
    (inbox / "sub").chmod(0)
    closed = script.command(*command)
    assert closed.wait() == 1
    assert re.search(r"SourceError: .*in/sub.*Permission denied", closed.output)
    (inbox / "sub").chmod(0o700)
    readable = script.command(*command)
    assert (readable.wait(), readable.lines) == (0, ["1"])
    (inbox / "lost+found").rmdir()


@pytest.mark.servers("sqlite")
def test_the_working_directory_and_home_are_no_patterns(control_url, tmp_path, monkeypatch):
    for folder in ("work [1]?", "home [2]"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{folder[:4]}.csv").write_text("1")
    monkeypatch.chdir(tmp_path / "work [1]?")
    monkeypatch.setenv("HOME", str(tmp_path / "home [2]"))
    assert names("*.csv") + names("~/*.csv") == ["work.csv", "home.csv"]


@pytest.mark.servers("sqlite")
def test_brackets_that_can_be_read_both_ways_stop_the_run(control_url, inbox):
    for folder in ("export [2025]", "export 2"):
        (inbox / folder).mkdir()
        (inbox / folder / f"{len(folder)}.csv").write_text("1")
    with pytest.raises(SourceError, match=r"export \[2025\].*export 2.*\[\[\]"):
        names(inbox / "export [2025]" / "*.csv")
    assert names(inbox / "export [[]2025]" / "*.csv") == ["13.csv"]
    assert names(inbox / "export [0-9]" / "*.csv") == ["8.csv"]


@pytest.mark.servers("sqlite")
def test_a_plan_can_be_counted_while_it_is_worked_on(control_url, inbox):
    for name in "abc":
        (inbox / name).write_text("1")
    left = []
    with job_instance("look") as job:
        plan = job.files("inbox", inbox / "*", settle=0)
        for file in plan:
            with file:
                left.append(len(plan))
    assert left == [2, 1, 0]


@pytest.mark.servers("sqlite")
def test_hard_links_are_one_file(target, inbox):
    (inbox / "b.csv").write_text("1")
    os.link(inbox / "b.csv", inbox / "c.csv")
    assert load(target, inbox / "*.csv") == ["b.csv"]
    os.link(inbox / "b.csv", inbox / "a.csv")
    assert load(target, inbox / "*.csv") == []
    (inbox / "b.csv").unlink()
    assert load(target, inbox / "*.csv") == []
    (inbox / "c.csv").write_text("1 2")
    with pytest.raises(SourceError, match="other content"):
        load(target, inbox / "*.csv")
    assert numbers(target) == [1]


@pytest.mark.servers("sqlite")
@pytest.mark.parametrize("move", [os.rename, shutil.copytree], ids=["rename", "other disk"])
def test_a_folder_that_moves_keeps_its_files_loaded(target, inbox, tmp_path, move):
    (inbox / "a.csv").write_text("1")
    load(target, inbox / "*.csv")
    move(inbox, tmp_path / "elsewhere")
    shutil.rmtree(inbox, ignore_errors=True)
    assert load(target, tmp_path / "elsewhere" / "*.csv") == []
    assert numbers(target) == [1]


def test_rotated_files_are_each_loaded_once(target, inbox):
    for day in range(4):
        for old, new in (("log.2", "log.3"), ("log.1", "log.2"), ("log", "log.1")):
            if (inbox / old).exists():
                (inbox / old).rename(inbox / new)
        (inbox / "log").write_text(str(day))
        with job_instance("load", target=target, tables=["loaded"]) as job:
            assert len(job.files("inbox", inbox / "log*", settle=0, on_change="new")) == 1
        assert load(target, inbox / "log*", on_change="new") == ["log"]
    (inbox / "log.3").write_text("4")
    assert load(target, inbox / "log*", on_change="new") == ["log.3"]
    assert load(target, inbox / "log*", on_change="new") == []
    assert numbers(target) == [0, 1, 2, 3, 4]


@pytest.mark.servers("sqlite")
def test_a_delivery_under_the_name_of_a_file_that_moved(target, inbox):
    pattern = inbox / "**" / "*.csv"
    (inbox / "done").mkdir()
    (inbox / "a.csv").write_text("1")
    load(target, pattern)
    (inbox / "a.csv").rename(inbox / "done" / "a.csv")
    (inbox / "a.csv").write_text("1")
    assert load(target, pattern) + load(target, pattern) == []
    (inbox / "a.csv").write_text("2")
    with pytest.raises(SourceError, match=r"done/a\.csv.*out of the pattern"):
        load(target, pattern, on_change="replace")
    (inbox / "done" / "a.csv").unlink()
    load(target, pattern, on_change="replace")
    assert numbers(target) == [2]


@pytest.mark.servers("sqlite")
def test_the_name_of_an_archived_file_may_be_taken_before_its_block_ends(target, inbox, tmp_path):
    def archive(file):
        file.path.rename(tmp_path / "archived")
        file.path.write_text("2")

    (inbox / "a.csv").write_text("1")
    load(target, inbox / "*.csv", on_change="new", during=archive)
    load(target, inbox / "*.csv", on_change="new")
    assert numbers(target) == [1, 2]


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
@pytest.mark.parametrize("left, error", [("", WorkFailed), ("\n", ReplayRefused)])
def test_a_file_that_is_replaced_by_nothing_keeps_its_rows(target, inbox, left, error):
    (inbox / "a.csv").write_text("1 2")
    load(target, inbox / "*.csv", on_change="replace")
    (inbox / "a.csv").write_text(left)
    for _ in range(2):
        with pytest.raises(error, match=r"etlmanage replay load --increment \d+ --allow-shrink"):
            load(target, inbox / "*.csv", on_change="replace")
        assert (numbers(target), statuses("load")) == ([1, 2], ["done"])
    ControlDb().replay("load", increment=ledger("load")[0]["id"], allow_shrink=True)
    load(target, inbox / "*.csv", on_change="replace")
    assert load(target, inbox / "*.csv", on_change="replace") == []
    assert numbers(target) == []


def test_an_empty_upload_is_refused_before_cleanup_and_blocks_no_other_file(target, inbox):
    cleaned = []
    options = {"on_change": "replace", "tables": (), "cleanup": cleaned.append}
    (inbox / "a.csv").write_text("1")
    load(target, inbox / "*.csv", **options)
    (inbox / "a.csv").write_text("")
    (inbox / "b.csv").write_text("2")
    with pytest.raises(WorkFailed, match="empty"):
        load(target, inbox / "*.csv", **options)
    assert (numbers(target), cleaned) == ([1, 2], [])


@pytest.mark.servers("sqlite")
def test_an_empty_upload_does_not_make_the_next_one_new(target, inbox):
    for content in ("1", "", "1"):
        (inbox / "a.csv").write_text(content)
        load(target, inbox / "*.csv", on_change="new")
    assert numbers(target) == [1]


@pytest.mark.parametrize("on_change", ["fail", "new", "replace"])
def test_a_placeholder_is_loaded_once_it_is_filled(target, inbox, on_change):
    options = {"on_change": on_change, "tables": ()}
    (inbox / "a.csv").touch()
    load(target, inbox / "*.csv", **options)
    (inbox / "a.csv").write_text("1")
    (inbox / "b.csv").write_text("2")
    assert load(target, inbox / "*.csv", **options) == ["a.csv", "b.csv"]
    assert load(target, inbox / "*.csv", **options) == []
    assert numbers(target) == [1, 2]


@pytest.mark.servers("sqlite")
def test_a_file_is_as_young_as_its_last_write_whatever_ctime_says(control_url, inbox, monkeypatch):
    def as_on_windows(real):
        def stat(path, **options):
            found = real(path, **options)
            if not str(path).endswith(".csv"):
                return found
            times = {name: getattr(found, name) for name in ("st_mtime", "st_mtime_ns")}
            created = {"st_ctime": LAST_YEAR, "st_ctime_ns": int(LAST_YEAR * 1e9)}
            return os.stat_result(tuple(found), times | created)

        return stat

    (inbox / "a.csv").write_text("1")
    monkeypatch.setattr(os, "stat", as_on_windows(os.stat))
    monkeypatch.setattr(os, "lstat", as_on_windows(os.lstat))
    assert names(inbox / "*.csv", settle="1h") == []
