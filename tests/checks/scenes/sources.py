"""A source that has changed its shape, gone back, or given too little."""

from tests.support import sql
from tests.support.scenes import (
    ALL,
    CANNOT_CLEAR,
    EITHER,
    KEYS,
    STUCK,
    Scenes,
    Site,
    Way,
    by_hand,
    copy_days,
    send_mail,
)

scenes = Scenes()
OVERWRITES = "A new row overwrites an old one that has its key"
DE = "who = 'de'"


@scenes.add(
    "source_changed",
    Way(
        None, [*ALL, 5], 15, says="Undo the change", before=lambda site: site.plan.update(where=DE)
    ),
    Way("accept", [*ALL, 5, 6], 21, says="keep what is loaded"),
    keys=EITHER,
)
def another_where(site):
    site.consumer, site.plan = {}, {"where": DE}
    site.add(9, who="fr")
    site.tick()
    site.plan = {}
    site.add(5, day=4), site.add(6, day=4, who="fr")
    site.tick()


def widen_source_key(site):
    site.tick()
    sql(site.source, "ALTER TABLE s RENAME TO old")
    sql(site.source, "CREATE TABLE s (id INT, v INT, at DATETIME, who TEXT, PRIMARY KEY (id, who))")
    sql(site.source, "INSERT INTO s SELECT * FROM old")
    site.add(1, day=4, v=5, who="fr")
    site.tick()


def widen_target_key(site):
    sql(site.target, "ALTER TABLE o RENAME TO narrow")
    site.create_copy()
    sql(site.target, "INSERT INTO o SELECT * FROM narrow")
    sql(site.target, "CREATE UNIQUE INDEX o_key ON o (id, who)")
    site.options["keys"] = {"o": ("id", "who")}


@scenes.add("source_changed", Way("accept", [*ALL, 5]))
def another_primary_key(site):
    widen_source_key(site)


@scenes.add(
    "source_changed",
    Way("accept", [*ALL, 5], says="see that keys= and the target's", before=widen_target_key),
    keys=KEYS,
)
def another_primary_key_than_the_targets(site):
    widen_source_key(site)


def gain_column_v(site, *, purged=()):
    """Until the source has `v`, the target's rows have 0 there."""
    sql(site.source, "ALTER TABLE s DROP COLUMN v")
    sql(site.target, "ALTER TABLE o DROP COLUMN v")
    sql(site.target, "ALTER TABLE o ADD COLUMN v INT DEFAULT 0")
    site.consumer = {}
    site.tick()
    if purged:
        site.purge(*purged)
        site.tick()
    sql(site.source, "ALTER TABLE s ADD COLUMN v INT")
    sql(site.source, "UPDATE s SET v = id")
    site.tick()


@scenes.add("source_changed", Way("accept", [0] * 4, 0), Way("replay --all", ALL, 10), keys=EITHER)
def a_new_column(site):
    gain_column_v(site)


@scenes.add(
    "source_changed",
    Way("accept", [0] * 3, 0),
    Way("replay --all", ALL, 10, says="any that were removed from the target"),
)
def a_new_column_after_an_erasure(site):
    gain_column_v(site)
    site.erase(1)


@scenes.add("source_changed", Way("accept", [0] * 4, 0))
def a_new_column_after_a_purge(site):
    gain_column_v(site, purged=[1])


@scenes.add(
    "source_changed",
    Way("accept", [0] * 4, 0),
    Way("replay --all", [0, 2, 3, 4], 9, left=[]),
    keys=KEYS,
)
def a_new_column_after_a_purge_with_keys(site):
    gain_column_v(site, purged=[1])


@scenes.add("source_changed", Way("accept", ALL), keys=EITHER)
def a_lost_column(site):
    site.tick()
    sql(site.source, "ALTER TABLE s DROP COLUMN who")
    site.tick()


def copy_ids(site, job):
    options = {"db": site.source, "column": "s.id", "start": 0, "size": 10}
    for window in job.offset_windows("the ids", **options):
        with window:
            site.body(window)


def restore_source(site):
    """To when it had only row 1. Its next row is 20, under the id 2."""
    site.script = copy_ids
    site.tick()
    site.purge(2, 3, 4)
    site.add(2, v=20)
    site.tick()


def add_row_5(site):
    site.add(5)


@scenes.add(
    "source_rewound",
    Way("accept", [*ALL, 5], says="If its next id is 5 or more", after=add_row_5),
    Way("reset --keep-rows", [1, *ALL, 20], says="If every row in it is new"),
    Way("reset --allow-shrink", [1, 20], says="drop for good"),
)
def restored(site):
    restore_source(site)


@scenes.add(
    "source_rewound",
    Way("accept", [*ALL, 5], 15, says="If its next id is 5 or more", after=add_row_5),
    Way("reset --keep-rows --allow-shrink", [1, 3, 4, 20], 21, says=f"the old rows. {OVERWRITES}"),
    Way("reset --allow-shrink", [1, 20], 21, says="drop for good"),
    keys=KEYS,
)
def restored_with_a_consumer(site):
    site.consumer = {}
    restore_source(site)


@scenes.add(
    "source_rewound",
    Way("accept", ALL, says="If its next id is 5 or more"),
    Way("reset --keep-rows", [1, *ALL, 20], says="If every row in it is new"),
)
def restored_under_a_job_that_cannot_clear(site):
    site.options["tables"], site.body = [], by_hand
    restore_source(site)


def reuse_id_4(site):
    sql(site.source, "ALTER TABLE s RENAME TO old")
    sql(site.source, "CREATE TABLE s (id INTEGER PRIMARY KEY, v INT, at DATETIME, who TEXT)")
    sql(site.source, "INSERT INTO s SELECT * FROM old WHERE id < 4")
    site.script = copy_ids
    site.tick()
    site.add(4)
    site.tick()
    site.purge(4)
    site.add(4, v=40)
    site.tick()


@scenes.add(
    "source_rewound",
    Way("accept", ALL, 10, says="If it was only updated"),
    Way("replay --keep-rows", [*ALL, 40], 50, says="load them beside the old ones"),
    Way("replay --allow-shrink", [1, 2, 3, 40], 46, says="drop for good"),
)
def id_used_again(site):
    site.consumer = {}
    reuse_id_4(site)


@scenes.add(
    "source_rewound",
    Way("accept", ALL, 10, says="If it was only updated"),
    Way("replay --keep-rows", [1, 2, 3, 40], 46, says=OVERWRITES),
    Way("replay --allow-shrink", [1, 2, 3, 40], 46, says="drop for good"),
    keys=KEYS,
)
def id_used_again_as_a_key(site):
    site.consumer = {}
    reuse_id_4(site)


@scenes.add(
    "source_rewound",
    Way("accept", ALL, says="If it was only updated"),
    Way("replay --keep-rows", [*ALL, 40], says="load them beside the old ones"),
)
def id_used_again_under_a_job_that_cannot_clear(site):
    site.options["tables"], site.body = [], by_hand
    reuse_id_4(site)


@scenes.add(
    "source_rewound",
    Way("accept", ALL),
    Way("replay --keep-rows", [*ALL, 40], left=STUCK, says=CANNOT_CLEAR),
    Way("replay --allow-shrink", [1, 2, 3, 40], left=STUCK, says=CANNOT_CLEAR),
)
def id_used_again_and_a_consumer_cannot_clear(site):
    site.others = [send_mail]
    reuse_id_4(site)


@scenes.add(
    "source_rewound",
    Way("accept", ALL, 10),
    Way("reset --keep-rows", [1, *ALL, 20], 31, says="its input a second time"),
    Way("reset --allow-shrink", [1, 20], 31, says="its input a second time"),
)
def restored_with_a_history(site):
    site.consumer = {"follow_replays": False}
    restore_source(site)


def list_no_keys(site):
    def script(site, job):
        copy_days(site, job)
        job.delete_missing("o", [] if site.is_broken else ALL)

    site.script = script
    site.tick()
    site.is_broken = True
    site.tick()


@scenes.add(
    "mass_delete",
    Way(None, ALL, 10, says="mend that and run again", before=Site.repair),
    Way("accept", [], 0, says="If the rows are to go"),
    keys=KEYS,
)
def no_keys_listed(site):
    site.consumer = {}
    list_no_keys(site)


@scenes.add("volume", Way("show", ALL), Way("accept", ALL, says="If that is right"))
def too_many_rows(site):
    site.options["expect_rows"] = (None, 3)
    site.tick()


@scenes.add(
    "volume",
    Way("show", ALL, left=["volume", "mass_delete"]),
    Way("accept", ALL, left=["mass_delete"]),
    keys=KEYS,
)
def beside_a_mass_delete(site):
    site.options["expect_rows"] = (5, None)
    list_no_keys(site)
