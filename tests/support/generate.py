"""`make schema`: writes the files that are made from the code. tests/test_schema.py checks them."""

import re

from mako.lookup import TemplateLookup

from etlmanage.store import migrate
from tests.support.processes import ROOT

SERVERS = ["sqlite", "postgresql", "mariadb"]
SCHEMA = ROOT / "schema"


def schema_files():
    templates = TemplateLookup([str(SCHEMA)])
    for server in SERVERS:
        tables = re.sub(r" +\n", "\n", migrate.tables_sql(server)).expandtabs(4)
        yield SCHEMA / server / "tables.sql", _headed("migrations/", tables)
        for template in sorted(SCHEMA.glob("*.sql.mako")):
            text = templates.get_template(template.name).render(server=server)
            yield SCHEMA / server / template.stem, _headed(f"schema/{template.name}", text)


def _headed(source, text):
    return f"-- Generated from {source} by `make schema`.\n\n{text.strip()}\n"


if __name__ == "__main__":
    for path, text in schema_files():
        path.write_text(text, encoding="utf-8")
