"""Every type of each source, mirrored into each target: exact, or refused with a way past it.

tests/support/values/samples.py has the values, and says which of them a target must refuse.
--exhaustive adds queries for every pair, more sessions, and each refusal from each type.
"""

import itertools
import re
import shlex
from contextlib import ExitStack, closing
from dataclasses import dataclass

import pytest

from etlmanage import ControlDb, WorkFailed, job_instance
from tests.support import cli
from tests.support.mirrors import increments, problems, run
from tests.support.values import families, meanings, sessions
from tests.support.values.copy_types import COPY_TYPES
from tests.support.values.samples import (
    SOURCES,
    TARGETS,
    USER_TYPES,
    Sample,
    declared_types,
    samples,
)
from tests.support.values.stores import STORES

pytestmark = [pytest.mark.each_server, pytest.mark.filterwarnings("ignore:Did not recognize type")]

PAIRS = list(itertools.product(SOURCES, TARGETS))
UNSTEADY_IN_QUERY = {"postgresql": ("TSTZRANGE", "visit"), "mariadb": ("BIT(8)",)}
"""Their text follows the session's zone, or has no zeros in front by mysql-connector."""
QUERY = "SELECT * FROM things"


@dataclass(frozen=True, kw_only=True)
class Cell:
    """The only value of one row. Without a name, it is NULL."""

    column: str
    sample: Sample
    name: str | None

    def __str__(self):
        return f"{self.sample}: {self.name}"

    @property
    def is_null(self):
        return self.name in (None, "0000-00-00")

    def is_meant_by(self, text, sql=""):
        """Whether that is the value's text in a column of that type."""
        if text is None or self.is_null:
            return text is None and self.is_null
        meaning = self.sample.family.meaning
        sent = meaning(self.sample.text(self.name))
        if sql == "LONGTEXT" and self.name in families.IN_HOURS:
            sent = meaning(families.IN_HOURS[self.name])
        if isinstance(sent, meanings.Moment) and sql.startswith("DATETIME"):
            sent = sent._replace(has_zone=False)  # in UTC
        return meaning(text) == sent


class Scene(ExitStack):
    """A source with a column for each type, in which each row has one value."""

    def __init__(self, database, source, target):
        super().__init__()
        self.servers = {"source": source, "target": target}
        self.source = self.enter_context(closing(STORES[source](database(source))))
        self.target = self.enter_context(closing(STORES[target](database(target))))
        if source == "postgresql":
            run(self.source.url, *USER_TYPES)

    def fill(self, table, cells, key=""):
        """`cells` are by their rows' ids."""
        types = {
            "id": f"INTEGER {key}",
            **{cell.column: cell.sample.sql for cell in cells.values()},
        }
        rows = [
            {
                "id": str(id),
                **({cell.column: cell.sample.text(cell.name)} if cell.name is not None else {}),
            }
            for id, cell in cells.items()
        ]
        self.source.create(table, types)
        self.source.fill(table, types, rows)

    def mirror(self, tables, turn=0, **options):
        """Run the job. With each `turn`, both sides get another driver and other settings."""
        source, target = self._database("source", turn), self._database("target", turn)
        with job_instance("shop", target=target) as job:
            return job.mirror(source, tables, **options)

    def _database(self, side, turn):
        choices = sessions.sessions(side, self.servers[side])
        session = choices[turn % len(choices)]
        if session.driver == "mysqldb":
            pytest.importorskip("MySQLdb")  # it is built from source, so only CI installs it
        return session.database(getattr(self, side).url)

    def copied(self, table):
        """The copy's types, and for each column the text of each value by its row's id."""
        types = declared_types(self.target.url, table)
        types = {name: sql for name, sql in types.items() if re.fullmatch(r"c\d+", name)}
        return types, self.target.texts(table, types)


def kept_cells(source, target):
    cells = [
        Cell(column=f"c{place}", sample=sample, name=name)
        for place, sample in enumerate(samples(source))
        for name in [None, *sample.kept_by(target)]
    ]
    return dict(enumerate(cells, 1))


def require_none(faults):
    if text := "\n".join(faults):
        pytest.fail(text, pytrace=False)


def trips():
    """Each pair once, with sessions taking turns. The rest is exhaustive."""
    for place, (source, target) in enumerate(PAIRS):
        for origin, shift in itertools.product(["table", "query"], range(3)):
            usual = "query" if (place + place // 4) % 4 == 1 else "table"
            is_usual = origin == usual and shift == 0
            yield pytest.param(
                source,
                target,
                origin,
                place + 3 * shift,
                id=f"{source}-{target}-{origin}-{shift}",
                marks=() if is_usual else pytest.mark.exhaustive,
            )


@pytest.mark.parametrize(("source", "target", "origin", "turn"), list(trips()))
def test_each_value_arrives_and_stays_and_an_edit_of_it_is_found(
    database, source, target, origin, turn
):
    cells = kept_cells(source, target)
    if origin == "query":
        unsteady = UNSTEADY_IN_QUERY.get(source, ())
        cells = {id: cell for id, cell in cells.items() if cell.sample.sql not in unsteady}
    # The driver changes only for a table, since the drivers tell a query's types more or less well.
    next_turn = turn + 4 if origin == "table" else turn + (1 if turn % 3 < 2 else -1)
    things = {"things": QUERY if origin == "query" else "things"}
    with Scene(database, source, target) as scene:
        scene.fill("things", cells)
        scene.mirror(things, turn)
        types, texts = scene.copied("things")
        if origin == "table":
            assert {cell.sample.sql: types[cell.column] for cell in cells.values()} == {
                sql: copies[TARGETS.index(target)] for sql, copies in COPY_TYPES[source].items()
            }
        require_none(
            f"{cell} is {texts[cell.column].get(id)!r:.80} in {types[cell.column]}"
            for id, cell in cells.items()
            if not cell.is_meant_by(texts[cell.column].get(id), types[cell.column])
        )

        cli("verify", "shop")
        again = scene.mirror(things, next_turn)["things"]
        assert (again.inserted, again.deleted, list(again.ddl)) == (0, 0, [])
        assert (len(increments()), problems()) == (1, [])

        # Each row gets the id of the next one, and so differs from that in one value.
        moves = dict(next_in_column(cells))
        cases = " ".join(f"WHEN {id} THEN {next_id}" for id, next_id in moves.items())
        run(scene.target.url, f"UPDATE things SET id = CASE id {cases} ELSE id END")
        cli("verify", "shop")
        scene.mirror(things, turn)
        [problem] = ControlDb().check()
        assert f" {len(moves)} rows had other values" in problem.text


def next_in_column(cells):
    for (id, cell), (next_id, next_cell) in itertools.pairwise(cells.items()):
        if cell.column == next_cell.column and not (cell.is_null and next_cell.is_null):
            yield id, next_id


@pytest.mark.parametrize("turn", [1, 2])
@pytest.mark.parametrize("source", SOURCES)
def test_no_two_values_have_one_hash(database, source, turn):
    target = source if source in TARGETS else "postgresql"
    cells = {id: cell for id, cell in kept_cells(source, target).items() if not cell.is_null}
    with Scene(database, source, target) as scene:
        scene.fill("things", cells)
        scene.mirror("things", turn, exclude_columns=["things.id"])
        counts = run(scene.target.url, "SELECT count(*), count(DISTINCT row_hash) FROM things")
    assert counts == [(len(cells), len(cells))]


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_a_value_without_a_place_is_refused_and_the_advised_query_gets_past_it(
    database, source, target, pytestconfig
):
    cells = [
        Cell(column="c0", sample=sample, name=name)
        for sample in samples(source)
        for name in sample.refused_by(target)
    ]
    if not pytestconfig.getoption("exhaustive"):
        cells = list({cell.sample.family.title: cell for cell in cells}.values())
    faults = []
    with Scene(database, source, target) as scene:
        for number, cell in enumerate(cells):
            table = f"t{number}"
            scene.fill(table, {7: cell}, key="PRIMARY KEY")
            try:
                scene.mirror(table)
                faults.append(f"{cell} is not refused: {scene.copied(table)}")
                continue
            except WorkFailed as refusal:
                facts, _, words = str(refusal).partition("the command takes: ")
            assert all(part in facts for part in (f"RowsRefused: {table} ", "column c0", "(id=7)"))
            *_, name, query = shlex.split(words)
            scene.mirror({name: query})
            types, texts = scene.copied(table)
            text = texts["c0"][7]
            if re.search("BLOB|BYTEA", types["c0"]):
                text = bytes.fromhex(text).decode()
            if cell.sample.sql.endswith("[]"):
                text = text.replace("{", "[").replace("}", "]")
            if not cell.is_meant_by(text):
                faults.append(f"{cell} is {text!r} by {query}")
    require_none(faults)
