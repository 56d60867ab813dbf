"""A message puts a number before a noun through `counted`, so that it never says "1 rows"."""

import re

from etlmanage.model.wording import counted
from tests.support.processes import ROOT

NOUNS = "rows|increments|windows|files|runs|jobs|tables|items|keys|columns|elements|bits|places"
NEVER_ONE = {
    "{len(self)} increments",  # a repr
    "{MAX_WINDOWS:,} windows",
    "{len(shrunk):,} increments",  # only if there are several
    "{limit} items",  # likewise
    "{rows_updated} rows",  # only if it is not one
}


def test_one_takes_the_singular():
    assert [counted(number, "more row") for number in (0, 1, 1200)] == [
        "0 more rows",
        "1 more row",
        "1,200 more rows",
    ]


def test_no_message_writes_a_plural_after_a_number_by_hand():
    texts = (path.read_text() for path in (ROOT / "etlmanage").rglob("*.py"))
    pattern = rf"\{{[^{{}}]+\}} (?:more )?(?:{NOUNS})\b(?! (?:from|the|in another))"
    assert {phrase for text in texts for phrase in re.findall(pattern, text)} <= NEVER_ONE
