"""`make dbt`: runs docs/how-to/dbt.md with a real dbt, which lies in an environment of its own."""

import os
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import sqlalchemy as sa

from tests.support import ROOT, Postgres, Scripts
from tests.support.mirrors import columns, run

PAGE = (ROOT / "docs" / "how-to" / "dbt.md").read_text()
FILES = re.findall(r"^```\w+\n(?:#|--) (models/\S+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
[COMMAND] = re.findall(r"^```sh\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
PROJECT = "name: shop\nprofile: shop\nflags:\n  send_anonymous_usage_stats: false\n"
PROFILE = """
shop:
  target: dwh
  outputs:
    dwh: {{type: postgres, host: {0.host}, port: {0.port}, user: {0.username},
           password: "{0.password}", dbname: {0.database}, schema: marts}}
"""


def main():
    with Postgres() as server, TemporaryDirectory() as name, Scripts(name) as scripts:
        shop, dwh = server.new_database(), server.new_database()
        folder = Path(name)
        (folder / "models").mkdir()
        settings = {"dbt_project.yml": PROJECT, "profiles.yml": PROFILE.format(sa.make_url(dwh))}
        for path, text in [*FILES, *settings.items()]:
            (folder / path).write_text(text)
        programs = [Path(sys.executable).parent, ROOT / "build" / "dbt" / "bin"]
        env = {
            "SHOP_URL": shop,
            "DWH_URL": dwh,
            "ETLMANAGE_URL": f"sqlite:///{folder}/etlmanage.db",
            "DO_NOT_TRACK": "1",
            "PATH": os.pathsep.join([*map(str, programs), *os.get_exec_path()]),
        }

        def shell(command, code=0):
            process = scripts.command("sh", "-c", command, env=env)
            assert process.wait(timeout=300) == code, process.output
            return process.output

        def follow(what, *changes, then="true"):
            run(shop, *changes)
            shell(f"{COMMAND.strip()} && {then}")
            names = ", ".join(columns(shop, "orders"))
            rows = f"SELECT {names} FROM {{}} ORDER BY id"
            assert run(dwh, rows.format("marts.orders")) == run(shop, rows.format("orders"))
            revenue = run(dwh, "SELECT amount * 100 FROM marts.revenue")
            assert revenue == run(shop, "SELECT sum(cents) FROM orders")
            print(f"dbt has followed {what}.", flush=True)

        follow(
            "the first load",
            "CREATE TABLE orders (id int PRIMARY KEY, cents int, note text, code int)",
            "INSERT INTO orders SELECT n, n * 100, 'new', n FROM generate_series(1, 5) n",
        )
        follow(
            "an update and a deletion",
            "UPDATE orders SET cents = 1 WHERE id = 1",
            "DELETE FROM orders WHERE id = 2",
        )
        follow(
            "a new and a dropped column",
            "ALTER TABLE orders ADD region text, DROP note",
            "UPDATE orders SET region = 'north' WHERE id > 3",
        )
        assert "source_changed" in shell("etlmanage check", code=1)

        run(dwh, "CREATE VIEW marts.codes AS SELECT code FROM raw.orders")
        run(shop, "ALTER TABLE orders ALTER code TYPE text")
        assert "views prevent that: marts.codes" in shell(COMMAND, code=1)
        run(dwh, "DROP VIEW marts.codes")
        follow("another type", "SELECT", then="dbt build --full-refresh")


if __name__ == "__main__":
    main()
