"""The manual's pages, and the examples on them.

```python   runs as a script; one that begins with `# name.py` is only saved under that name
```sh       runs in bash, and must exit 0 (write `|| echo "exit $?"` after a command that fails)
```text     right after an sh block, with no line between: exactly what that prints
```sql      runs on the control database, etlmanage.db
<!-- setup  up to `-->`: Python that readers do not see, to make data or to assert a result
<!-- not run: WHY -->   leaves out the next block

Each `postgresql://etl@localhost/NAME` stands for a new database on the tests' server.
"""

import re
from dataclasses import dataclass

from tests.support.processes import ROOT

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*/*.md"))
POSTGRESQL_URL = re.compile(r"(?P<scheme>postgresql[+\w]*)://etl@localhost/(?P<database>\w+)")
BLOCK = re.compile(
    r"^<!-- setup\n(?P<setup>.*?)^-->"
    r"|^(?P<left_out><!-- not run: [^\n]+ -->\n+)?```(?P<kind>\w*)\n(?P<code>.*?)^```"
    r"(?:\n```text\n(?P<prints>.*?)^```)?",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True, kw_only=True)
class Example:
    kind: str
    code: str
    prints: str | None = None


def examples(page):
    for block in BLOCK.finditer(page.read_text()):
        if block["setup"]:
            yield Example(kind="setup", code=block["setup"])
        elif block["kind"] in ("python", "sh", "sql") and not block["left_out"]:
            yield Example(kind=block["kind"], code=block["code"], prints=block["prints"])


def readme_script(*, target):
    """The README's script for another target. It first makes its source, with orders 1 and 2."""
    shop = """
import sqlite3
sqlite3.connect("shop.db").executescript('''
    CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, updated_at DATETIME);
    REPLACE INTO orders VALUES (1, '2025-01-01 09:00:00Z'), (2, '2025-02-02 10:00:00Z');''')
"""
    code = next(example.code for example in examples(README) if example.kind == "python")
    code = POSTGRESQL_URL.sub("sqlite:///shop.db", code)
    return shop + code.replace("sqlite:///warehouse.db", target)
