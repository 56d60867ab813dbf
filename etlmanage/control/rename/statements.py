"""The writes of `rename`. Each job that is touched relabels its receipts in its next run."""

from __future__ import annotations

import re
from collections.abc import Iterable

from sqlalchemy import Connection, select, update

from etlmanage.db.types import now
from etlmanage.ledger import findings, jobs
from etlmanage.ledger.renames import must_relabel
from etlmanage.ledger.schema.tables import finding, job, partition
from etlmanage.model.encoding import digest
from etlmanage.model.limits import MAX_NAME
from etlmanage.model.records import JobRecord, SourceRecord, upstream_name
from etlmanage.secrets.masking import shown_if_other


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


def name_of(consumer: SourceRecord) -> str:
    return upstream_name(
        str(consumer.upstream_job), consumer.upstream_work_item, consumer.upstream_source
    )


def under(name: str, old: str, new: str) -> str:
    """The name of a job or step, once `old` is called `new`."""
    return new + name.removeprefix(old) if f"{name}/".startswith(f"{old}/") else name
