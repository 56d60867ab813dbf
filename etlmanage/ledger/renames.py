"""New names in the ledger. Each job that is touched relabels its receipts in its next run."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from sqlalchemy import Connection, delete, insert, select, update

from etlmanage.db.types import now
from etlmanage.ledger import findings, jobs, sources
from etlmanage.ledger.tables import finding, former_name, job, partition, source
from etlmanage.masking import shown_if_other
from etlmanage.records import JobRecord, SourceRecord, upstream_name
from etlmanage.values import MAX_NAME, digest

_ASIDE = re.compile(r"(.*) \(until reset \d+\)")


def job_key(name: str) -> str:
    return digest("job", name)


def item_key(name: str, work_item: str | None) -> str:
    return digest("work item", name, work_item)


def source_key(job_id: int, name: str) -> str:
    return digest("source", str(job_id), name)


def successor(connection: Connection, *keys: str) -> str | None:
    """A sentence that says what one of these is called now."""
    found = select(former_name.c.told).where(former_name.c.key_hash.in_(keys))
    return next(iter(connection.scalars(found).all()), None)


def leave_word(connection: Connection, old: str, new: str, told: str) -> None:
    """For a script that still uses the name `old`. The name `new` is free again."""
    connection.execute(delete(former_name).where(former_name.c.key_hash.in_([old, new])))
    connection.execute(insert(former_name), {"key_hash": old, "told": told})


def must_relabel(connection: Connection, family_id: int, *also: int) -> None:
    """`also` are other jobs, whose receipts bear a name that this one has taken."""
    waiting = json.loads(jobs.get(connection, family_id).relabel or "[]")
    ids = json.dumps(sorted({family_id, *also, *waiting}))
    jobs.change(connection, family_id, relabel=ids, was_renamed=True)


def rename_job(connection: Connection, one: JobRecord, name: str, work_item: str | None) -> None:
    names = {"name": name, "shown_name": shown_if_other(name), "work_item": work_item}
    jobs.change(connection, one.id, key_hash=digest(name, work_item), **names)
    must_relabel(connection, one.family_id)
    f, new = findings.c, jobs.get(connection, one.id).arguments
    for seen in findings.where(connection, f.job_id == one.id):
        named = rf"(?<=etlmanage )(\w+ ){re.escape(one.arguments)}(?=[ ,.]|$)"
        move = re.sub(named, lambda found: found[1] + new, seen.move)
        connection.execute(update(finding).where(f.key_hash == seen.key).values(move=move))
    twins = (f.kind == findings.Kind.ALREADY_LOADED.value, f.accepted_at.is_(None))
    findings.close(connection, f.job_id == one.id, *twins)


def rename_partitions(connection: Connection, old: str, new: str) -> None:
    p = partition.c
    for name in connection.scalars(select(p.name).distinct()).all():
        if (renamed := under(name, old, new)) != name:
            connection.execute(update(partition).where(p.name == name).values(name=renamed))


def rename_source(connection: Connection, one: SourceRecord, name: str, **more: object) -> None:
    names = {"name": name, "shown_name": shown_if_other(name), **more}
    connection.execute(update(source).where(source.c.id == one.id).values(names))
    must_relabel(connection, jobs.get(connection, one.job_id).family_id)


def set_aside(connection: Connection, one: SourceRecord, id: int) -> None:
    """Retire a source, and free its name. Its increments stay, so that consumers can follow.

    `id` is from the counter, so that the name is new also in a ledger that was rebuilt.
    """
    suffix = f" (until reset {id})"
    aside = one.name[: MAX_NAME - len(suffix)] + suffix
    idle = dict.fromkeys(("reset", "verify", "asked_by", "held_by", "held_since", "wait_for"))
    rename_source(connection, one, aside, was_named=one.name, **idle)
    findings.close(connection, findings.c.source_id == one.id)


def name_before_reset(name: str) -> str | None:
    """The receipts have only the name to show that a source is retired."""
    found = _ASIDE.fullmatch(name)
    return found[1] if found else None


def retire_as_replaced(connection: Connection, family: Iterable[JobRecord], by: int) -> None:
    """Free the name of a job that has loaded nothing. Its runs stay on record."""
    first, *steps = family
    suffix = f" (replaced {first.id})"
    name = first.name[: MAX_NAME - len(suffix)] + suffix
    for one in (first, *steps):
        rename_job(connection, one, under(one.name, first.name, name)[:MAX_NAME], one.work_item)
    connection.execute(update(job).where(job.c.id == first.id).values(retired_at=now()))
    findings.close(connection, findings.c.family_id == first.id)
    must_relabel(connection, by, first.id)


def consumers(connection: Connection) -> list[SourceRecord]:
    return sources.where(connection, sources.c.upstream_job.is_not(None), sources.LIVE)


def name_of(consumer: SourceRecord) -> str:
    return upstream_name(
        str(consumer.upstream_job), consumer.upstream_work_item, consumer.upstream_source
    )


def under(name: str, old: str, new: str) -> str:
    """The name of a job or step, once `old` is called `new`."""
    return new + name.removeprefix(old) if f"{name}/".startswith(f"{old}/") else name
