"""The columns that a pair of servers is tested with, and what must become of their values."""

import itertools
from dataclasses import dataclass

from tests.support.values import meanings
from tests.support.values.families import FAMILIES, Columns, Family
from tests.support.values.sessions import BERLIN, UTC, Zone

FIRST_ID = 101
"""The row before it has only NULLs. A key is thus never the number of its row."""
REFUSED = "refused"


@dataclass(frozen=True, kw_only=True)
class Route:
    """One column of the source, and the column of the same name in the target."""

    family: Family
    source_type: str
    target_type: str
    target: Columns
    values: list[str]
    is_alone: bool
    """Whether it needs a write of its own, as one that may be refused does."""
    zone: Zone | None = None
    """That of `write(..., timezone=)`."""

    def __str__(self):
        return f"{self.family.title}, {self.source_type} into {self.target_type}"

    @property
    def rows(self):
        """The name of each value, by its row's id."""
        return dict(enumerate(self.values, FIRST_ID))

    def sent(self, name):
        return self.family.meaning(self.family.values[name])

    def expected(self, trip):
        """By each row's id: the meaning that the target must have, None for NULL, or REFUSED."""
        return {id: self._expected(name, trip) for id, name in self.rows.items()}

    def _expected(self, name, trip):
        family, target = self.family, self.target
        if family.changes_zone:
            return self._in_zone(self.sent(name), trip)
        if name in target.rounds:
            return REFUSED if trip.way == "copy" else family.meaning(target.rounds[name])
        if name in target.becomes:
            return target.becomes[name] and family.meaning(target.becomes[name])
        return REFUSED if name in family.refused_by(target) else self.sent(name)

    def _in_zone(self, moment, trip):
        zones = {self.zone} if self.zone else {trip.source.zone, trip.target.zone} - {None}
        if len(zones) > 1:
            return REFUSED
        *_, offset = meanings.duration("00:00:00" + next(iter(zones), UTC).offset)
        if moment.has_zone:
            return meanings.Moment(moment.seconds + offset, has_zone=False)
        return meanings.Moment(moment.seconds - offset, has_zone=True)


def routes(source, target, *, is_exhaustive):
    """By their columns' names."""
    found = (route for family in FAMILIES for route in _of(family, source, target, is_exhaustive))
    return {f"c{number:03}": route for number, route in enumerate(found)}


def _of(family, source_server, target_server, is_exhaustive):
    """Unless `is_exhaustive`, a type refuses each value from only the first type that has it."""
    sources = [(c, sql) for c in family.columns if c.sends for sql in c.on(source_server)]
    targets = [(c, sql) for c in family.columns if c.takes for sql in c.on(target_server)]
    tried = set()
    for (source, source_type), (target, target_type) in itertools.product(sources, targets):
        if source.stands_in and target.stands_in:
            continue
        ends = {"source_type": source_type, "target_type": target_type}
        facts = {"family": family, "target": target, **ends}
        held = family.kept_by(source)
        if family.changes_zone:
            yield from (Route(**facts, values=held, is_alone=True, zone=z) for z in (None, BERLIN))
            continue
        if taken := [name for name in held if name in (*family.kept_by(target), *target.becomes)]:
            yield Route(**facts, values=taken, is_alone=False)
        for name in held:
            is_refused = name in (*family.refused_by(target), *target.rounds)
            if is_refused and (is_exhaustive or (target_type, name) not in tried):
                tried.add((target_type, name))
                yield Route(**facts, values=[name], is_alone=True)
