"""`make schema`: writes the files that are made from the code. Tests hold them current."""

import re

import click
from mako.lookup import TemplateLookup

from etlmanage.cli import SECTIONS, main
from etlmanage.ledger.schema import migrate
from tests.support import api_reference
from tests.support.processes import ROOT
from tests.support.values import copy_types
from tests.support.values import page as values_page

SERVERS = ["sqlite", "postgresql", "mariadb"]
SCHEMA = ROOT / "schema"
CLI_PAGE = ROOT / "docs" / "reference" / "cli.md"
MARKER = "<!-- The rest is generated from the commands by `make schema`. -->\n"


def files():
    """Each path with the text that it should hold."""
    return {
        **dict(schema_files()),
        CLI_PAGE: cli_page(),
        ROOT / "docs" / "reference" / "api.md": api_reference.render(),
        values_page.PAGE: values_page.render(),
        copy_types.PAGE: copy_types.render(),
    }


def schema_files():
    templates = TemplateLookup([str(SCHEMA)])
    for server in SERVERS:
        tables = re.sub(r" +\n", "\n", migrate.tables_sql(server)).expandtabs(4)
        # The same text from SQLAlchemy 2.0 and 2.1.
        tables = re.sub(r" RETURNING \S+_num", "", tables).replace("DEFAULT (0)", "DEFAULT 0")
        yield SCHEMA / server / "tables.sql", _headed("migrations/", tables)
        for template in sorted(SCHEMA.glob("*.sql.mako")):
            text = templates.get_template(template.name).render(server=server)
            yield SCHEMA / server / template.stem, _headed(f"schema/{template.name}", text)


def _headed(source, text):
    return f"-- Generated from {source} by `make schema`.\n\n{text.strip()}\n"


def cli_page():
    parts = [CLI_PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER]
    root = click.Context(main, info_name="etlmanage", terminal_width=80, help_option_names=[])
    for title, commands in SECTIONS.items():
        parts.append(f"## {title}\n")
        for context in (leaf for command in commands for leaf in leaves(command, root)):
            name = context.command_path.removeprefix("etlmanage ")
            shared = r"(?m)^  --url URL .*\n(    +.*\n)*"
            text = re.sub(shared, "", context.get_help()).replace("Options:\n\n", "")
            parts.append(f"### {name}\n\n```text\n{text}\n```\n")
    return "\n".join(parts)


def leaves(command, parent):
    context = click.Context(command, parent, info_name=command.name)
    if isinstance(command, click.Group):
        for one in command.commands.values():
            yield from leaves(one, context)
    else:
        yield context


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
