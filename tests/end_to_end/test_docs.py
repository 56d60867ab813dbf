"""Runs every example of the manual. A page's blocks run in order, in one empty folder.

```python   runs as a script; one that begins with `# name.py` is only saved under that name
```sh       runs in bash, and must exit 0 (write `|| echo "exit $?"` after a command that fails)
```sql      runs on the control database, etlmanage.db in that folder
<!-- setup  up to `-->`: Python that readers do not see, to make data or to assert a result
<!-- not run: WHY -->   leaves out the next block
"""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, sql

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*/*.md"))]
BLOCK = re.compile(
    r"^<!-- setup\n(?P<setup>.*?)^-->"
    r"|^(?P<left_out><!-- not run: [^\n]+ -->\n+)?```(?P<kind>\w*)\n(?P<code>.*?)^```",
    re.DOTALL | re.MULTILINE,
)


def examples(page):
    for block in BLOCK.finditer(page.read_text()):
        if block["setup"]:
            yield "python", block["setup"]
        elif block["kind"] in ("python", "sh", "sql") and not block["left_out"]:
            yield block["kind"], block["code"]


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.name)
def test_every_example_runs(page, script, tmp_path, request):
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if "WAREHOUSE_URL" in page.read_text():
        env["WAREHOUSE_URL"] = request.getfixturevalue("postgres").new_database()
    for kind, code in examples(page):
        if kind == "sql":
            for statement in filter(str.strip, code.split(";")):
                sql(f"sqlite:///{tmp_path / 'etlmanage.db'}", statement.replace(":", r"\:"))
        elif kind == "sh":
            shell = script.command("bash", "-euo", "pipefail", "-c", code, env=env)
            assert shell.wait() == 0, f"{code}\n{shell.output}"
        elif named := re.match(r"# (\S+\.py)\n", code):
            (tmp_path / named[1]).write_text(code)
        else:
            script.run(code, env=env)


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples" / "README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), f"{target} does not exist"
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in anchors, f"{target} has no heading {anchor}"
