"""What the jobs of the scene may do to the warehouse, and what they must do or report.

The model does not predict a run. It is shown the warehouse after each, judges the step from the
state before, and goes on from what it saw. So one set of rules serves whole and killed runs.
"""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum

from tests.support.life.scene import Load


class Fault(Enum):
    LOST = "a row is lost"
    DOUBLED = "a row is doubled"
    BROUGHT_BACK = "a removed row is brought back"
    MISSED = "a row is neither loaded nor reported"
    UNASKED = "a window is changed that may not be"
    FALSE_ALARM = "a false alarm"


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a command has asked of the runs that follow it."""

    days: frozenset = frozenset()
    may_shrink: bool = False


UNASKED = Request()


@dataclass(kw_only=True)
class Window:
    load: Load
    seen: set
    """The ids that it had at its load, or at the last whole run."""
    lowest: int = 0
    counted: set = field(default_factory=set)
    """The ids that it had at its load or its `accept`, less those that were taken over."""
    late: set = field(default_factory=set)
    """The ids that have come since its load."""
    left_since: set = field(default_factory=set)
    """Those that a later window's mending took, which comes after its run's recount."""
    was_always_mendable: bool = True
    """In each run since its load. A finding may outlast the obstacle that led to it."""


def ids(rows):
    return {row.id for row in rows}


def on(day, rows):
    return {row for row in rows if row.day == day}


class Model:
    def __init__(self, setup, faults):
        self.setup, self._faults = setup, faults
        self.versions = []
        self.source = set()
        self.windows = {}
        self.copy = set()
        self.removed = set()
        """The rows that someone else has deleted from the copy, until their day has them again."""
        self.summed = set()
        self.released = set()
        """The removed rows that a person has agreed to drop from the sums."""
        self.sums_keep_old_output = False

    def hold(self, condition, fault, facts):
        if fault in self._faults:
            assert condition, f"{fault.value}: {facts}"

    def hold_none(self, rows, fault, where):
        self.hold(not rows, fault, f"{sorted(rows)} {where}")

    # What other programs do.

    def put_in_source(self, row):
        is_there = row.id in ids(on(row.day, self.source))
        self.source = {other for other in self.source if other.id != row.id} | {row}
        if row.day in self.windows and not is_there:
            self.windows[row.day].late.add(row.id)

    def delete_in_copy(self, row):
        self.copy.remove(row)
        self.removed.add(row)

    # The copy.

    def judge_copy(self, rows, loads, request):
        """Judge what runs of `copy`, whole or killed, have left."""
        written = {
            day
            for day, load in loads.items()
            if day not in self.windows or self.windows[day].load != load
        }
        new_days = written - set(self.windows)
        new_input = {row for row in self.source if row.day in new_days}
        before, after = self.copy, set(rows)

        self.hold_none(Counter(rows) - Counter(after), Fault.DOUBLED, "in the copy")
        self.hold_none(new_input - after, Fault.LOST, "at the first load")
        lost = {row for row in before - after if not self._may_go(row, after, request)}
        self.hold_none(lost, Fault.LOST, "from the copy")

        added = after - before - new_input
        self.hold_none(self._doubles(added, after - new_input), Fault.DOUBLED, "in the copy")
        unasked = {row for row in added if row.day not in request.days}
        back = {row for row in unasked if row.id in ids(on(row.day, self.removed))}
        self.hold_none(back, Fault.BROUGHT_BACK, "into the copy")
        self.hold_none(added - self.source, Fault.UNASKED, "are not the source's")
        if not self.setup.is_plain:
            self.hold_none(written - new_days - request.days, Fault.UNASKED, "loaded again")
        for day in written:
            lacking = ids(on(day, self.source)) - ids(after)
            self.hold_none(lacking, Fault.MISSED, f"by the load of day {day}")

        self.copy = after
        if self.setup.is_plain and self.setup.has_keys:
            self._note_departures(before - after, new_input)
        self._note_loads({day: loads[day] for day in written})
        if request.may_shrink:
            self.released |= {row for row in self.removed if row.day in request.days}
        self.removed = {row for row in self.removed if row.id not in ids(on(row.day, after))}
        for day, window in self.windows.items():
            if not self._is_mendable(day):
                window.was_always_mendable = False

    def _may_go(self, row, after, request):
        if request.may_shrink and row.day in request.days:
            return True
        if self.setup.deletes_missing and row.id not in ids(self.source):
            return True
        successors = {new for new in after & self.source if new.id == row.id}
        if self.setup.has_keys:
            return bool(successors)
        return row.day in request.days and bool(on(row.day, successors))

    def _doubles(self, added, rows):
        """The added rows whose order is now there more often than it was.

        `rows` are without new input: an update into a later window is rightly there again.
        """
        before, after = Counter(row.id for row in self.copy), Counter(row.id for row in rows)
        return {row for row in added if after[row.id] > max(before[row.id], 1)}

    def _note_departures(self, gone, new_input):
        """Only a plain copy with keys deducts the rows that later windows have taken over."""
        for row in gone:
            window = self.windows[row.day]
            if row.id in ids(new_input):
                window.counted.discard(row.id)
            elif row.id in ids(new for new in self.copy if new.day > row.day):
                window.left_since.add(row.id)

    def _note_loads(self, loads):
        for day, load in loads.items():
            held = ids(on(day, self.source))
            self.windows[day] = Window(load=load, seen=held)
            self.count_from_what_was_seen(day)

    def judge_whole_copy(self, today, late_days):
        """Judge a run of `copy` that succeeded, and after which those days have `late_rows`."""
        self.hold_none(set(range(today)) - set(self.windows), Fault.MISSED, "are not loaded")
        for day, window in self.windows.items():
            held = ids(on(day, self.source))
            if day in late_days:
                self.hold(window.late, Fault.FALSE_ALARM, f"day {day} had no late row")
                self.hold(
                    not window.was_always_mendable, Fault.FALSE_ALARM, f"day {day} can be mended"
                )
            elif len(held) > min(window.lowest, len(window.counted)):
                lacking = held - window.counted - ids(on(day, self.copy))
                self.hold_none(lacking, Fault.MISSED, f"came late into day {day}")
            window.seen = held
            window.counted -= window.left_since
            window.left_since.clear()
            if self.source:
                window.lowest = min(window.lowest, len(held))

    def judge_deletions(self):
        if self.setup.deletes_missing:
            self.hold_none(ids(self.copy) - ids(self.source), Fault.MISSED, "are not deleted")

    def _is_mendable(self, day):
        if not self.setup.is_plain or on(day, self.removed):
            return False
        return self.setup.has_keys or not self.has_moved_into({day})

    def has_moved_into(self, days):
        """Whether the copy has an order of those days under another day."""
        inside = ids(row for row in self.source if row.day in days)
        return bool(inside & ids(row for row in self.copy if row.day not in days))

    def has_gone_from(self, day):
        """Whether that day was loaded with an order that the source no longer has there."""
        return bool(ids(on(day, self.copy | self.removed)) - ids(on(day, self.source)))

    def count_from_what_was_seen(self, day):
        """After a load or an `accept`.

        A row that only the copy has counts too: if it is taken over, no count can tell that it had
        left before.
        """
        window = self.windows[day]
        window.lowest = len(window.seen)
        window.counted = window.seen | ids(on(day, self.copy | self.removed))

    # The sums.

    def judge_sums(self, sums, request):
        """Judge what runs of `sums`, whole or killed, have left."""
        days = Counter(day for day, _ in sums)
        self.hold_none(days - Counter(set(days)), Fault.DOUBLED, "have two sums")
        after = {row for day, v in sums for row in on(day, self.versions) if row.v & v}
        total = sum(v for _, v in sums)
        self.hold(total == sum(row.v for row in after), Fault.DOUBLED, f"in the sums {sums}")

        self.released |= {row for row in self.removed if row.day in request.days}
        must_stay = self.copy | (self.removed - self.released)
        self.hold_none((self.summed & must_stay) - after, Fault.LOST, "from the sums")
        self.hold_none(after - self.summed - self.copy, Fault.BROUGHT_BACK, "into the sums")
        self.summed = after

    def judge_whole_sums(self):
        """Judge a run of `sums` that succeeded, after a whole run of `copy`."""
        for day in self.windows:
            if self.sums_keep_old_output and on(day, self.removed):
                continue
            summed = on(day, self.summed)
            self.hold_none(on(day, self.copy) - summed, Fault.MISSED, "by the sums")
            self.hold_none(summed - self.copy - self.removed, Fault.DOUBLED, "in the sums")

    def judge_stopped_sums(self, before):
        """A consumer that stops has not begun to count an order twice."""
        outdated = ids(self.summed - self.copy - self.removed)
        newer = {row for row in self.summed - before if row.id in outdated}
        self.hold_none(newer, Fault.DOUBLED, "in the sums")

    # The other findings.

    def has_cause(self, job, kind):
        causes = {
            ("copy", "emptied"): self.removed and not self.copy,
            ("copy", "mass_delete"): self.setup.deletes_missing and not self.source,
            ("sums", "target_changed"): self.removed,
        }
        return bool(causes.get((job, kind)))
