"""The keys of a partitioned step: their names, and the list that a resumed run takes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection

from etlmanage import values
from etlmanage.errors import UnfinishedRun, UsageError
from etlmanage.instance.live import Instance
from etlmanage.records import InstanceRecord
from etlmanage.store import instances
from etlmanage.store import steps as stored


def names(name: str, keys: Iterable[Any]) -> dict[str, str]:
    """Each key as JSON, under the full name of its step. `name` is the full name of them all."""
    what = f"A key of {name}"
    if not isinstance(keys, Iterable):
        raise UsageError(f"The keys of {name} must be a list or other iterable, not {keys!r}.")
    found: dict[str, str] = {}
    for key in keys:
        text = values.key_text(key, what)
        shown = text if text.isprintable() and text == text.strip() else ascii(text)
        step = values.checked_name(f"{name}/{shown}", f"The name made of a key of {name}")
        if step in found:
            raise UsageError(
                f"The key {shown} comes twice in {name}, and a resumed run could not tell the two "
                "apart. Give each partition a key of its own."
            )
        found[step] = values.encode(key, what, 4 * values.MAX_KEY)
    return found


def agreed(me: Instance, scope_id: int, name: str, keys: Iterable[Any]) -> dict[str, Any]:
    """The keys to work on, by step: those that an earlier try stored, else `keys`."""
    given = names(name, keys)

    def work(connection: Connection) -> dict[str, str]:
        me.hold(connection)
        before = names(name, map(values.decode, stored.partitions(connection, scope_id, name)))
        # Where nothing says that the two tries are the same work, one list must cover the other.
        doubt = given.keys() - before.keys() and _resumed_unasked(connection, me, scope_id)
        if before and not doubt:
            return before
        if doubt and before.keys() - given.keys():
            raise _other_keys(doubt, name)
        stored.keep_partitions(connection, scope_id, name, list(given.values()))
        return given

    return {step: values.decode(key) for step, key in me.write(work).items()}


def hashable(key: Any) -> Any:
    """What a key's result is listed under: the key or, for a list or dict, its JSON."""
    try:
        hash(key)
    except TypeError:
        return values.key_text(key, "A key")
    return key


def _resumed_unasked(connection: Connection, me: Instance, scope_id: int) -> InstanceRecord | None:
    """The job's live instance, if it resumes with no params, `resume=True` or approval."""
    origin = instances.get(connection, scope_id)
    if origin is None or origin.resumed_by is None or origin.resume_approved:
        return None
    live = instances.running(connection, me.job.family_id)
    return next((run for run in live if run.origin_id == scope_id), None)


def _other_keys(run: InstanceRecord, name: str) -> UnfinishedRun:
    return UnfinishedRun(
        f"Instance {run.origin_id} of {run.job} left {name} unfinished, and this run has other "
        "keys for it. Without params, nothing says which are right. To finish the earlier keys: "
        f"etlmanage resume {run.id}. To start afresh: etlmanage abandon {run.id}. Or pass params=, "
        "or resume=True or False, to job_instance."
    )
