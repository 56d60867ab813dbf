"""Starting a job: finding its control database, its parent, and the transaction that it joins."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from etlmanage.db import Database, DatabaseSpec
from etlmanage.errors import UsageError
from etlmanage.ledger import ids, location
from etlmanage.ledger.ledger import Ledger
from etlmanage.model.records import InstanceStatus, Link
from etlmanage.runtime import context
from etlmanage.runtime.moments import Moments
from etlmanage.runtime.run import Run, Spec
from etlmanage.runtime.units import Atomic, Unit


def find_control(url: DatabaseSpec | None, folder: Callable[[], Path]) -> Database:
    inherited = None
    if url is None:
        outer = context.enclosing()
        inherited = outer.spec.control if outer else context.inherited_control()
    return inherited or location.locate(url, folder, create=True)


def launch(spec: Spec, *, atomic: bool, resume: bool | None) -> Run:
    """Record the start and recover. The caller hands the run to `context.leave` at its end."""
    if spec.control.path and spec.control.path == spec.output.target.file:
        raise UsageError(
            f"The target and the control database are one SQLite file, {spec.control.path}, which "
            "allows one writer at a time. Give the control database a file of its own."
        )
    spec.switch_listeners()  # before the start, which may find earlier runs dead
    outer = context.enclosing()
    spec = replace(spec, start=replace(spec.start, parent=_parent(spec, outer)))
    run = Run(spec, _unit(spec, outer, atomic=atomic), outer, within=outer)
    context.enter(run)
    try:
        run.ledger.announce()
        run.find_work(resume)
        run.look(Moments.before_work)
    except BaseException as error:
        context.leave(run, error)
        raise
    return run


def _parent(spec: Spec, outer: Run | None) -> Link | None:
    if outer and outer.spec.control.is_same(spec.control):
        return outer.ledger.link
    parent, target = context.inherited_parent(spec.control), spec.output.target
    is_shared = target.name and os.environ.get(context.PARENT_ATOMIC) == target.name
    if is_shared and not outer and parent and parent.status is InstanceStatus.RUNNING:
        raise UsageError(
            f"{spec.start.name} was started in another process or thread of the atomic job "
            f"{parent.job}, so it cannot share that job's transaction on {target}. Call it "
            "directly inside the block, or switch atomic off."
        )
    if parent is None:
        return None
    return Link(id=parent.id, guid=parent.guid, root_id=parent.root_id, root_guid=parent.root_guid)


def _unit(spec: Spec, outer: Run | None, *, atomic: bool) -> Unit:
    target = spec.output.target
    while outer:
        if outer.output.target.is_same(target):
            if outer.unit.target:
                outer.check()
                return outer.unit
            outer.free_target("a nested job")
        outer = outer.outer
    return Atomic(target.share(lambda: Ledger(spec.control).read(ids.clock))) if atomic else Unit()
