"""The commands in a problem's advice, each with the condition that its sentence puts on it."""

import re
import shlex
from typing import NamedTuple

COMMAND = re.compile(
    r"etlmanage ((?:accept|replay|reset|retract|skip) \w+(?: --[a-z-]+(?: \w+)?)*)"
)


def none_has_moved_in(model, days):
    return not model.has_moved_into(days)


def none_has_gone(model, days):
    return not any(model.has_gone_from(day) for day in days)


CONDITIONS = {
    "none has moved in": none_has_moved_in,
    "none has moved in or gone": none_has_gone,
    "If the source still has": none_has_gone,
}
"""By its words, whether a condition holds for the days that the command would load again."""


class Advice(NamedTuple):
    words: list
    conditions: list


def advised(move):
    found = []
    for sentence in re.split(r"(?<=\.) (?=[A-Z])", move):
        conditions = [holds for words, holds in CONDITIONS.items() if words in sentence]
        found += [Advice(shlex.split(text), conditions) for text in COMMAND.findall(sentence)]
    return found
