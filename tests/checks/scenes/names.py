"""A job that meets another job, work item or database."""

import shutil
from pathlib import Path

import sqlalchemy as sa

from etlmanage import ControlDb
from etlmanage.db import close_all
from tests.support.days import Days
from tests.support.scenes import (
    ALL,
    EITHER,
    ITEM,
    KEYS,
    Scenes,
    Way,
    copy_days,
    copy_files,
    in_step,
)

scenes = Scenes()
TWICE = sorted(ALL * 2)
SEPARATE = "If they are separate work and share no row"


def change(**options):
    return lambda site: site.options.update(options)


def load_then(site, **options):
    site.tick()
    site.options.update(options)
    site.tick()


@scenes.add("already_loaded", Way("rename", ALL), Way("accept", TWICE, says=SEPARATE))
def job_renamed(site):
    load_then(site, name="new name")


@scenes.add(
    "already_loaded",
    Way("rename", ALL),
    Way("accept", ALL, left=["failed", "increments"], says=SEPARATE),
    keys=KEYS,
)
def job_with_keys_renamed(site):
    load_then(site, name="new name")


@scenes.add(
    "already_loaded",
    Way("rename", ALL, left=["source_changed"], says="If it was renamed"),
    Way("accept", [*ALL, 9], says=SEPARATE),
    keys=EITHER,
)
def another_job_for_other_rows(site):
    site.add(9, who="fr")
    site.run(job={"name": "german", "work_item": ITEM}, where="who = 'de'")
    site.plan = {"where": "who = 'fr'"}
    site.tick()


@scenes.add("already_loaded", Way("rename", ALL), Way("accept", TWICE, says=SEPARATE))
def job_of_files_renamed(site):
    site.script = copy_files
    site.put_files()
    load_then(site, name="new name")


@scenes.add("already_loaded", Way("rename", ALL, 10), Way("accept", TWICE, 20, says=SEPARATE))
def work_item_added(site):
    site.options, site.consumer = {}, {}
    load_then(site, work_item=ITEM)


@scenes.add("already_loaded", Way("rename", ALL, 10), Way("accept", TWICE, 20, says=SEPARATE))
def work_item_dropped(site):
    site.consumer = {}
    load_then(site, work_item=None)


@scenes.add(
    "already_loaded",
    Way("retire", ALL, says="spell it as before", before=change(work_item=ITEM)),
    Way("rename", ALL),
    Way("accept", TWICE, says=SEPARATE),
)
def work_item_misspelled(site):
    load_then(site, work_item=ITEM.upper())


@scenes.add(
    "already_loaded",
    Way(None, ALL, 10, before=lambda site: site.plan.clear()),  # the old name is put back
    Way("rename", ALL, 10),
    Way("accept", TWICE, 20, says=SEPARATE),
)
def source_renamed(site):
    site.consumer = {}
    site.tick()
    site.plan = {"name": "the days", "column": "s.at"}
    site.tick()


@scenes.add("already_loaded", Way("rename", ALL), Way("accept", TWICE, says=SEPARATE))
def step_renamed(site):
    site.script = in_step("old")
    site.tick()
    site.script = in_step("new step")
    site.tick()


@scenes.add(
    "already_loaded",
    Way(None, ALL, says="Move it back", before=lambda site: setattr(site, "script", copy_days)),
    Way("accept", TWICE, says=SEPARATE),
)
def source_moved_into_a_step(site):
    site.tick()
    site.script = in_step("days")
    site.tick()


@scenes.add(
    "already_loaded", Way("replay --cancel", ALL), Way("accept", [1, 1, 2, 2, 3, 4], says=SEPARATE)
)
def backfill_of_what_another_job_has(site):
    site.run(job={"name": "history"}, end="2024-01-02")
    site.plan = {"start": "2024-01-02"}
    site.tick()
    ControlDb().replay("copy", start="2024-01-01", end="2024-01-02")
    site.tick()


def clone(site, url):
    close_all()
    return f"sqlite:///{shutil.copy(sa.make_url(url).database, site.folder / 'a copy.db')}"


def point(side, back):
    return lambda site: setattr(site, side, site.kept[back])


@scenes.add(
    "other_database",
    Way(None, [*ALL, 5], 15, says="Point target= back", before=point("target", "old")),
    Way("accept", [*ALL, 5], 15, says="with all its rows"),
    Way("reconcile", [*ALL, 5], 15),
    keys=EITHER,
)
def target_moved(site):
    site.tick()
    site.kept["old"], site.target = site.target, clone(site, site.target)
    site.add(5, day=4)
    site.tick()
    site.consumer = {}


@scenes.add(
    "other_database",
    Way("accept", ALL, left=["failed"], says="with all its rows"),
    Way("reconcile", [*ALL, 5], says="If it may lack some"),
)
def target_is_an_older_copy(site):
    site.tick()
    older = clone(site, site.target)
    site.add(5, day=4)
    site.tick()
    site.target = older
    site.tick()


@scenes.add(
    "other_database",
    Way(None, ALL, says="Point db= back", before=point("source", "old")),
    Way("accept", [*ALL, 5], says="with all its rows"),
)
def source_moved(site):
    site.tick()
    site.kept["old"], site.source = site.source, clone(site, site.source)
    site.add(5, day=4)
    site.tick()


@scenes.add("other_database", Way("accept", [*ALL, 5], says="each later file"))
def source_file_replaced(site):
    site.tick()
    old, site.source = site.source, clone(site, site.source)
    Path(sa.make_url(old).database).unlink()
    site.add(5, day=4)
    site.tick()


def load_both_shards(site):
    site.options["work_item"] = "second"
    Days(site.kept["old"], site.target).run(job={"work_item": ITEM})


@scenes.add(
    "other_database",
    Way(None, [*ALL, 11], says="For another shard, pass a work_item", before=load_both_shards),
    Way("accept", ALL, left=[], says="with all its rows"),
)
def another_shard(site):
    site.tick()
    site.kept["old"], site.source = site.source, site.new_database()
    site.create_source()
    site.add(11)
    site.tick()


def take_row_of_another_tenant(site):
    site.consumer, site.plan = {}, {"where": "who = 'fr'"}
    site.run(job={"work_item": "de"}, where="who = 'de'")
    site.tick()
    site.move(1, day=4, who="fr", v=10)
    site.tick()


@scenes.add("shared_key", Way("accept", [2, 3, 4, 10], 19, says="the last load win"), keys=KEYS)
def row_changes_its_tenant(site):
    take_row_of_another_tenant(site)


@scenes.add("shared_key", Way("accept", [2, 3, 4, 10], 19, says="the last load win"), keys=KEYS)
def in_a_job_without_a_work_item_beside_one_with(site):
    site.options = {}
    site.script = in_step("days")
    site.source, shop = site.new_database(), site.source
    Days(shop, site.target, keyed=True).run(job={"work_item": "de"})
    site.create_source()
    site.consumer = {}
    site.add(1, day=4, v=10)
    site.tick()


def load_by_hand(site):
    site.options["upserts"] = True
    site.tick()


@scenes.add(
    "upserted_input",
    Way(
        None,
        ALL,
        10,
        says="follow_replays=False",
        before=lambda site: site.consumer.update(follow_replays=False),
    ),
    Way("accept", ALL, 10, says="If it is right as it is"),
)
def new_consumer(site):
    site.consumer = {}
    load_by_hand(site)


@scenes.add("upserted_input", Way("accept", ALL, 10, says="If it is right as it is"))
def consumer_that_has_loaded(site):
    site.consumer = {}
    site.tick()
    load_by_hand(site)
