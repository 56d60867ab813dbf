"""Runs every example of the manual: see tests/support/manual.py.

A page's blocks run in order, in one empty folder. The pages of the start share theirs.
"""

import re
from functools import cache

import pytest

from tests.support import ROOT, sql
from tests.support.manual import BLOCK, PAGES, POSTGRESQL_URL, README, examples

LISTED = [ROOT / path for path in re.findall(r"\]\((docs/\S+\.md)\)", README.read_text())]
START = [
    ROOT / "docs/start" / name for name in ("first-mirror.md", "first-job.md", "production.md")
]
OTHERS = [page for page in PAGES if page not in START and any(examples(page))]


@pytest.mark.parametrize(
    "pages",
    [[README], START, *(pytest.param([page], marks=pytest.mark.matrix) for page in OTHERS)],
    ids=lambda pages: pages[0].name,
)
def test_every_example_runs(pages, script, tmp_path, request):
    @cache
    def database_for(name):
        return request.getfixturevalue("postgres").new_database()

    def real_url(shown):
        return database_for(shown["database"]).replace("postgresql", shown["scheme"], 1)

    for example in (example for page in pages for example in examples(page)):
        code = POSTGRESQL_URL.sub(real_url, example.code)
        if example.kind == "sql":
            for statement in filter(str.strip, code.split(";")):
                sql(f"sqlite:///{tmp_path / 'etlmanage.db'}", statement.replace(":", r"\:"))
        elif example.kind == "sh":
            shell = script.command("bash", "-euo", "pipefail", "-c", code)
            assert shell.wait() == 0, f"{code}\n{shell.output}"
            if example.prints is not None:
                assert shell.stdout == example.prints, code
        elif named := re.match(r"# (\S+\.py)\n", code):
            (tmp_path / named[1]).write_text(code)
        else:
            script.run(code)


def test_the_readme_lists_every_page():
    assert set(LISTED) == set(PAGES)


@pytest.mark.parametrize(
    "page",
    [README, *PAGES, ROOT / "CHANGELOG.md", ROOT / "examples" / "README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere_in_the_repository(page):
    prose = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), f"{target} does not exist"
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in anchors, f"{target} has no heading {anchor}"
