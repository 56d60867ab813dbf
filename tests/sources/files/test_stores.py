"""Files on the local disk, SFTP, FTP and S3, against real servers."""

import json
import os
import threading
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime, timezone
from functools import partial
from gzip import compress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import get_context

import fsspec
import pytest

from etlmanage import ControlDb, SourceError, UsageError, job_instance
from etlmanage.ledger.schema.tables import sighting
from tests.support import sql, wait_until
from tests.support.file_loads import load, names
from tests.support.file_servers import HOST, PASSWORD, USER, Disk, Ftp, Sftp
from tests.support.loads import Boom, ledger, statuses
from tests.support.rows import numbers, put

pytest_plugins = ["tests.support.release"]
pytestmark = pytest.mark.servers("sqlite")
on_each_database = pytest.mark.servers("sqlite", "postgresql", "mariadb")

LAST_YEAR = time.time() - 365 * 24 * 3600
SERVERS = {
    "disk": Disk,
    "sftp": Sftp,
    "ftp": Ftp,
    "old ftp": partial(Ftp, without=("MLSD", "MLST")),
    "timeless ftp": partial(Ftp, without=("MLSD", "MLST", "MDTM")),
}
LOGINS = ("sftp", "ftp", "old ftp")
FOLDERS = ("disk", *LOGINS)
ALL = (*FOLDERS, "s3")


def on(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


@pytest.fixture
def store(request, tmp_path):
    if request.param == "s3":
        made = request.getfixturevalue("moto").bucket()
    else:
        made = SERVERS[request.param](tmp_path / "served")
    with made:
        yield made


def write_old(store, path, text):
    store.write(path, text)
    if hasattr(store, "root"):
        os.utime(store.root / path, (LAST_YEAR, LAST_YEAR))


@pytest.mark.each_server
@on(*LOGINS)
@pytest.mark.parametrize("fault", ["closed", "dropping"])
def test_a_listing_that_fails_stops_the_run_and_the_next_connects_anew(target, store, fault):
    store.write("in/a.csv", "1")
    store.write("in/sub/b.csv", "2")
    for folder in ("in", "in/sub"):
        setattr(store, fault, {folder})
        with pytest.raises(SourceError, match=f"/{folder}/ cannot be listed") as caught:
            load(target, f"{store.url}/in/**/*.csv")
        assert PASSWORD not in str(caught.value)
    setattr(store, fault, set())
    load(target, f"{store.url}/in/**/*.csv")
    assert numbers(target) == [1, 2]


@on(*LOGINS)
def test_a_missing_folder_or_a_wrong_password_stops_the_run(control_url, store):
    for pattern in ("nowhere/*.csv", "in/no/where/**", "nowhere/a.csv"):
        with pytest.raises(SourceError, match="is not there"):
            names(f"{store.url}/{pattern}")
    store.write("in/sub/other.txt", "1")
    for pattern in ("in/*.csv", "in/a.csv", "in/*/later/*.csv", "in/*/a.csv"):
        assert names(f"{store.url}/{pattern}") == []
    with pytest.raises(UsageError, match="is a folder"):
        names(f"{store.url}/in")
    with pytest.raises(SourceError, match="cannot be listed") as caught:
        names(f"{store.url.replace(PASSWORD, 'hunter/22#')}/in/*.csv")
    assert "hunter" not in str(caught.value)


@on("s3")
def test_a_missing_bucket_stops_the_run_and_an_empty_prefix_does_not(control_url, store):
    for pattern in ("*.csv", "in/*.csv", "in/**/*.csv", "in/a*.csv", "in/a.csv"):
        assert names(f"{store.url}/{pattern}") == []
        with pytest.raises(SourceError, match="is not there"):
            names(f"{store.url}-not/{pattern}")
    with pytest.raises(UsageError, match="configuration") as caught:
        names(f"s3://key:hunter22@{store.name}/*.csv")
    assert "hunter22" not in str(caught.value)


@on("s3")
def test_a_listing_of_several_pages(control_url, store):
    def two_to_a_page(params, **_):
        params["MaxKeys"] = 2

    for name in ("a", "b", "c/d", "c/e", "f"):
        store.write(f"in/{name}", "1")
    with job_instance("look") as job:
        for pattern, count in (("in/*", 3), ("in/**", 5)):
            plan = job.files("inbox", f"{store.url}/{pattern}", settle=0)
            events = plan.__inner__().source._store._filesystem.s3.meta.events
            events.register("provide-client-params.s3.ListObjectsV2", two_to_a_page)
            assert len(plan) == count


@on("s3")
def test_an_s3fs_that_drops_the_last_slash_of_a_folder(control_url, store, monkeypatch):
    s3fs = fsspec.get_filesystem_class("s3")
    split = s3fs.split_path
    for path in ("top.csv", "in/a.csv", "in/sub/b.csv", "inside/c.csv"):
        store.write(path, path)
    # As 2025.12 and 2026.1 do.
    monkeypatch.setattr(s3fs, "split_path", lambda self, path: split(self, path.rstrip("/")))
    assert names(f"{store.url}/*.csv") == ["top.csv"]
    assert names(f"{store.url}/in/*.csv") == ["a.csv"]
    assert names(f"{store.url}/in/**/*.csv") == ["b.csv"]


@on("s3")
def test_folder_markers_are_left_out(control_url, store):
    for marker in ("in/", "in/sub/", "in/sub", "in/empty/", "in/old_$folder$"):
        store.write(marker, "")
    store.write("in/empty.csv", "")
    store.write("in/sub/a.csv", "1")
    store.write("in/sub//b.csv", "1")
    assert names(f"{store.url}/in/*") == ["empty.csv"]
    assert names(f"{store.url}/in/**") == ["b.csv", "a.csv"]


@pytest.mark.each_server
@on(*ALL)
def test_odd_names_of_files_and_folders(target, store):
    odd = ["what?", "a#b", "100%41", " a  b", "x[1]", "ä;b", "a*"]
    for n, name in enumerate(odd):
        store.write(f"in/export [2025] #1?%20/{name}/{name}.csv", str(n))
    assert load(target, f"{store.url}/in/export [2025] #1?%20/*/x[1].csv") == ["x[1].csv"]
    assert load(target, f"{store.url}/in/*/*/wh?t?.csv") == ["what?.csv"]
    load(target, f"{store.url}/in/export [2025]*/**/*.csv")
    assert load(target, f"{store.url}/in/**") == []
    assert numbers(target) == list(range(len(odd)))


@on(*FOLDERS)
def test_a_file_is_loaded_once_whatever_links_lead_to_it(target, store):
    inbox, pattern = store.root / "in", f"{store.url}/in/**/*.csv"
    store.write("elsewhere/far.csv", "1")
    store.write("more/b.csv", "2")
    (inbox / "near.csv").symlink_to("../elsewhere/far.csv")
    (inbox / "more").symlink_to("../more")
    (inbox / "loop").symlink_to(".")
    (inbox / "dangling.csv").symlink_to("nothing")
    for day in (3, 4, 5):
        store.write(f"in/day-{day}/rows.csv", str(day))
        for link, to in (("current.csv", f"day-{day}/rows.csv"), ("current", f"day-{day}")):
            (inbox / link).unlink(missing_ok=True)
            (inbox / link).symlink_to(to)
        load(target, pattern)
        assert numbers(target) == list(range(1, day + 1))
    assert load(target, pattern) == []


@on("sftp", "ftp", "old ftp")
def test_settle_goes_by_the_time_that_the_server_gives(control_url, store):
    write_old(store, "in/old.csv", "1")
    store.write("in/young.csv", "2")
    assert names(f"{store.url}/in/*.csv", settle="1h") == ["old.csv"]


def let_time_pass(control_url):
    long_ago = datetime.fromtimestamp(LAST_YEAR, timezone.utc)
    sql(control_url, sighting.update().values(first_seen_at=long_ago))


def write_aged(store, path, text, seconds):
    store.write(path, text)
    os.utime(store.root / path, (time.time() - seconds,) * 2)


@pytest.mark.each_server
@on("ftp", "old ftp")
@pytest.mark.parametrize("hours_east", [-12, -3.5, 0, 5.75, 14])
def test_a_fresh_file_settles_in_any_zone_of_an_ftp_server(control_url, store, hours_east):
    store.hours_east = hours_east
    run = partial(names, f"{store.url}/in/*.csv", settle="5m")
    write_old(store, "in/old.csv", "0")
    store.write("in/growing.csv", "1")
    store.write("in/still.csv", "2")
    write_aged(store, "in/clock ahead.csv", "3", -30)
    assert run() + run() == ["old.csv"]
    let_time_pass(control_url)
    store.write("in/growing.csv", "1 4")
    assert run() + run() == ["clock ahead.csv", "still.csv"]
    let_time_pass(control_url)
    assert run() + run() == ["growing.csv"]


@on("ftp")
@pytest.mark.parametrize("hours_east", [-5, 0])
def test_a_file_that_is_old_in_every_zone_needs_no_second_run(control_url, store, hours_east):
    store.hours_east = hours_east
    write_aged(store, "in/a.csv", "1", 600)
    assert names(f"{store.url}/in/*.csv", settle="1m") == ["a.csv"]


@on_each_database
@on("timeless ftp")
def test_a_file_of_unknown_age_settles_once_it_has_been_seen_unchanged(control_url, target, store):
    run = partial(load, target, f"{store.url}/in/*.csv", settle="1h", on_change="replace")
    store.write("in/a.csv", "1 0")
    store.write("in/temporary.csv", "9")
    with job_instance("load", target=target, tables=["loaded"]) as job:
        assert not job.files("inbox", f"{store.url}/in/*.csv", settle="1h")
    assert len(sql(control_url, "SELECT * FROM etl_sighting")) == 2
    store.remove("in/temporary.csv")
    for content in ("1 2", "3 4"):
        let_time_pass(control_url)
        store.write("in/a.csv", content)
        assert run() + run() == []
        let_time_pass(control_url)
        assert run() + run() == ["a.csv"]
        assert sql(control_url, "SELECT * FROM etl_sighting") == []
    assert numbers(target) == [3, 4]


def load_one(file):
    with file.open("r") as text:
        put(file, map(int, text.read().split()))


@on("sftp", "ftp")
def test_map_finishes_with_threads_and_with_processes(target, store):
    def run(executor=None):
        with job_instance("load", target=target, tables=["loaded"]) as job:
            job.map(load_one, job.files("in", f"{store.url}/in/*", settle=0), executor=executor)

    for n in range(8):
        store.write(f"in/{n}.csv", f"{n}{' ' * 200_000}")
    run()
    store.write("in/8.csv", "8")
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        run(pool)
    assert numbers(target) == list(range(9))


@on("s3")
def test_threads_share_a_bucket(target, store):
    for n in range(4):
        store.write(f"in/{n}.csv", str(n))
    with job_instance("load", target=target, tables=["loaded"]) as job:
        job.map(load_one, job.files("in", f"{store.url}/in/*", settle=0))
    assert numbers(target) == list(range(4))


@on("sftp", "ftp")
def test_connections_end_with_the_plan_and_survive_the_servers_timeout(target, store):
    store.write("in/a.csv", "1 2 3")
    store.write("in/b.csv", "4")
    load(target, f"{store.url}/in/*.csv", during=lambda _: store.hang_up())
    assert numbers(target) == [1, 2, 3, 4]
    with job_instance("look") as job:
        plan = job.files("inbox", f"{store.url}/in/*.csv", settle=0)
        for file in plan:
            with file:
                pass
        wait_until(lambda: not store.connections)


@on("sftp", "ftp")
def test_the_path_is_a_url_that_opens_and_the_password_is_nowhere(control_url, store):
    (store.root / "in" / "a b.gz").write_bytes(compress(b"1 2"))
    with job_instance("look") as job:
        plan = job.files("inbox", f"{store.url}/in/*", settle=0)
        url = f"{store.scheme}://{USER}@{HOST}:{store.port}/in/a b.gz"
        assert [one.path for one in plan.pending] == [url]
        for file in plan:
            with file, file.open("r", compression="infer") as text:
                assert (file.path, text.read()) == (url, "1 2")
    with fsspec.open(url, password=PASSWORD, skip_instance_cache=True, compression="gzip") as raw:
        assert raw.read() == b"1 2"
    for table in ("etl_increment", "etl_source", "etl_instance"):
        assert PASSWORD not in str(sql(control_url, f"SELECT * FROM {table}"))


@pytest.mark.each_server
@on(*ALL)
@pytest.mark.parametrize("written", ["1 2 3", "1"])
def test_a_file_that_changed_and_was_archived_is_not_done(target, store, written):
    def archive(file):
        store.write("in/a.csv", written)
        store.move("in/a.csv", "archive/a.csv")

    store.write("in/a.csv", "1 2")
    with pytest.raises(SourceError, match=r"while it was read.*Put it back"):
        load(target, f"{store.url}/in/*.csv", during=archive)
    assert (numbers(target), statuses("load")) == ([], ["failed"])
    store.move("archive/a.csv", "in/a.csv")
    load(target, f"{store.url}/in/*.csv")
    assert numbers(target) == [int(word) for word in written.split()]


@on("sftp")
def test_a_file_that_is_archived_after_its_connection_was_lost_is_not_done(target, store):
    def archive(file):
        store.hang_up()
        store.write("in/a.csv", "1 2 3")
        store.move("in/a.csv", "archive/a.csv")

    store.write("in/a.csv", "1 2")
    with pytest.raises(SourceError, match="after its block"):
        load(target, f"{store.url}/in/*.csv", during=archive)
    assert numbers(target) == []


@on("disk", "sftp", "ftp", "s3")
def test_a_file_that_is_gone_can_be_skipped_or_retracted(target, store):
    pattern = f"{store.url}/in/*.csv"
    store.write("in/a.csv", "1")
    load(target, pattern)
    store.remove("in/a.csv")
    ControlDb().retract("load", increment=ledger("load")[0]["id"])
    store.write("in/bad.csv", "?")
    with job_instance("load", target=target, tables=["loaded"]) as job:
        for file in job.files("inbox", pattern, settle=0):
            with file:
                store.move("in/bad.csv", "rejected/bad.csv")
                file.skip("no numbers")
    assert (numbers(target), statuses("load")) == ([], ["skipped"] * 2)


@on("ftp", "s3")
def test_a_file_that_changed_before_it_was_opened_and_archived_is_not_done(control_url, store):
    store.write("in/a.csv", "1 2")
    with pytest.raises(SourceError, match="changed while"), job_instance("look") as job:
        for file in job.files("inbox", f"{store.url}/in/*.csv", settle=0):
            with file:
                store.write("in/a.csv", "1 2 3")
                with file.open() as stream:
                    stream.read()
                store.move("in/a.csv", "archive/a.csv")


@on("disk", "sftp", "ftp", "s3")
def test_a_file_that_has_only_moved_is_not_loaded_again(target, store):
    pattern = f"{store.url}/in/**/*.csv"
    write_old(store, "in/a.csv", "1")
    write_old(store, "in/b.csv", "1")
    for name in load(target, pattern):
        store.move(f"in/{name}", f"in/done/{name}")
    with job_instance("load", target=target, tables=["loaded"]) as job:
        assert len(job.files("inbox", pattern, settle=0)) == 0
    assert load(target, pattern) == []
    write_old(store, "in/done/copies/a.csv", "1")
    assert load(target, pattern) == ["a.csv"]

    store.move("in/done/b.csv", "in/done/2025/b.csv")
    ControlDb().replay("load", increment=sorted(row["id"] for row in ledger("load"))[1])
    assert load(target, pattern) == ["b.csv"]
    assert (numbers(target), statuses("load")) == ([1, 1, 1], ["done"] * 3)


@on("disk", "sftp")
def test_an_unchanged_file_may_be_archived_inside_its_block(target, store):
    store.write("in/a.csv", "1")
    pattern = f"{store.url}/in/**/*.csv"
    load(target, pattern, during=lambda _: store.move("in/a.csv", "in/done/a.csv"))
    assert (load(target, pattern), numbers(target)) == ([], [1])


@on(*FOLDERS)
def test_a_file_that_moves_sideways_under_another_name(control_url, store):
    write_old(store, "in/new/a.csv", "1")
    assert names(f"{store.url}/in/**") == ["a.csv"]
    store.move("in/new/a.csv", "in/old/a.csv.done")
    assert names(f"{store.url}/in/**") == []


@on("disk", "ftp")
@pytest.mark.parametrize("written", ["1 2 3", "1"])
def test_a_file_that_moved_down_and_changed_is_a_changed_file(target, store, written):
    store.write("in/a.csv", "1 2")
    load(target, f"{store.url}/in/**")
    store.move("in/a.csv", "in/done/2025/a.csv")
    store.write("in/done/2025/a.csv", written)
    with pytest.raises(SourceError, match=r"done/2025/a\.csv has other content"):
        load(target, f"{store.url}/in/**")
    load(target, f"{store.url}/in/**", on_change="replace")
    assert numbers(target) == [int(word) for word in written.split()]


@on("sftp", "old ftp", "s3")
def test_without_an_inode_a_file_that_grew_and_moved_down_is_known_by_its_start(target, store):
    pattern = f"{store.url}/in/**"
    store.write("in/a.csv", "1 2")
    load(target, pattern)
    store.write("in/copy/a.csv", "1 2 4")
    assert load(target, pattern) == ["a.csv"]
    store.write("in/a.csv", "1 2 3")
    store.move("in/a.csv", "in/done/a.csv")
    store.write("in/another/a.csv", "5 6 7")
    with pytest.raises(SourceError, match=r"done/a\.csv has other content"):
        load(target, pattern)
    load(target, pattern, on_change="replace")
    assert (load(target, pattern), numbers(target)) == ([], [1, 1, 2, 2, 3, 4, 5, 6, 7])


@on("sftp", "old ftp")
def test_a_moved_file_is_known_though_its_successor_has_its_size_and_time(target, store):
    for day in "123":
        write_old(store, "in/a.csv", day)
        load(target, f"{store.url}/in/**", on_change="new")
        store.move("in/a.csv", "in/done/a.csv")
    assert numbers(target) == [1, 2, 3]


@on("disk", "sftp")
def test_equal_files_under_two_patterns_of_one_source_are_each_loaded(control_url, store):
    for shop in ("north", "south"):
        write_old(store, f"in/{shop}/sales.csv", "1")
    for shop in ("north", "south"):
        assert names(f"{store.url}/in/{shop}/*") == ["sales.csv"]
        store.remove(f"in/{shop}/sales.csv")


@on(*ALL)
def test_equal_files_are_each_loaded_though_the_first_is_deleted(target, store):
    for shop in ("north", "south"):
        write_old(store, f"in/{shop}/sales.csv", "1")
    with job_instance("load", target=target, tables=["loaded"]) as job:
        with next(iter(job.files("inbox", f"{store.url}/in/**", settle=0))) as file:
            load_one(file)
    store.remove("in/north/sales.csv")
    load(target, f"{store.url}/in/**")
    assert numbers(target) == [1, 1]


@on("disk", "sftp")
def test_an_unfinished_file_is_followed_to_where_it_was_moved(target, store):
    def fail_at_the_second_chunk(file):
        if file.position:
            store.move("in/a.csv", "in/done/a.csv")
            raise Boom

    store.write("in/a.csv", "1 2 3")
    with pytest.raises(Boom):
        load(target, f"{store.url}/in/**", during=fail_at_the_second_chunk)
    assert load(target, f"{store.url}/in/**") == ["a.csv"]
    assert (numbers(target), statuses("load")) == ([1, 2, 3], ["done"])


@on("disk")
def test_a_web_server_that_fails_stops_the_run(control_url, store):
    broken = set()

    class Pages(SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(503) if self.path in broken else super().send_head()

    store.write("in/sub/a.csv", "1")
    with ThreadingHTTPServer((HOST, 0), partial(Pages, directory=store.root)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://{HOST}:{server.server_port}"
            for path, pattern in (("/in/sub/", "/in/**/*.csv"), ("/in/sub/a.csv",) * 2):
                broken.add(path)
                with pytest.raises(SourceError, match="503"):
                    names(url + pattern)
                broken.clear()
            assert names(f"{url}/in/later.csv") == []
            assert names(f"{url}/in/**/*.csv") == ["a.csv"]
            assert names(f"{url}/in/sub/a.csv?download=a/b") == ["b"]
            with pytest.raises(UsageError, match="holds a secret"):
                names(url.replace("://", "://me:hunter22@") + "/in/*.csv")
        finally:
            server.shutdown()


@on("s3")
def test_chained_urls(target, store, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("sub/a.csv", "1")
    store.write("in/b.csv", "2")
    for _ in range(2):
        load(target, f"zip://**/*.csv::{tmp_path}/all.zip")
        load(target, f"simplecache::{store.url}/in/*.csv")
        load(target, f"simplecache::{store.url}/later/*.csv")
    assert numbers(target) == [1, 2]


@on("s3")
def test_a_cache_does_not_hide_new_content(target, store, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "filecache", {"cache_storage": str(tmp_path / "cache")})
    for content in "12":
        store.write("in/latest.csv", content)
        load(target, f"filecache::{store.url}/in/*.csv", on_change="new")
    assert numbers(target) == [1, 2]


@on("ftp")
def test_a_cache_does_not_hide_a_listing_that_fails(control_url, store):
    store.closed = {"in"}
    with pytest.raises(SourceError, match="cannot be listed"):
        names(f"simplecache::{store.url}/in/*.csv")


@pytest.mark.parametrize(
    ("store", "cache"),
    [
        *((kind, "") for kind in ("disk", "sftp", "ftp", "s3")),
        ("sftp", "filecache::"),
        ("s3", "simplecache::"),
        ("ftp", "simplecache::"),
    ],
    indirect=["store"],
)
def test_what_the_first_release_loaded_stays_loaded(target, store, cache, release):
    job = """
        import json, sys
        import etlmanage, fsspec, sqlalchemy as sa
        fsspec.config.conf.update(json.loads(sys.argv[3]))
        with etlmanage.job_instance("load", target=sys.argv[1], tables=["loaded"]) as job:
            for file in job.files("inbox", sys.argv[2], settle=0):
                with file, file.open("r") as text:
                    row = {"n": int(text.read()), "id": file.id}
                    file.connection.execute(sa.text("INSERT INTO loaded VALUES (:n, :id)"), row)
                    assert row["n"] < 3
    """
    pattern = f"{cache}{store.url}/in/**/*.csv"
    for n, name in enumerate(["a 100%", "b", "c"], 1):
        store.write(f"in/{name}.csv", str(n))
    settings = json.dumps(fsspec.config.conf)
    old = release.run(job, target, pattern, settings, check=False)
    assert numbers(target) == [1, 2], old.output

    store.move("in/b.csv", "in/done/b.csv")
    assert load(target, pattern) + load(target, pattern) == ["c.csv"]
    ControlDb().replay("load", increment=min(row["id"] for row in ledger("load")))
    assert load(target, pattern) == ["a 100%.csv"]
    assert (numbers(target), statuses("load")) == ([1, 2, 3], ["done"] * 3)
    store.write("in/a 100%.csv", "4")
    with pytest.raises(SourceError, match="other content"):
        load(target, pattern)
