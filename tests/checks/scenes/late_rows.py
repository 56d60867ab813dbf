"""A window that has grown, and that the run may not mend."""

from etlmanage import ControlDb
from tests.support import sql
from tests.support.days import plain, through_python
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
    send_mail,
)

scenes = Scenes()
WITHOUT = "To go on without them"


def add_late_row(site, *, meanwhile=None):
    site.tick()
    if meanwhile:
        meanwhile()
        site.tick()
    site.add(5)
    site.tick()


@scenes.add(
    "late_rows",
    Way("replay", [*ALL, 5], 15, says="none has moved in or gone"),
    Way("accept", ALL, 10, says=WITHOUT),
)
def no_plain_copy(site):
    site.body, site.consumer = through_python, {}
    add_late_row(site)


@scenes.add(
    "late_rows", Way("replay", [*ALL, 5], 15), Way("accept", ALL, 10, says=WITHOUT), keys=KEYS
)
def no_plain_copy_with_keys(site):
    no_plain_copy(site)


@scenes.add("late_rows", Way("accept", ALL, says=WITHOUT))
def job_cannot_clear(site):
    site.options["tables"], site.body = [], by_hand
    add_late_row(site)


@scenes.add(
    "late_rows",
    Way("accept", ALL, 10, says=WITHOUT),
    Way("replay --allow-shrink", [2, 3, 4, 5], 14, says="lose those that it no longer has"),
)
def source_has_also_lost_a_row(site):
    site.body, site.consumer = through_python, {}
    add_late_row(site, meanwhile=lambda: site.purge(1))


@scenes.add(
    "late_rows", Way("replay", [*ALL, 5], 15), Way("accept", ALL, 10, says=WITHOUT), keys=KEYS
)
def source_has_also_lost_a_row_that_the_keys_keep(site):
    source_has_also_lost_a_row(site)


@scenes.add(
    "late_rows",
    Way("accept", [2, 3, 4], 10, says=WITHOUT),
    Way("replay", [*ALL, 5], 15, says="bring the removed rows back"),
    keys=EITHER,
)
def row_was_erased_from_the_target(site):
    site.consumer = {}
    add_late_row(site, meanwhile=lambda: site.erase(1))


@scenes.add("late_rows", Way("accept", ALL, says="would double them"))
def row_has_lost_its_id(site):
    add_late_row(
        site, meanwhile=lambda: sql(site.target, "UPDATE o SET increment_id = NULL WHERE id = 1")
    )


@scenes.add(
    "late_rows",
    Way("accept", ALL, 10, says=WITHOUT),
    Way("replay --allow-shrink", [2, 3, 4, 10], 19, says="lose those that it no longer has"),
)
def row_has_moved(site):
    site.consumer = {}
    site.tick()
    site.move(1, day=3, v=10)
    site.tick()


@scenes.add("late_rows", Way("accept", ALL, says=WITHOUT))
def row_has_changed_its_tenant(site):
    site.run(job={"work_item": "de"}, where="who = 'de'")
    site.plan = {"where": "who = 'fr'"}
    site.tick()
    site.move(1, day=1, who="fr")
    site.tick()


@scenes.add(
    "late_rows",
    Way("replay", [*ALL, 5], 10, left=["late_rows"]),
    Way("accept", ALL, 10, says=WITHOUT),
    keys=KEYS,
)
def consumer_does_not_follow(site):
    site.consumer = {"follow_replays": False}
    add_late_row(site)


@scenes.add("late_rows", Way("accept", [*ALL, 5], 10, says="go on without them"), keys=KEYS)
def gap_in_a_history(site):
    consumer_does_not_follow(site)
    ControlDb().replay("copy", all=True)
    site.tick()


@scenes.add(
    "late_rows",
    Way("replay", [*ALL, 5], left=STUCK, says=CANNOT_CLEAR),
    Way("accept", ALL, says=WITHOUT),
)
def consumer_cannot_clear(site):
    site.others = [send_mail]
    add_late_row(site)


@scenes.add(
    "late_rows",
    Way("verify", [*ALL, 5], 15, says="Once that is put right", before=Site.repair),
    Way("replay", [*ALL, 5], 15, before=Site.repair),
    Way("accept", ALL, 10, says=WITHOUT, before=Site.repair),
    keys=EITHER,
)
def script_failed_at_the_mending(site):
    def body(window):
        site.fail_if_broken()
        plain(window)

    site.body, site.consumer = body, {}
    site.tick()
    site.is_broken = True
    add_late_row(site)
