"""A whole kind of target that is not SQL: `folder+file:///path`, whose commit renames a file.

A script's `connection` is a list, to which it adds rows that have an `increment_id`.
"""

import fcntl
import pickle
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from etlmanage.system import faults
from etlmanage.targets.base import Survey, Target
from etlmanage.targets.base_write import Write, Written, taken_over


@dataclass
class State:
    owner: str | None = None
    receipts: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)


def open_target(url):
    return Folder(url)


class Folder(Target):
    def __init__(self, url):
        self.name, self._folder = url, Path(url.partition("://")[2])

    def state(self):
        file = self._folder / "state"
        return pickle.loads(file.read_bytes()) if file.exists() else State()

    @contextmanager
    def changing(self, name):
        with (self._folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield (state := self.state())
            (self._folder / "next").write_bytes(pickle.dumps(state))
            with faults.around(f"target {name}"):
                (self._folder / "next").replace(self._folder / "state")

    def write(self, assignment):
        return FolderWrite(assignment, self)

    def take_over(self, blank, record, wait):
        with self.changing("takeover") as state:
            found = state.receipts.get(record.id, blank)
            state.receipts[record.id] = replace(found, epoch=max(found.epoch, blank.epoch))
        return state.receipts[record.id]

    def owner(self, control_guid, wait=None):
        if self.state().owner is None:
            with self.changing("owner") as state:
                state.owner = state.owner or control_guid
        return self.state().owner

    def receipts(self, ids, wait=None):
        return {id: one for id, one in self.state().receipts.items() if id in ids}

    def receipts_of(self, family):
        found = sorted(self.state().receipts.items())
        return [one for _, one in found if one.label.family == family]

    def survey(self, family, work_item, ids, wait=None):
        mine = (one for one in self.receipts_of(family) if one.label.work_item == work_item)
        return Survey(
            receipts=self.receipts(ids),
            newest=max(mine, key=lambda one: one.epoch, default=None),
            highest_increment=max(self.state().receipts, default=0),
        )

    def highest_id(self, wait=None):
        return max((one.epoch for one in self.state().receipts.values()), default=0)

    def relabel(self, labels, wait=None):
        with self.changing("relabel") as state:
            state.receipts |= {id: replace(state.receipts[id], label=labels[id]) for id in labels}

    def rows_by_increment(self, table, low, high):
        return Counter(row["increment_id"] for row in self.state().rows)

    def adopt(self, control_guid, family, work_items):
        with self.changing("adopt") as state:
            state.owner = control_guid
            for id, one in state.receipts.items():
                if one.label.family == family and one.label.work_item in work_items:
                    label = replace(one.label, control_guid=control_guid)
                    state.receipts[id] = replace(one, label=label)


class FolderWrite(Write):
    def __init__(self, assignment, target):
        super().__init__(assignment)
        self._target, self._id = target, assignment.record.id
        self._rows, self._clears = [], False

    def connection(self):
        self.was_used = True
        return self._rows

    def put(self, table, feed, declared, may_take):
        batches = (zip(*one.columns, strict=True) for one in feed.batches())
        rows = [{"n": n, "increment_id": self._id} for some in batches for (n,) in some]
        self._rows.extend(rows)
        return Written(rows=len(rows), added=len(rows))

    def commit(self, receipt):
        with self._target.changing("finish" if receipt.outcome else "checkpoint") as state:
            if state.receipts.get(self._id, receipt).epoch != receipt.epoch:
                raise taken_over(self.assignment.record)
            state.rows, state.receipts[self._id] = self._after(state), receipt
        self.roll_back()

    def clear(self, *, required, in_place=False):
        before = self.count_rows()
        self._clears = self.was_used = bool(self.assignment.tables)
        return before

    def count_rows(self):
        rows = sum(row["increment_id"] == self._id for row in self._after(self._target.state()))
        return {str(name): rows for name in self.assignment.tables}

    def wrote_by_hand(self):
        return self.was_used

    def count_if_cheap(self, table):
        return self.count_rows()[str(table)], bool(self._after(self._target.state()))

    def roll_back(self):
        self._rows.clear()
        self._clears = False

    close = roll_back

    def is_dirty(self):
        return bool(self._rows or self._clears)

    def write_marker(self):
        return len(self._rows)

    def wrote_since(self, mark):
        return len(self._rows) > mark

    def _after(self, state):
        kept = [row for row in state.rows if not (self._clears and row["increment_id"] == self._id)]
        return kept + self._rows
