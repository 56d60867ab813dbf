"""A mirror whose source has lost a table, a column or most rows, or whose copy was edited."""

import shutil

from tests.support import cli, sql
from tests.support.mirrors import series
from tests.support.scenes import ALL, Scenes, Way

scenes = Scenes()


def mirrored(site, job):
    job.mirror(site.source, {"o": "s"})


def start(site):
    sql(site.target, "DROP TABLE o")
    site.script, site.consumer = mirrored, {}
    site.options["tables"] = []
    site.tick()


@scenes.add(
    "table_gone",
    Way(
        None,
        [*ALL, 5],
        15,
        says="If it comes back",
        before=lambda site: (sql(site.source, "ALTER TABLE away RENAME TO s"), site.add(5)),
    ),
    Way("accept", ALL, 10, says="gone for good"),
)
def a_dropped_table(site):
    start(site)
    sql(site.source, "ALTER TABLE s RENAME TO away")
    site.tick()


@scenes.add(
    "source_changed",
    Way(
        None,
        ALL,
        10,
        says="Drop it there",
        before=lambda site: sql(site.target, "ALTER TABLE o DROP COLUMN who"),
    ),
    Way("accept", ALL, 10, says="to leave it"),
)
def a_mirror_that_lost_a_column(site):
    start(site)
    sql(site.source, "ALTER TABLE s DROP COLUMN who")
    site.tick()


def fill(site):
    sql(site.source, f"INSERT INTO s (id, v) SELECT i, 1 FROM {series(200, start=5)}")


@scenes.add(
    "mass_delete",
    Way(None, [1] * 200 + [*ALL], 210, says="filled anew", before=fill),
    Way("accept", ALL, 10, says="If the rows are to go"),
)
def a_mirror_whose_source_shrank(site):
    fill(site)
    start(site)
    sql(site.source, "DELETE FROM s WHERE id > 4")
    site.tick()


@scenes.add("target_changed", Way("replay --all", ALL, 10))
def an_edited_mirror(site):
    start(site)
    sql(site.target, "UPDATE o SET v = 9 WHERE id = 1")
    assert cli("verify", "copy").exit_code == 0
    site.tick()


@scenes.add(
    "other_database",
    Way(None, ALL, 10, says="back", before=lambda site: setattr(site, "source", site.kept["url"])),
    Way("accept", [*ALL, 5], 15),
)
def a_mirror_of_another_database(site):
    start(site)
    site.kept["url"] = site.source
    shutil.copy(site.source.removeprefix("sqlite:///"), site.folder / "copy.db")
    site.source = f"sqlite:///{site.folder}/copy.db"
    site.add(5)
    site.tick()


@scenes.add(
    "increments",
    Way(
        None,
        [*ALL, 5],
        15,
        says="The next run tries again",
        before=lambda site: sql(site.target, "DROP TRIGGER refuse"),
    ),
)
def a_mirror_that_failed(site):
    start(site)
    sql(
        site.target, "CREATE TRIGGER refuse BEFORE INSERT ON o BEGIN SELECT raise(ABORT, 'no'); END"
    )
    site.add(5)
    site.tick()
