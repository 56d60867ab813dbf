"""The manual's table of types, from the results that the conformance suite requires."""

import re

from tests.support.processes import ROOT
from tests.support.values.families import FAMILIES, TEXT

PAGE = ROOT / "docs" / "reference" / "values.md"
_TABLE = re.compile(r"(?<=<!-- types -->\n).*?(?=<!-- /types -->)", re.DOTALL)
SERVERS = {
    "postgresql": "PostgreSQL",
    "mariadb": "MariaDB",
    "sqlite": "SQLite",
    "duckdb": "DuckDB",
    "delta": "Delta",
    "firebird": "Firebird",
}


def render():
    """The page as it is, with the table as it should be."""
    rows = [("Family, and the target's column", "Kept", "Refused"), ("---",) * 3]
    for family in FAMILIES:
        rows.append((f"**{family.title}:** {_listed(family, family.values)}", "", ""))
        for columns in family.columns:
            if columns.takes:
                rows.append((_types(columns), _kept(family, columns), _refused(family, columns)))
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return _TABLE.sub(lambda _: table, PAGE.read_text(encoding="utf-8"))


def _types(columns):
    if columns.types == TEXT:
        return "Text of any length, on every target"
    servers = {}
    for server, name in SERVERS.items():
        for sql in columns.on(server):
            servers.setdefault(sql, []).append(name)
    return "; ".join(f"{', '.join(names)} `{sql}`" for sql, names in servers.items())


def _kept(family, columns):
    kept = family.kept_by(columns)
    if len(kept) == len(family.values):
        return "all"
    parts = [f"`{name}` as `{text or 'NULL'}`" for name, text in columns.becomes.items()]
    if kept:
        parts.append("the others" if columns.keeps is None else _listed(family, kept))
    return "; ".join(parts)


def _refused(family, columns):
    if family.changes_zone:
        return "all, if the sessions' zones differ and `timezone=` names none"
    parts = []
    if columns.rounds:
        parts.append(f"{_listed(family, columns.rounds)} in a plain copy (other writes round)")
    if refused := family.refused_by(columns):
        parts.append("the others" if columns.refuses is None else _listed(family, refused))
    return "; ".join(parts)


def _listed(family, names):
    return ", ".join(f"`{name}`" if family.values[name] == name else name for name in names)
