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
    """Open the control database: `url`, or else the parent run's, or else the usual one."""
    if url is None:
        outer = context.enclosing()
        inherited = outer.spec.control if outer else context.inherited_control()
        if inherited:
            return inherited
    return location.locate(url, folder, create=True)


def launch(spec: Spec, *, atomic: bool, resume: bool | None) -> Run:
    """Record the start and recover. The caller hands the run to `context.leave` at its end."""
    if spec.control.path and spec.control.path == spec.output.target.file:
        raise UsageError(
            f"The target and the control database are one SQLite file, {spec.control.path}, which "
            "allows one writer at a time. Give the control database a file of its own."
        )
    spec.switch_listeners()  # before the start, which may find earlier runs dead
    outer = context.enclosing()
    spec = replace(spec, start=replace(spec.start, parent=_find_parent(spec, outer)))
    run = Run(spec, _find_unit(spec, outer, atomic=atomic), outer, within=outer)
    context.enter(run)
    try:
        run.ledger.announce()
        run.find_work(resume)
        run.run_checks(Moments.before_work)
    except BaseException as error:
        context.leave(run, error)
        raise
    return run


def _find_parent(spec: Spec, outer: Run | None) -> Link | None:
    if outer and outer.spec.control.is_same(spec.control):
        return outer.ledger.link
    parent = context.inherited_parent(spec.control)
    if parent is None:
        return None
    target = spec.output.target
    has_atomic_parents_target = target.name and os.environ.get(context.PARENT_ATOMIC) == target.name
    if has_atomic_parents_target and not outer and parent.status is InstanceStatus.RUNNING:
        raise UsageError(
            f"{spec.start.name} was started in another process or thread of the atomic job "
            f"{parent.job}, so it cannot share that job's transaction on {target}. Call it "
            "directly inside the block, or switch atomic off."
        )
    return Link(id=parent.id, guid=parent.guid, root_id=parent.root_id, root_guid=parent.root_guid)


def _find_unit(spec: Spec, outer: Run | None, *, atomic: bool) -> Unit:
    """The unit of an enclosing atomic job with the same target, or else a new one."""
    target = spec.output.target
    while outer:
        if outer.output.target.is_same(target):
            if outer.unit.target:
                outer.check()
                return outer.unit
            outer.free_target("a nested job")
        outer = outer.outer
    if atomic:
        return Atomic(target.share(lambda: Ledger(spec.control).read(ids.clock)))
    return Unit()
