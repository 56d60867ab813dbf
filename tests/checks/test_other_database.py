"""The finding `other_database`, and the right set-ups that resemble it."""

import os
import shutil
from pathlib import Path

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, LedgerMismatch, SourceError, subscribe
from etlmanage.db import close_all
from tests.support import MariaDb, engine, sql
from tests.support.days import follow
from tests.support.history import ok
from tests.support.orders import create_copy, create_source, kinds
from tests.support.servers import free_port

pytest_plugins = ["tests.support.orders", "tests.support.release"]
on_sources = pytest.mark.servers("sqlite", "postgresql", "mariadb")


def accept(*which):
    return ok("accept", *which, "--reason", "it is right")


@on_sources
def test_a_run_on_another_source_stops_until_it_is_pointed_back_or_accepted(orders, new_database):
    other, heard = orders.at(source=create_source(new_database())), []
    other.add(35)
    orders.load()
    unsubscribe = subscribe(heard.append)
    for _ in range(2):
        with pytest.raises(SourceError, match="is another database"):
            other.load()
    unsubscribe()
    assert [one.status for one in heard if one.kind == "finding"] == kinds() == ["other_database"]
    assert (orders.load(), kinds()) == ([], [])
    other.load(work_item="shard 2")
    os.environ["ETLMANAGE_URL"] = new_database()
    ControlDb().reconcile("orders", orders.target)
    with pytest.raises(SourceError, match="is another database"):
        other.load()
    assert "Accepted other_database" in accept("--all")
    assert other.load() == [22]
    with pytest.raises(SourceError, match="is another database"):
        orders.load()
    assert orders.load(plan={"recount": False, "db": other.source}) == []


def clone(server, url, new_database, tmp_path):
    close_all()
    url = sa.make_url(url)
    if url.get_backend_name() in ("sqlite", "duckdb"):
        return str(url.set(database=str(shutil.copy(url.database, tmp_path / "clone.db"))))
    copy, tables = new_database(), sa.MetaData()
    tables.reflect(engine(url))
    tables.create_all(engine(copy))
    for table in tables.sorted_tables:
        if rows := [row._asdict() for row in sql(url, table.select())]:
            sql(copy, table.insert().values(rows))
    return copy


@pytest.mark.servers("sqlite", "postgresql", "mariadb", "duckdb")
def test_a_run_on_a_copy_of_the_warehouse_stops_and_the_real_job_goes_on(
    orders, server, new_database, tmp_path
):
    orders.load()
    copy = orders.at(target=clone(server, orders.target, new_database, tmp_path))
    orders.add(25)
    with pytest.raises(LedgerMismatch, match="such as a copy"):
        copy.load()
    assert kinds() == ["other_database"]
    assert (orders.load(), kinds()) == ([22], [])
    ControlDb().reconcile("orders", copy.target)  # it has moved there after all
    assert copy.load() == [22]


@pytest.mark.servers("postgresql")
def test_a_pooler_another_role_and_a_failover_in_place_raise_nothing(
    orders, server, pgbouncer, backups
):
    orders.load()
    restore = backups.take(orders.source)
    pooled = orders.at(
        source=pgbouncer.through(orders.source), target=pgbouncer.through(orders.target)
    )
    reader = orders.at(source=server.new_role(orders.source, "SELECT"))
    for number, one in enumerate((pooled, reader), 22):
        orders.add(number)
        assert one.load() == [number]
    restore()
    orders.add(22, 23)
    forget_how_they_described_themselves()
    assert (orders.load(), pooled.load(), kinds()) == ([], [], [])


def forget_how_they_described_themselves():
    """As if another server now answered at each address."""
    for table in ("etl_job", "etl_source"):
        sql(
            os.environ["ETLMANAGE_URL"],
            f"UPDATE {table} SET places = replace(places, '], \"', '], \"old')",
        )


@pytest.mark.each_server
@pytest.mark.servers("sqlite", "mariadb")
def test_a_tunnel_and_a_file_that_was_moved_raise_nothing(orders, server, tmp_path):
    def elsewhere(url):
        if server.name == "mariadb":
            return url.replace("127.0.0.1", "localhost")
        path = sa.make_url(url).database
        os.link(path, f"{path}.moved")
        return f"{url}.moved"

    orders.load()
    close_all()
    assert orders.at(source=elsewhere(orders.source), target=elsewhere(orders.target)).load() == []


def fetched(url, folder):
    """As a download leaves it: a copy in a new folder, with nothing at the old path."""
    close_all()
    url = sa.make_url(url)
    folder.mkdir()
    for path in Path(url.database).parent.glob(Path(url.database).name + "*"):
        shutil.copy(path, folder)
        path.rename(folder / f"kept-{path.name}")  # so that no later file gets its inode
    return str(url.set(database=str(folder / Path(url.database).name)))


@pytest.mark.servers("sqlite", "duckdb")
def test_a_target_file_whose_old_path_is_gone_has_moved_and_its_receipts_decide(orders, tmp_path):
    orders.load()
    close_all()
    outdated = shutil.copy(sa.make_url(orders.target).database, tmp_path / "outdated.db")
    for n in (22, 23):
        orders = orders.at(target=fetched(orders.target, tmp_path / str(n)))
        orders.add(n)
        assert (orders.load(), kinds()) == ([n], [])
    assert orders.copied() == [1, 11, 21, 22, 23]
    fetched(orders.target, tmp_path / "away")
    with pytest.raises(LedgerMismatch, match="restored, emptied or swapped"):
        orders.at(target=str(sa.make_url(orders.target).set(database=str(outdated)))).load()


@pytest.mark.servers("sqlite")
def test_one_accept_lets_a_source_file_move_for_good(orders, server, new_database, tmp_path):
    orders.load()
    orders = orders.at(source=fetched(orders.source, tmp_path / "first"))
    with pytest.raises(SourceError, match="also covers each later file") as stop:
        orders.load()
    follow(stop.value, "accept")
    for n in (22, 23):
        orders = orders.at(source=fetched(orders.source, tmp_path / str(n)))
        orders.add(n)
        assert (orders.load(), orders.load(), kinds()) == ([n], [], [])
    with pytest.raises(SourceError, match="is another database"):
        orders.at(source=clone(server, orders.source, new_database, tmp_path)).load()


@pytest.mark.servers("sqlite")
def test_a_server_that_is_restarted_on_another_port_raises_nothing(orders):
    with MariaDb() as own:
        orders = orders.at(source=create_source(own.new_database()), target=own.new_database())
        create_copy(orders.target)
        orders.add(1)
        orders.load()
        own.stop()
        old, own.port = f":{own.port}/", free_port()
        own.start()
        source, target = (
            url.replace(old, f":{own.port}/") for url in (orders.source, orders.target)
        )
        orders = orders.at(source=source, target=target)
        orders.add(2)
        assert (orders.load(), orders.copied(), kinds()) == ([2], [1, 2], [])
        close_all()


@pytest.mark.servers("sqlite")
def test_the_message_names_the_old_source_or_does_without_it(orders, new_database):
    other = orders.at(source=create_source(new_database()))
    orders.load()
    with pytest.raises(SourceError, match=f"another database than {orders.source}"):
        other.load()
    os.environ["ETLMANAGE_URL"] = new_database()
    ControlDb().reconcile("orders", orders.target)
    with pytest.raises(SourceError, match="another database than the one that was loaded"):
        other.load()


BY_THE_SECOND_RELEASE = """
    import sys
    from etlmanage import job_instance
    source, target = sys.argv[1:]
    with job_instance("orders", target=target, tables=["copy"]) as job:
        for w in job.offset_windows("orders", db=source, column="orders.n", start=0, size=10):
            with w:
                w.write("copy", w.read())
"""


@pytest.mark.each_server
@pytest.mark.empty_control
@pytest.mark.servers("sqlite", "mariadb")
def test_what_the_second_release_stored_stops_no_moved_file_and_no_tunnel(
    orders, server, second_release, tmp_path
):
    second_release.run(BY_THE_SECOND_RELEASE, orders.source, orders.target)
    if server.name == "sqlite":
        orders = orders.at(target=fetched(orders.target, tmp_path / "new"))
    else:
        source, target = (
            url.replace("127.0.0.1", "localhost") for url in (orders.source, orders.target)
        )
        orders = orders.at(source=source, target=target)
    orders.add(22)
    assert (orders.load(), kinds()) == ([22], [])
