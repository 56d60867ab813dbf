"""Instances. An instance leaves `running` once, by an update on condition of that status."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Float,
    RowMapping,
    Select,
    bindparam,
    func,
    insert,
    or_,
    select,
    update,
)

from etlmanage.db.statements import Statement
from etlmanage.db.types import now
from etlmanage.ledger import events
from etlmanage.ledger.rows import Values, count_values, named_counts, read_counts
from etlmanage.ledger.schema.tables import instance, job, named_counter
from etlmanage.model.records import (
    DEAD_CODE,
    STANDARD_COUNTS,
    Counts,
    Ending,
    InstanceRecord,
    InstanceStatus,
    JobRecord,
    Link,
)
from etlmanage.servers import server_of

c = instance.c
RUNNING = c.status == InstanceStatus.RUNNING.value
OPEN = c.open_since.is_not(None)
EXPIRED = c.lease_expires_at < now()

_COUNTS = [c[f"count_{name}"] for name in STANDARD_COUNTS]
_PLAIN = [name for name in InstanceRecord.__dataclass_fields__ if name in c]
_LEASE = now(bindparam("lease", type_=Float))
_MINE = (c.id == bindparam("me"), c.guid == bindparam("my_guid"), RUNNING)

_INSERT = Statement(
    lambda: insert(instance).values(started_at=now(), open_since=now(), lease_expires_at=_LEASE)
)
_RENEW = Statement(lambda: update(instance).where(*_MINE).values(lease_expires_at=_LEASE))
_END = Statement(
    lambda: update(instance).where(*_MINE).values(ended_at=now(bindparam("shift", type_=Float)))
)


@cache
def _select() -> Select[Any]:
    names = (job.c.name.label("job"), job.c.work_item)
    columns = (*(c[name] for name in _PLAIN), *_COUNTS, *names, EXPIRED.label("lease_expired"))
    return select(*columns).join_from(instance, job)


def _record(row: RowMapping) -> InstanceRecord:
    values: dict[str, Any] = {name: row[name] for name in (*_PLAIN, "job", "work_item")}
    params = json.loads(row["params"] or "{}", parse_constant=str)  # 0.2 stored a bare NaN
    values.update(status=InstanceStatus(row["status"]), params=params)
    return InstanceRecord(
        **values, lease_expired=bool(row["lease_expired"]), counts=read_counts(row)
    )


def where(
    connection: Connection, *conditions: ColumnElement[bool], limit: int | None = None
) -> list[InstanceRecord]:
    """Newest first."""
    query = _select().where(*conditions)
    if limit:
        query = query.order_by(c.id.desc()).limit(limit)
    # Sorted here, because ORDER BY would lure the planner away from the index of open rows.
    return sorted(map(_record, connection.execute(query).mappings()), key=lambda run: -run.id)


def get(connection: Connection, id: int) -> InstanceRecord | None:
    return next(iter(where(connection, c.id == id)), None)


def previous(
    connection: Connection, job_id: int, before: int, status: InstanceStatus | None
) -> InstanceRecord | None:
    wanted = [c.status == status.value] if status else []
    found = where(connection, c.job_id == job_id, c.id < before, *wanted, limit=1)
    if not found:
        return None
    return replace(found[0], counts={**counters(connection, found[0].id), **found[0].counts})


def counters(connection: Connection, id: int) -> dict[str, int]:
    """The named counts."""
    n = named_counter.c
    found = select(n.name, func.sum(n.value)).where(n.instance_id == id).group_by(n.name)
    return {name: int(value) for name, value in connection.execute(found)}


def unresolved(connection: Connection, job_id: int, works: Collection[str]) -> list[InstanceRecord]:
    """Unsuccessful runs of one piece of work that were neither resumed nor abandoned."""
    return where(connection, c.job_id == job_id, OPEN, ~RUNNING, c.params_hash.in_(works))


def tries(connection: Connection, job_id: int, origin_id: int) -> list[int]:
    """The ids of all runs at one piece of work."""
    found = select(c.id).where(c.job_id == job_id, c.id >= origin_id, c.origin_id == origin_id)
    return list(connection.scalars(found))


def running(connection: Connection, job_id: int | None = None) -> list[InstanceRecord]:
    """All running instances, or those of one job and its steps."""
    family = [or_(job.c.id == job_id, job.c.owner_id == job_id)] if job_id else []
    return where(connection, c.job_id.in_(select(job.c.id).where(*family)), OPEN, RUNNING)


def descendants(connection: Connection, id: int) -> list[InstanceRecord]:
    """The instance's children, theirs, and so on; parents come before their children."""
    tree = select(c.id).where(c.parent_id == id).cte("tree", recursive=True)
    # Without ALL, because imported parents may form a circle.
    tree = tree.union(select(c.id).join(tree, c.parent_id == tree.c.id))
    return where(connection, c.id.in_(select(tree.c.id)), c.id != id)[::-1]


def start(connection: Connection, of: JobRecord, values: Values, lease: float) -> None:
    given = {name: value for name, value in values.items() if value is not None}
    _INSERT.send(connection, {**given, "status": "running", "job_id": of.id, "lease": lease})


def renew(
    connection: Connection,
    id: int,
    guid: str,
    lease: float,
    counts: Counts | None = None,
    if_ended: Callable[[], Exception] | None = None,
) -> None:
    """Extend the lease, and keep the instance from being declared dead until the commit."""
    values = {"me": id, "my_guid": guid, "lease": lease, **(count_values(counts) if counts else {})}
    _RENEW.send(connection, values, if_ended)


def keep_log(connection: Connection, id: int, text: str | None) -> None:
    log = text and server_of(connection).control.storable(connection, text)
    connection.execute(update(instance).where(c.id == id, RUNNING).values(log=log))


def orders(connection: Connection, ids: Collection[int]) -> dict[str, bool]:
    """By GUID, for those of `ids` that are still running: whether one was asked to stop."""
    found = select(c.guid, c.stop_requested_at).where(c.id.in_(ids), RUNNING)
    return {guid: asked is not None for guid, asked in connection.execute(found)}


def request_stop(connection: Connection, ids: Collection[int]) -> None:
    connection.execute(
        update(instance).where(c.id.in_(ids), RUNNING).values(stop_requested_at=now())
    )


def end(
    connection: Connection,
    of: JobRecord,
    me: Link,
    ending: Ending,
    facts: Values,
    counts: Counts,
    if_ended: Callable[[], Exception],
) -> None:
    """`if_ended` is for one that has ended already, by its own hand or declared dead."""
    values = {"status": ending.status.value, "return_code": ending.code, **facts}
    if ending.message:
        values.update(message=ending.message, traceback=ending.traceback or "")
    for name in filter(values.get, ("message", "traceback", "log")):
        values[name] = server_of(connection).control.storable(connection, values[name])
    values.update(count_values(counts) if counts else {})
    _END.send(connection, {"me": me.id, "my_guid": me.guid, **values}, if_ended)
    if named := named_counts(counts):
        rows = [{"instance_id": me.id, "name": name, "value": n} for name, n in named.items()]
        connection.execute(insert(named_counter), rows)
    events.note(connection, of.id, ending.status, ending.message, me.id)


def declare_dead(
    connection: Connection, run: InstanceRecord, message: str, *, if_expired: bool
) -> bool:
    """False if it has ended meanwhile or, with `if_expired`, has renewed its lease."""
    death = update(instance).where(c.id == run.id, RUNNING, *([EXPIRED] if if_expired else []))
    values: Values = {"status": InstanceStatus.DEAD.value, "return_code": DEAD_CODE}
    if run.scope_id is not None:  # a step is resumed through its job
        values["open_since"] = None
    if connection.execute(death.values(ended_at=now(), message=message, **values)).rowcount != 1:
        return False
    events.note(connection, run.job_id, InstanceStatus.DEAD, message, run.id)
    return True


def correct(
    connection: Connection, run: InstanceRecord, status: InstanceStatus, message: str
) -> None:
    """Rewrite how a run ended, once the target has shown what became of its last commit."""
    values: Values = {"status": status.value, "return_code": 1, "message": message}
    if status is InstanceStatus.SUCCEEDED:
        values.update(return_code=0, open_since=None)
    wrong = update(instance).where(c.id == run.id, ~RUNNING, c.status != status.value)
    if connection.execute(wrong.values(values)).rowcount:
        events.note(connection, run.job_id, status, message, run.id)


def note_rolled_back(connection: Connection, ids: Collection[int]) -> None:
    dead = (c.status == InstanceStatus.DEAD.value, c.atomic_target.is_not(None))
    for step in where(connection, c.id.in_(ids), *dead):
        correct(
            connection, step, InstanceStatus.ROLLED_BACK, "Rolled back when its atomic job died."
        )


def change(connection: Connection, /, ids: Collection[int], **values: Any) -> None:
    connection.execute(update(instance).where(c.id.in_(ids)).values(values))


def credit(connection: Connection, id: int, counts: Counts) -> None:
    """Add to the counts of an instance that has ended, and of the ended ones that it is a step of.

    A running one sums its steps when it ends.
    """
    added = {f"count_{n}": c[f"count_{n}"] + counts[n] for n in STANDARD_COUNTS if counts.get(n)}
    add = update(instance).where(c.id == id, ~RUNNING)
    if added and connection.execute(add.values(added)).rowcount:
        parent = connection.scalar(select(c.parent_id).where(c.id == id, c.scope_id.is_not(None)))
        if parent:
            credit(connection, parent, counts)


def counts_of_steps(connection: Connection, id: int) -> dict[str, int]:
    """The totals of an instance's own steps, which already hold those of their steps."""
    mine = (c.parent_id == id, c.scope_id.is_not(None))
    totals = connection.execute(select(*map(func.sum, _COUNTS)).where(*mine)).one()
    n = named_counter.c
    named = select(n.name, func.sum(n.value)).join_from(named_counter, instance).where(*mine)
    found = [
        *zip(STANDARD_COUNTS, totals, strict=True),
        *connection.execute(named.group_by(n.name)),
    ]
    return {name: int(total) for name, total in found if total}
