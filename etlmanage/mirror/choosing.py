"""Which tables a call copies, and under which names."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from etlmanage.db import Fault
from etlmanage.errors import DatabaseError, SourceError, UsageError
from etlmanage.ledger.schema import tables as control_tables
from etlmanage.mirror.exclusions import with_exclusions
from etlmanage.mirror.sides import Sides
from etlmanage.mirror.tables import MirroredTable, fits, source_name, was_table
from etlmanage.model.frozen import frozen
from etlmanage.model.places import Places
from etlmanage.model.records import SourceRecord
from etlmanage.model.wording import did_you_mean
from etlmanage.servers.snapshots import Origin, Relation
from etlmanage.targets.sql import receipts
from etlmanage.targets.sql.own import records
from etlmanage.targets.sql.own.tables import OwnTable
from etlmanage.targets.table_names import TableName

log = logging.getLogger("etlmanage")

_Named = Mapping[str, str | sa.SelectBase | sa.TextClause | sa.TableClause]
TablesSpec = str | _Named | Iterable[str | sa.TableClause | _Named]

_OWN_TABLES = {
    *control_tables.metadata.tables,
    control_tables.VERSION_TABLE,
    *receipts.metadata.tables,
    "etl_receipt_open",
    records.table.name,
}


@frozen
class Request:
    """The arguments that say what to copy."""

    names: Sequence[str]
    """Names and patterns."""
    named: Mapping[str, Origin]
    """By a name in the target: a table's name, a query, or the text of one."""
    exclude: Sequence[str]
    exclude_columns: Sequence[str]
    target_schema: str | None

    @classmethod
    def of(
        cls, tables: Any, exclude: Any, exclude_columns: Any, target_schema: str | None
    ) -> Request:
        """Check the arguments. Raises UsageError."""
        names: list[str] = []
        named: dict[str, Origin] = {}
        for item in _listed("*" if tables is None else tables):
            if isinstance(item, Mapping):
                for name, origin in item.items():
                    if _text(name, "A key of tables=") in named:
                        raise _same_name(name)
                    named[name] = _origin(name, origin)
            else:
                names.append(_text(item, "An item of tables="))
        if not names and not named:
            raise UsageError("tables= is empty. Name a table, or leave it out for all of them.")
        return cls(
            names=names,
            named=named,
            exclude=[_text(item, "An item of exclude=") for item in _listed(exclude)],
            exclude_columns=[
                _text(item, "An item of exclude_columns=") for item in _listed(exclude_columns)
            ],
            target_schema=None if target_schema is None else _text(target_schema, "target_schema="),
        )

    def name_in_target(self, name: str) -> TableName:
        return TableName(schema=self.target_schema, name=name)


@frozen
class Choice:
    tables: list[MirroredTable]
    gone: list[SourceRecord]
    """The sources whose table was mirrored before, and is no longer there."""


class Chooser:
    """Matches a request against the source's catalog. `known` are the job's mirrors, by name."""

    def __init__(self, request: Request, sides: Sides, known: Mapping[str, SourceRecord]) -> None:
        self._request = request
        self._sides = sides
        self._known = known
        self._relations: dict[str | None, list[Relation]] = {}
        self._gone: dict[str, SourceRecord] = {}

    def choose(self) -> Choice:
        """Raises SourceError for a name, pattern or exclusion that matches nothing."""
        request = self._request
        chosen: dict[Relation, None] = {}
        for text in request.names:
            chosen.update(dict.fromkeys(self._chosen_by(text)))
        tables = [
            MirroredTable(origin=relation, name=request.name_in_target(relation.name))
            for relation in chosen
        ]
        for name, given in request.named.items():
            if (origin := self._origin_for(name, given)) is not None:
                tables.append(MirroredTable(origin=origin, name=request.name_in_target(name)))
        self._refuse_same_names(tables)
        for table in tables:
            self._gone.pop(table.source_name, None)
        if not tables and not self._gone:
            log.warning("No table is left to mirror: each is excluded, or may not be read.")
        tables = with_exclusions(tables, request.exclude_columns, self._sides, self._known)
        return Choice(tables=tables, gone=list(self._gone.values()))

    # Names and patterns.

    def _chosen_by(self, text: str) -> list[Relation]:
        if relation := self._find(text):
            return [] if self._is_excluded(relation) else [relation]
        present = [relation for relation in self._candidates(text) if self._matches(text, relation)]
        matched = [relation for relation in present if self._is_for_patterns(relation)]
        former = [relation for relation in self._former_tables if self._matches(text, relation)]
        if not matched and not former:
            raise self._matches_nothing(text)
        present_names = {str(relation) for relation in present}
        for relation in former:
            if str(relation) not in present_names and not self._is_excluded(relation):
                record = self._record_for(relation.name)
                assert record
                self._gone[record.name] = record
        wanted = [relation for relation in matched if not self._is_excluded(relation)]
        return [relation for relation in wanted if self._may_be_read(relation)]

    def _origin_for(self, name: str, given: Origin) -> Origin | None:
        """Find what an entry of a mapping stands for. None if that is a table that is gone."""
        if not isinstance(given, str):
            return given
        if relation := self._find(given):
            return relation
        record = self._record_for(name)
        if record and (record.tracked_by or "").lower() == self._unqualified(given).lower():
            self._gone[record.name] = record
            return None
        if len(given.split()) == 1:
            raise self._matches_nothing(given)
        return given.strip().rstrip(";")

    def _find(self, text: str) -> Relation | None:
        """Find the table or view of just this name: as it is spelled, or else in any case."""
        candidates = self._candidates(text)
        wanted = self._unqualified(text)
        exact = [relation for relation in candidates if str(relation) in (text, wanted)]
        in_any_case = [
            relation for relation in candidates if str(relation).lower() == wanted.lower()
        ]
        if not exact and len(in_any_case) > 1:
            names = " and ".join(map(str, in_any_case))
            raise UsageError(f"{text!r} may mean {names}. Spell it as one of them.")
        return next(iter(exact or in_any_case), None)

    def _candidates(self, text: str) -> list[Relation]:
        """The tables and views of the default schema, and of those that the text may begin with."""
        schemas: list[str | None] = [None]
        if "." in text:
            prefixes = [text[: dot.start()] for dot in re.finditer(r"\.", text)]
            for schema in self._schemas:
                is_named = any(fits(prefix, schema) for prefix in prefixes)
                if is_named and schema != self._default_schema:
                    schemas.append(schema)
        return [relation for schema in schemas for relation in self._relations_in(schema)]

    def _relations_in(self, schema: str | None) -> list[Relation]:
        if schema not in self._relations:
            with self._sides.read_source() as source:
                self._relations[schema] = sorted(source.relations(schema), key=str)
        return self._relations[schema]

    @cached_property
    def _schemas(self) -> list[str]:
        with self._sides.read_source() as source:
            return source.schemas()

    @cached_property
    def _default_schema(self) -> str:
        with self._sides.read_source() as source:
            return source.default_schema or ""

    def _unqualified(self, text: str) -> str:
        """Take the default schema off a name."""
        schema, dot, name = text.partition(".")
        return name if dot and schema.lower() == self._default_schema.lower() else text

    def _matches(self, pattern: str, relation: Relation) -> bool:
        """Whether a pattern matches. One without a schema is for the default schema."""
        if "." not in pattern:
            return relation.schema is None and fits(pattern, relation.name)
        in_full = f"{relation.schema or self._default_schema}.{relation.name}"
        return fits(pattern, in_full) or fits(pattern, str(relation))

    def _is_excluded(self, relation: Relation) -> bool:
        return any(
            (fits(pattern, relation.name) or self._matches(pattern, relation))
            and not self._is_spelled_as_another(pattern, relation)
            for pattern in self._request.exclude
        )

    def _is_spelled_as_another(self, text: str, relation: Relation) -> bool:
        """Whether the text is the exact name of a table that differs from this one only by case."""
        spellings = (text, self._unqualified(text))
        return any(
            other.name != relation.name
            and other.name.lower() == relation.name.lower()
            and (other.name in spellings or str(other) in spellings)
            for other in self._relations_in(relation.schema)
        )

    def _is_for_patterns(self, relation: Relation) -> bool:
        is_or_was_table = relation.is_table or was_table(self._record_for(relation.name), relation)
        if not is_or_was_table or relation.name.lower() in _OWN_TABLES:
            return False
        if not self._sides.are_same:
            return True
        schema = self._request.target_schema
        is_in_target_schema = relation.schema == (
            None if schema == self._default_schema else schema
        )
        is_output = relation.name in self._request.named or self._record_for(relation.name)
        return not (is_in_target_schema and is_output)

    def _may_be_read(self, relation: Relation) -> bool:
        """Whether the role has ever had the right. If it has lost that, the table is to fail."""
        if self._record_for(relation.name):
            return True
        try:
            with self._sides.read_source() as source:
                source.try_reading(relation)
        except DatabaseError as error:
            if self._sides.source.fault(error) is not Fault.NO_RIGHT:
                return True  # the error comes again in its turn, and stops no other table
            log.info("%s is left out: this role may not read it.", relation)
            return False
        return True

    def _matches_nothing(self, text: str) -> SourceError:
        hint = did_you_mean(text, map(str, self._candidates(text)))
        return SourceError(
            f"{text!r} matches no table in {self._sides.source}.{hint} Nothing was copied. Correct "
            "it, with its schema if that is not the default one. A view must be named in full."
        )

    # Tables that were there before.

    def _record_for(self, name: str) -> SourceRecord | None:
        return self._known.get(source_name(self._request.name_in_target(name)))

    @cached_property
    def _former_tables(self) -> list[Relation]:
        """The tables of this database that the job has mirrored under their own name."""
        place = self._sides.source.place()
        return [
            relation
            for record in self._known.values()
            if not Places.parse(record.places).is_other(place)
            for relation in _readings_of(record.tracked_by)
            if self._record_for(relation.name) is record
        ]

    # The chosen tables.

    def _refuse_same_names(self, tables: list[MirroredTable]) -> None:
        with self._sides.read_target() as target:
            folded = OwnTable(
                target.connection, TableName(None, ""), source_server=""
            ).definition.folded
        seen: dict[str, MirroredTable] = {}
        for table in tables:
            first = seen.setdefault(folded(table.name.name), table)
            if first is not table:
                origins = " and ".join(clash.tracked_by or "a query" for clash in (first, table))
                raise _same_name(f"{table.name} ({origins})")


def _readings_of(tracked_by: str | None) -> Iterator[Relation]:
    """The tables that a stored name may stand for, since a name may hold dots of its own."""
    if tracked_by is None:
        return
    yield Relation(schema=None, name=tracked_by)
    for dot in re.finditer(r"\.", tracked_by):
        yield Relation(schema=tracked_by[: dot.start()], name=tracked_by[dot.end() :])


def _listed(given: Any) -> list[Any]:
    is_single = isinstance(given, (str, Mapping)) or not isinstance(given, Iterable)
    return [given] if is_single else list(given)


def _text(given: Any, what: str) -> str:
    if isinstance(given, sa.TableClause):
        return str(given.fullname)
    if not isinstance(given, str) or not given:
        raise UsageError(
            f'{what} must be a name, not {given!r}. For a query, write tables={{"name": query}}.'
        )
    return given


def _origin(name: str, given: Any) -> Origin:
    if isinstance(given, sa.TextClause):
        return given.columns()
    if isinstance(given, sa.SelectBase):
        return given
    return _text(given, f"What tables= gives for {name!r}")


def _same_name(name: str) -> UsageError:
    return UsageError(
        f"Two tables would be called {name} in the target. Nothing was copied. Exclude one, or "
        'give it a name of its own, as in tables={"other_name": "schema.table"}.'
    )
